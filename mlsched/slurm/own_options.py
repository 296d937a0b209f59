"""mlsched's own options for Slurm's commands, from `#MLSCHED` lines and from variables."""

import os
from collections.abc import Iterable
from typing import Any

from mlsched.errors import BadInput
from mlsched.slurm.options import Flags, Given, from_variables
from mlsched.spec.options import OPTIONS, REPEATED, parse_options

#: Those that Slurm has no flag for.
FROM_VARIABLES = (
    *("stop", "target", "metric", "mode", "metric_regex", "steps", "min_steps", "stop_unsaved"),
    *("under_load", "urgency", "deadline", "retries", "family", "gpu_mem", "require", "webhook"),
)


def flags() -> Flags:
    names = {name.replace("_", "-"): option.metavar for name, option in OPTIONS.items()}
    return Flags(" ".join(f"{n}=" if metavar else f"{n} no-{n}" for n, metavar in names.items()))


def of_lines(lines: Iterable[Given]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for given in lines:
        name = given.name.replace("-", "_")
        value: object = given.value
        if name not in OPTIONS or not (OPTIONS[name].metavar or value):
            name, value = (name, True) if name in OPTIONS else (name.removeprefix("no_"), False)
        options[name] = [*options.get(name, ()), value] if name in REPEATED else value
        try:
            parse_options({name: options[name]})
        except BadInput as error:
            raise BadInput(f"{given.place or f'MLSCHED_{name.upper()}: '}{error}") from None
    return options


def of_variables() -> dict[str, Any]:
    names = {f"MLSCHED_{name.upper()}": name for name in FROM_VARIABLES}
    return of_lines(from_variables(os.environ, names))
