"""Parsing a MODEL argument, without torch."""

from pathlib import Path
from typing import Literal, NamedTuple

from mlsched.errors import BadInput
from mlsched.model import values, wording

BUILT_IN = ("dlrm-rmc1", "dlrm-rmc2", "dlrm-rmc3", "ncf", "wnd", "mt-wnd", "din", "dien")
#: At scale 1, the embedding tables of most built-in models take 3 to 4 GB.
DEFAULT_SCALE = 0.01
#: The largest that any query may be, in items or tokens.
MAX_SIZE = 100_000
HUB_PREFIX = "hf:"
HUB_TASKS = ("classify", "embed", "rerank")
#: What may run a network on cores. int8 changes its outputs.
EAGER, EXACT_BACKENDS, INEXACT_BACKENDS = "eager", ("compiled", "onnx"), ("int8", "onnx-int8")
_ALIASES = {
    **{name.replace("-", ""): name for name in BUILT_IN},
    **{f"rmc{number}": f"dlrm-rmc{number}" for number in (1, 2, 3)},
}


class Source(NamedTuple):
    kind: Literal["built-in", "export", "python", "hub"]
    #: A built-in name, a path, or a name on the Hugging Face Hub.
    name: str
    function: str = ""


def built_in_name(given: str) -> str | None:
    return _ALIASES.get(values.key_name(given).replace("_", ""))


def parse_source(given: str) -> Source:
    if given.lower().startswith(HUB_PREFIX):
        if not (name := given[len(HUB_PREFIX) :].strip()):
            raise BadInput("name a model or a folder, as in hf:ORG/MODEL")
        return Source("hub", name)
    path, _, function = given.rpartition(":")
    if path.lower().endswith(".py") and function.isidentifier():
        return Source("python", path, function)
    if given.lower().rstrip(":").endswith(".py"):
        example = f"{given.rstrip(':')}:build"
        raise BadInput(f"name the function that returns (module, example_inputs), as in {example}")
    if built_in := built_in_name(given):
        return Source("built-in", built_in)
    if Path(given).suffix or "/" in given:
        return Source("export", given)
    raise BadInput(
        f"unknown model {wording.excerpt(given)}: expected hf:ORG/MODEL, a torch.export file, "
        f"file.py:function or a built-in name; {values.suggest(given, BUILT_IN)}"
    )
