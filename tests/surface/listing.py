"""Reading `surface.txt`, and comparing it with what the code does."""

import re
from pathlib import Path

PATH = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]


def _read():
    text = re.sub(r"\n +", " ", re.sub(r"(?m)^#.*\n", "", PATH.read_text()))
    lines = [line.partition(":") for line in text.splitlines() if line]
    groups = {group: entries.split() for group, _, entries in lines}
    assert len(groups) == len(lines), f"{PATH.name} has a group twice"
    return groups


LISTED = _read()


def listed(kind):
    """The groups of one kind, by the rest of their names."""
    return {
        group.removeprefix(f"{kind} "): entries
        for group, entries in LISTED.items()
        if group.startswith(f"{kind} ")
    }


def _compare(where, promised, found):
    gone, new = sorted(set(promised) - set(found)), sorted(set(found) - set(promised))
    if where.startswith("internal"):
        assert not gone + new, f"{PATH.name} is out of date in `{where}`: -{gone} +{new}"
    assert not gone, (
        f"BROKEN PROMISE in `{where}`: {' '.join(gone)} must keep working for ever. Put it back; "
        f"do not take it out of {PATH.name}." + f" (New there: {' '.join(new)})" * bool(new)
    )
    assert not new, (
        f"`{where}` has gained {' '.join(new)}. If that is worth keeping for ever, add it to "
        f"{PATH.name} and to the manual. If not, make it internal."
    )


def check(group, found):
    _compare(group, LISTED.get(group, ()), list(found))


def check_all(kind, found):
    """`found` has every group of the kind, by the rest of its name."""
    _compare(kind, listed(kind), found)
    for name, entries in found.items():
        check(f"{kind} {name}", entries)


def fields(name):
    """Those of a JSON object, each with the name of the object inside it, or with ""."""
    found = {}
    for entry in LISTED[f"json {name}"]:
        field, _, inner = entry.partition("=")
        found |= fields(entry[1:]) if entry.startswith("+") else {field: inner}
    return found


def check_json(name, content):
    """An object or a list of them, at every depth. Returns the names of those that it met."""
    met = set()
    for each in content if isinstance(content, list | tuple) else [content]:
        _compare(f"json {name}", fields(name), each)
        met |= {name, *(entry[1:] for entry in LISTED[f"json {name}"] if entry.startswith("+"))}
        for field, inner in fields(name).items():
            if inner and each[field]:
                met |= check_json(inner, each[field])
    return met
