"""Other ways to run a network than eagerly: compiled, in ONNX Runtime, or with int8 weights.

Each is made from the network and from calls that it really got, as flat lists of tensors.
"""

import copy
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

#: On a CPU, the fused operator takes several times as long as the two that it replaces.
SLOWER_FUSIONS = ("SkipLayerNormFusion",)
Call = Sequence[Tensor]
#: Raises on a call that it cannot take, which the network itself then gets.
Backend = Callable[..., Sequence[Tensor]]


def _varying_axes(calls: Sequence[Call]) -> list[list[int]]:
    """For each argument, the axes whose length differs between the calls."""
    return [
        [axis for axis in range(same[0].dim()) if len({each.shape[axis] for each in same}) > 1]
        for same in zip(*calls, strict=True)
    ]


def _general_call(calls: Sequence[Call]) -> Call:
    """Tracing takes a length of 1 for a constant, and two equal lengths for one."""

    def plainness(call: Call) -> tuple[bool, int, int]:
        lengths = {t.shape[a] for t, own in zip(call, axes, strict=True) for a in own}
        return 1 in lengths, -len(lengths), sum(each.numel() for each in call)

    axes = _varying_axes(calls)
    return min(calls, key=plainness)


def compiled(network: torch.nn.Module, calls: Sequence[Call]) -> Backend:
    """Once it has seen these calls, a call that needs compiling afresh runs eagerly instead."""
    # Its pool of threads would not survive the fork into engines.
    made = torch.compile(network, dynamic=True, options={"compile_threads": 1, "freezing": True})
    for call in _general_call(calls), calls[0]:
        made(*call)

    def run(*tensors: Tensor) -> Any:
        with torch.compiler.set_stance("eager_on_recompile"):
            return made(*tensors)

    return run


def int8(network: torch.nn.Module, calls: Sequence[Call]) -> Backend:
    from torch.ao.quantization import quantize_dynamic

    shared = {id(each): each for each in (*network.parameters(), *network.buffers())}
    twin = copy.deepcopy(network, shared)
    quantize_dynamic(twin, {torch.nn.Linear}, inplace=True)  # type: ignore[no-untyped-call]
    return twin


def onnx(network: torch.nn.Module, calls: Sequence[Call], is_int8: bool = False) -> Backend:
    """torch.export refuses a network whose path depends on values, and guards what it assumes
    of shapes. ONNX has no guards, so they are checked here."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports to its makers
    import onnxruntime

    shapes = tuple(dict.fromkeys(axes, Dim.AUTO) for axes in _varying_axes(calls))
    with torch.inference_mode(False), torch.no_grad():
        example = tuple(each.clone() for each in _general_call(calls))
        program = torch.export.export(network, example, dynamic_shapes=(shapes,))
    check_shapes: Any = program.module()._guards_fn
    whole = [i for i, each in enumerate(example) if each.dtype in (torch.int32, torch.int64)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    names = [f"input_{index}" for index in range(len(example))]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "network.onnx")
        torch.onnx.export(program, (), path, input_names=names, verbose=False)
        if is_int8:
            _quantize(path)
        session = onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], disabled_optimizers=SLOWER_FUSIONS
        )
    used = {each.name: names.index(each.name) for each in session.get_inputs()}

    def run(*tensors: Tensor) -> list[Tensor]:
        check_shapes(*tensors)
        if any(tensors[index].numpy().min() < 0 for index in whole):
            raise IndexError("ONNX would count it from a table's end, where torch refuses it")
        arrays = {name: tensors[index].numpy() for name, index in used.items()}
        return list(map(torch.from_numpy, session.run(None, arrays)))

    return run


def _quantize(path: str) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load(path)
    del graph.graph.value_info[:]  # the quantiser transposes weights, and trips over their shapes
    quantize_dynamic(graph, path, ["MatMul"], per_channel=True)


MAKERS: dict[str, Callable[[torch.nn.Module, Sequence[Call]], Backend]] = {
    "compiled": compiled,
    "onnx": onnx,
    "int8": int8,
    "onnx-int8": lambda network, calls: onnx(network, calls, is_int8=True),
}
