"""Write the reference pages that come from declarations in the code. `make docs` runs this."""

import inspect
import re
from argparse import Action
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mlsched.cli.completion import _Declared, _Probe
from mlsched.cli.parser import run_command
from mlsched.model import wording
from mlsched.model.settings import KEYS, Settings
from mlsched.registry import COMMANDS, POLICIES, SUBCOMMANDS
from mlsched.spec.options import OPTIONS, flag

FOLDER = Path(__file__).with_name("reference")
_COMMON_FLAGS = ("url", "json")


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: tuple[str, ...]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def _declared_arguments(name: str, module: str, summary: str) -> list[Action]:
    with suppress(_Declared):
        run_command(probe := _Probe(name, summary, []), module)
    return [action for action in probe._actions if action.dest != "help"]


def _value(action: Action) -> str:
    return "|".join(action.choices or ()) or str(action.metavar or action.dest.upper())


def _positional(action: Action) -> str:
    forms: dict[object, str] = {"?": "[{}]", "*": "[{}]", "+": "{}..."}
    return forms.get(action.nargs, "{}").format(_value(action))


def _argument(action: Action) -> str:
    spelling = " ".join([*action.option_strings, *[_value(action)] * (action.nargs != 0)])
    required = " (required)" if action.required and action.option_strings else ""
    return f"- `{spelling}`{required}" + (f": {action.help}" if action.help else "")


def _is_job_option(action: Action) -> bool:
    option = OPTIONS.get(action.dest)
    return option is not None and action.help == option.help.replace("%", "%%")


def _command(name: str, summary: str, arguments: list[Action]) -> Iterator[str]:
    usage = " ".join([name, *(_positional(a) for a in arguments if not a.option_strings)])
    text = f"`{usage}`: {summary}."
    taken = [action.dest for action in arguments if _is_job_option(action)]
    if len(taken) > len(OPTIONS) / 2:
        left_out = _code(flag(option) for option in OPTIONS if option not in taken)
        text += f" It takes every [job option](options.md){left_out and ' except '}{left_out}."
    elif taken:
        text += f" It takes the [job options](options.md) {_code(map(flag, taken))}."
    yield f"## {name}"
    yield text
    own = [a for a in arguments if a.dest not in (*taken, *_COMMON_FLAGS)]
    if lines := [_argument(action) for action in own if action.option_strings or action.help]:
        yield "\n".join(lines)


def commands() -> Iterator[str]:
    entries = COMMANDS | {" ".join(words): entry for words, entry in SUBCOMMANDS.items()}
    declared = {name: _declared_arguments(name, *entry) for name, entry in entries.items()}

    def lacking(dest: str) -> str:
        return _code(name for name in declared if all(a.dest != dest for a in declared[name]))

    yield "# Commands"
    yield (
        "`mlsched help COMMAND` prints a command's help, and `mlsched --version` the version.\n"
        "`submit` and `run` take either a file or `-- COMMAND...`."
    )
    yield (
        f"- `--url URL` names the cluster, for every command except {lacking('url')}.\n"
        f"- `--json` prints the result as [JSON](json.md), except for {lacking('json')}."
    )
    for name, arguments in declared.items():
        yield from _command(name, entries[name][1], arguments)


def options() -> Iterator[str]:
    yield "# Job options"
    yield (
        "These are flags of `submit` and `run`. With `_` for `-`, they are also the keys of\n"
        "a job file and the keywords of `Client.submit`. Each switch has a `--no-` form."
    )
    yield (
        "Sizes are binary (`512M`, `8G`, `8GiB`), and a bare number is MiB. Durations look like\n"
        "`90s`, `45m`, `1h30m`, `2d` or `1:30:00`, and a bare number is seconds."
    )
    rows = (
        (f"`{flag(name)} {option.metavar}`" if option.metavar else f"`{flag(name)}`", option.help)
        for name, option in OPTIONS.items()
    )
    yield _table(("Option", "Meaning"), rows)


def _default(field: str, value: object) -> str:
    """As a user would write it."""
    if isinstance(value, tuple):
        return ",".join(map(wording.duration, value))
    if isinstance(value, float):
        return wording.duration(value) if field.endswith("_seconds") else f"{value:g}"
    if isinstance(value, int) and field.endswith("_mib"):
        return wording.size(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def settings() -> Iterator[str]:
    comments = re.findall(r"#: \[(.+?)\] (.+)\n +(\w+):", inspect.getsource(Settings))
    described = {field: (reader, meaning) for reader, meaning, field in comments}
    by_reader = defaultdict(list)
    for key, (field, _) in KEYS.items():
        if field not in described:
            raise LookupError(f"Settings.{field} needs a comment of one line: `#: [node] Meaning.`")
        (reader, meaning), value = described[field], getattr(Settings(), field)
        default = "" if value is None else f"`{_default(field, value)}`"
        by_reader[reader].append((f"`{key}`", default, meaning))
    yield "# Settings"
    yield "These are the keys of `config.toml` and of [`--set`](../cluster.md#change-a-setting)."
    for reader, rows in by_reader.items():
        yield f"## Read by {reader if reader.startswith('`') else 'the ' + reader}"
        yield _table(("Key", "Default", "Meaning"), rows)


def policies() -> Iterator[str]:
    yield "# Policies"
    yield "The guide explains [how to choose one](../policies.md#choose-another-policy)."
    rows = (
        (f"`{name}`", policy.summary, f"`{policy.default_placement}`")
        for name, policy in POLICIES.items()
    )
    yield _table(("Policy", "Summary", "Placement"), rows)
    yield f"These resize elastic jobs: {_code(name for name in POLICIES if POLICIES[name].sizes)}."


def pages() -> dict[Path, str]:
    notice = "<!-- Generated by `make docs`. Edit the declarations in the code. -->"
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([notice, *page()]) + "\n"
        for page in (commands, options, settings, policies)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
