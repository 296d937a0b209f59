"""Loading the model that a MODEL argument names, and describing the errors that it raises."""

import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

import mlsched
from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.serving import models
from mlsched.serving.catalogue import DEFAULT_SCALE, Source
from mlsched.serving.engine import programs
from mlsched.serving.service import MAX_SIZE
from mlsched.serving.signature import ANY

_INSTALLED = tuple(os.path.join(p, "") for p in (sysconfig.get_path("stdlib"), *mlsched.__path__))
#: The user's modules that the last model imported.
_imported: list[str] = []


class Model(NamedTuple):
    module: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The shapes of the input tensors, if an export says which lengths may vary.
    shapes: list[tuple[int, ...]] | None = None
    #: The fewest and the most items that it takes in one call.
    bounds: tuple[int, int] = (1, MAX_SIZE)
    program: ExportedProgram | None = None
    device: str = "cpu"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def cause(error: BaseException) -> str:
    """Why a model could not be loaded. A BadInput is already worded for the user."""
    return str(error) if isinstance(error, BadInput) else describe(error)


def check_device(device: str) -> None:
    if (
        device.startswith("cuda")
        and int(device.partition(":")[2] or 0) >= torch.cuda.device_count()
    ):
        raise BadInput(f"torch {torch.__version__} finds no CUDA device {device}")


def load(source: Source, scale: float | None, device: str) -> Model:
    check_device(device)
    if source.kind != "built-in" and not Path(source.name).is_file():
        raise BadInput(f"there is no file {Path(source.name).absolute()} on this node")
    if source.kind == "export":
        return _from_export(source.name, device)
    if source.kind == "python":
        with _own_imports():
            module, example = _from_python(Path(source.name).absolute(), source.function)
    else:
        module, example = models.build(source.name, scale or DEFAULT_SCALE)
    if isinstance(module, torch.nn.Module):
        module = module.eval().to(device)
    if isinstance(example, Mapping):
        return Model(module, (), dict(example), device=device)
    args = tuple(example) if isinstance(example, tuple | list) else (example,)
    return Model(module, args, {}, device=device)


@contextmanager
def _own_imports() -> Iterator[None]:
    """Forget the previous model's imports, except installed packages. Two models may each have a
    module `config`, or may both change a network that one module holds."""
    while _imported:
        sys.modules.pop(_imported.pop(), None)
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            own = getattr(sys.modules[name], "__dict__", {})
            place = str(own.get("__file__") or next(iter(own.get("__path__", ())), ""))
            if os.path.isabs(place) and not (
                place.startswith(_INSTALLED) or "-packages/" in place or place.endswith(".so")
            ):
                _imported.append(name)


def _from_python(path: Path, function: str) -> tuple[Any, Any]:
    # Import it under its own name, as a script beside it would, unless that name is taken.
    name = path.stem if path.stem not in sys.modules else f"mlsched_served_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader):
        raise BadInput(f"{path} is not a Python file")
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    sys.modules[name] = code = importlib.util.module_from_spec(spec)
    torch.manual_seed(0)  # so that weights left random are the same after a restart
    try:
        spec.loader.exec_module(code)
        build = getattr(code, function, None)
        built = build() if callable(build) else None
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise BadInput(f"{path.name} raised {type(error).__name__}: {error}") from None
    if not callable(build):
        known = [name for name, _ in inspect.getmembers(code, inspect.isfunction)]
        hint = values.suggest(function, known) if known else "it defines none"
        raise BadInput(f"{path.name} has no function {function}; {hint}")
    if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
        kind = type(built).__name__
        raise BadInput(f"{function}() must return (module, example_inputs), and returned a {kind}")
    return built[0], built[1]


def _from_export(path: str, device: str) -> Model:
    from torch.export.passes import move_to_device_pass

    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a whole archive")
        with open(path, "rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise BadInput(
            f"{path} is not a file from torch.export.save that torch {torch.__version__} can "
            f"read ({str(error).splitlines()[0]}); for weights alone, serve file.py:function"
        ) from None
    if not program.example_inputs:
        raise BadInput(f"{path} was saved without its example inputs")
    args, kwargs = program.example_inputs
    lengths = [tuple(node.meta["val"].shape) for node in programs.inputs(program)]
    shapes = [tuple(n if isinstance(n, int) else ANY for n in shape) for shape in lengths]
    low, high = 1, MAX_SIZE
    for first in (shape[0] for shape in lengths if shape):
        if allowed := hasattr(first, "node") and program.range_constraints.get(first.node.expr):
            low, high = max(low, int(allowed.lower)), int(min(high, allowed.upper))
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    program = move_to_device_pass(program, device)
    return Model(program.module(), args, kwargs, shapes, (low, high), program, device)
