"""The manual names all that is in the listing, and its tables have nothing else."""

import re

import pytest

from mlsched.model.settings import KEYS, Settings
from mlsched.spec.options import OPTIONS, flag
from tests.surface.listing import LISTED, ROOT, listed

DOCS = ROOT / "docs"
#: Groups whose entries need only stand somewhere in the manual.
WORDS = (
    *("states", "reasons", "obstacles", "node states", "policies", "placements", "models"),
    *("keys of", "columns of", "sbatch", "variables", "routes"),
)


def reference(page):
    return (DOCS / "reference" / page).read_text()


def sections(page):
    """The text under each heading of a reference page."""
    return dict(each.split("\n", 1) for each in reference(page).split("\n## ")[1:])


def table(text):
    """The other cells of each row, by the name that its first cell begins with."""
    rows = re.findall(r"(?m)^\| `?([\w. -]*\w)(.*)\|$", text)
    return {name: re.split(r"(?<!\\)\|", rest) for name, rest in rows}


def words(text):
    """Those that are set as code."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    return set(re.findall(r"[\w/-]+", code))


def manual():
    return "\n".join(path.read_text() for path in DOCS.rglob("*.md"))


def test_every_option_is_there_with_its_help():
    rows = {name.split()[0]: cells for name, cells in table(reference("options.md")).items()}
    assert rows.keys() - {"Option"} == set(map(flag, LISTED["job keywords"]))
    assert all(option.help in rows[flag(name)][1] for name, option in OPTIONS.items())


def test_every_setting_is_there_with_its_default():
    rows = table(reference("settings.md"))
    assert rows.keys() - {"Key"} == set(LISTED["settings"])
    for key, (field, parse) in KEYS.items():
        if (default := getattr(Settings(), field)) is not None:
            assert parse(rows[key][1].split("`")[1]) == default, key


def test_every_command_is_there_with_its_arguments():
    described = sections("commands.md")
    assert described.keys() == listed("command").keys()
    for command, entries in listed("command").items():
        usage, *_ = re.findall(r"`([^`]+)`", text := described[command])
        shown = set(re.findall(r"\w+", usage.removeprefix(command)))
        for line in text.splitlines():
            # An option's own line names it first. Job options are named after a link to them.
            code = line.partition("`:")[0] if line.startswith("- ") else line.partition(" the [")[2]
            shown |= set(re.findall(r"(?<=[` ])--?[a-z][\w-]*", code))
        plain = {
            part
            for e in entries
            if not re.match("--no-(?!tls|pty)|.*=", e)
            for part in e.split("|")
        }
        assert shown == plain - {"--url", "--json"}, command


def test_every_word_that_a_flag_takes_is_there():
    entries = [*LISTED["job flags"], *(e for each in listed("command").values() for e in each)]
    assert not {entry.partition("=")[2] for entry in entries if "=" in entry} - words(manual())


def test_every_json_object_is_there_with_its_fields():
    rows = table("".join(text for text in sections("json.md").values() if "| Object |" in text))
    assert rows.keys() - {"Object"} == listed("json").keys()
    for name, entries in listed("json").items():
        cell = rows[name][2].partition(". ")[0]
        shown = words(cell) | {f"+{other}" for other in re.findall(r"Those of (\w+)", cell)}
        assert shown == {entry.partition("=")[0] for entry in entries}, name


def test_every_python_name_is_there_with_its_signature():
    text = reference("python.md")
    for name, entries in listed("python").items():
        if name.endswith("()"):
            places = [entry.partition(".")[2] for entry in entries if entry[0].isdigit()]
            rest = entries[len(places) :]
            star = ["*"] if rest and not rest[0].startswith("*") else []
            assert f"`{name[:-2].rpartition('.')[2]}({', '.join(places + star + rest)})`" in text
        else:
            assert set(entries) - {"__enter__", "__iter__"} <= words(text), name
            assert name.rpartition(".")[2] in words(text)


def test_every_metric_is_there_with_its_labels():
    rows = sections("http.md")["Prometheus"].splitlines()
    for name, (_, *labels) in listed("metric").items():
        wanted = {name.removeprefix("mlsched_"), *labels} - {"le"}
        assert any(wanted <= words(row) for row in rows), name


@pytest.mark.parametrize("group", [group for group in LISTED if group.startswith(WORDS)])
def test_every_other_name_is_there(group):
    named = words(manual())

    def is_named(entry):
        return entry.removeprefix("SLURM_") in named  # a table writes that prefix only once

    assert [entry for entry in LISTED[group] if not is_named(entry)] == []
