"""Loading the model that a MODEL argument names, and describing the errors that it raises."""

import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import mlsched
from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.serving import models
from mlsched.serving.catalogue import DEFAULT_SCALE, MAX_SIZE, parse_source
from mlsched.serving.engine import programs
from mlsched.serving.engine.model import Model, Pipeline, as_arguments, with_processing
from mlsched.serving.engine.order import Order
from mlsched.serving.signature import ANY

_INSTALLED = tuple(os.path.join(p, "") for p in (sysconfig.get_path("stdlib"), *mlsched.__path__))
#: The user's modules that the last model imported.
_imported: list[str] = []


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


def load(order: Order) -> Model:
    source, device = parse_source(order.model), order.device
    check_device(device)
    if source.kind == "hub":
        from mlsched.serving.engine import hub  # it takes seconds, and needs more packages

        return hub.load(source.name, order)
    if source.kind != "built-in" and not Path(source.name).is_file():
        raise BadInput(f"there is no file {Path(source.name).absolute()} on this node")
    if source.kind == "export":
        return _from_export(source.name, device)
    if source.kind == "built-in":
        module, example = models.build(source.name, order.scale or DEFAULT_SCALE)
        shapes = [(ANY, *tensor.shape[1:]) for tensor in example]
        return Model(module.eval().to(device), tuple(example), {}, shapes, device=device)
    with _own_imports():
        return _from_parts(device, *_from_python(Path(source.name), source.function))


def _from_parts(
    device: str, module: Any, example: Any, before: Any = None, after: Any = None
) -> Model:
    if isinstance(module, torch.nn.Module):
        module = module.eval().to(device)
    if before is None and after is None:
        return Model(module, *as_arguments(example), device=device)
    pipeline = Pipeline(before or _passing_on(module), module, after or (lambda x: x), device)
    try:
        return with_processing(pipeline, example, device)
    except Exception as error:
        raise BadInput(f"its pre-processing fails on the example: {describe(error)}") from None


def _passing_on(module: Callable[..., object]) -> Callable[..., object]:
    """Pre-processing that does nothing, and has the module's names for its inputs."""
    return wraps(getattr(module, "forward", module))(lambda *args, **kwargs: kwargs or args)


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


def _from_python(path: Path, function: str) -> Sequence[Any]:
    path = path.absolute()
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
    parts = built if isinstance(built, tuple | list) and 2 <= len(built) <= 4 else [None]
    if not (callable(parts[0]) and all(each is None or callable(each) for each in parts[2:])):
        raise BadInput(
            f"{function}() must return (module, example_inputs), perhaps followed by functions for "
            f"pre- and post-processing, and returned a {type(built).__name__}"
        )
    return parts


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
