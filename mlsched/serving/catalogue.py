"""Parsing a MODEL argument, without torch: a built-in name, an export or a Python function."""

from pathlib import Path
from typing import Literal, NamedTuple

from mlsched.errors import BadInput
from mlsched.model import values, wording

BUILT_IN = ("dlrm-rmc1", "dlrm-rmc2", "dlrm-rmc3", "ncf", "wnd", "mt-wnd", "din", "dien")
#: At scale 1, the embedding tables of most built-in models take 3 to 4 GB.
DEFAULT_SCALE = 0.01
_ALIASES = {
    **{name.replace("-", ""): name for name in BUILT_IN},
    **{f"rmc{number}": f"dlrm-rmc{number}" for number in (1, 2, 3)},
}


class Source(NamedTuple):
    kind: Literal["built-in", "export", "python"]
    #: A built-in name, or a path.
    name: str
    function: str = ""


def built_in_name(given: str) -> str | None:
    return _ALIASES.get(values.key_name(given).replace("_", ""))


def parse_source(given: str) -> Source:
    path, _, function = given.rpartition(":")
    if path.lower().endswith(".py") and function.isidentifier():
        return Source("python", path, function)
    if given.lower().rstrip(":").endswith(".py"):
        example = f"{given.rstrip(':')}:build"
        raise BadInput(f"name the function that returns (module, example_inputs), as in {example}")
    if name := built_in_name(given):
        return Source("built-in", name)
    if Path(given).suffix or "/" in given:
        return Source("export", given)
    raise BadInput(
        f"unknown model {wording.excerpt(given)}: expected a torch.export file, file.py:function "
        f"or a built-in name; {values.suggest(given, BUILT_IN)}"
    )
