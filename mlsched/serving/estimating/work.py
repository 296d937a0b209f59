"""What an operator does with tensors of given shapes, as numbers that a regressor can use."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple


class Operand(NamedTuple):
    shape: tuple[int, ...]
    item_bytes: int = 4
    #: How many elements are contiguous in memory.
    run: int = 1
    is_weight: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


class Call(NamedTuple):
    name: str
    #: By their names in the operator's schema.
    args: Mapping[str, Any]
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]

    @property
    def traffic(self) -> int:
        return sum(operand.nbytes for operand in (*self.inputs, *self.outputs))


class OperatorWork(NamedTuple):
    #: The group of operators that share its regressor.
    family: str
    flops: float
    traffic_bytes: float
    #: Positive sizes by which speed varies within the family.
    features: tuple[float, ...]
    #: Parts that run one after another, each at some fixed cost.
    parts: float = 1


def _matmul(call: Call) -> OperatorWork:
    result, right = call.outputs[0], call.inputs[1 if call.name == "linear" else -1]
    left = call.inputs[0 if call.name == "linear" else -2]
    inner, columns = left.shape[-1], result.shape[-1] if len(right.shape) > 1 else 1
    rows, flops = result.elements / max(1, columns), 2 * result.elements * inner
    if len(right.shape) <= 2:
        return OperatorWork("matmul", flops, call.traffic, (rows, inner, columns))
    batches = math.prod(result.shape[:-2])
    return OperatorWork(
        "bmm", flops, call.traffic, (batches, rows / batches, inner, columns), batches
    )


def _einsum(call: Call) -> OperatorWork:
    terms = call.args["equation"].replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, call.inputs, strict=True):
        head, _, tail = term.partition("...")
        rest = operand.shape[len(head) : len(operand.shape) - len(tail)]
        shape = (
            *operand.shape[: len(head)],
            math.prod(rest),
            *operand.shape[len(head) + len(rest) :],
        )
        sizes |= zip(f"{head}.{tail}", shape, strict=True)
    products, shape = math.prod(sizes.values()), (1, 1, *call.outputs[0].shape)
    features = math.prod(shape[:-2]), shape[-2], products / math.prod(shape), shape[-1]
    return OperatorWork("bmm", 2 * products, call.traffic, features, features[0])


def _convolution(call: Call) -> OperatorWork:
    (image, weight, *_), result = call.inputs, call.outputs[0]
    if "transpose" in call.name or call.args.get("transposed"):
        image, result = result, image
    window, depth, width = math.prod(weight.shape[2:]), weight.shape[1], weight.shape[0]
    pixels = math.prod(result.shape[2 - len(weight.shape) :])
    batch, stride = result.elements / pixels / width, math.prod(call.args["stride"])
    sizes = batch, width, pixels, window, stride, min(2, batch) ** 2
    flops = 2 * result.elements * depth * window
    if depth == 1 and call.args["groups"] > 1:
        return OperatorWork("depthwise", flops, call.traffic, sizes, batch)
    return OperatorWork(
        "pointwise_conv" if window == 1 else "conv", flops, call.traffic, (*sizes, depth), batch
    )


def _recurrent(call: Call) -> OperatorWork:
    sequence, weights = call.inputs[0], [w for w in call.args["params"] if len(w.shape) == 2]
    steps = sequence.shape[1 if call.args.get("batch_first") else 0]
    tokens, layers = sequence.elements / sequence.shape[-1], len(weights) / 2
    flops = 2 * tokens * sum(weight.elements for weight in weights)
    gates = tokens * weights[0].shape[0] * sequence.item_bytes
    features = steps, tokens / steps, sequence.shape[-1], weights[1].shape[1], layers
    family = "lstm" if call.name == "lstm" else "gru"
    return OperatorWork(family, flops, call.traffic + gates, features, steps * layers)


def _attention(call: Call) -> OperatorWork:
    query, key = call.inputs[:2]
    heads, (rows, width) = math.prod(query.shape[:-2]), query.shape[-2:]
    features = heads, rows, key.shape[-2], width, 1 + bool(call.args["is_causal"])
    return OperatorWork(
        "attention", 4 * query.elements * key.shape[-2], call.traffic, features, heads
    )


def _by_rows(family: str, width: Callable[[Call], int]) -> Callable[[Call], OperatorWork]:
    def work(call: Call) -> OperatorWork:
        count, each = call.inputs[0].elements, max(1, width(call))
        return OperatorWork(family, count, call.traffic, (count, each), count / each)

    return work


def _pool(call: Call) -> OperatorWork:
    image, result = call.inputs[0], call.outputs[0]
    if "adaptive" in call.name:
        window = max(1, image.elements / result.elements)
    else:
        sides, kernel = (
            image.shape[-int(call.name.partition("pool")[2][0]) :],
            call.args["kernel_size"],
        )
        window = math.prod(map(min, sides, cycle(kernel)))
    if call.name.startswith("adaptive_avg") and math.prod(call.args["output_size"]) == 1:
        return _reduction(call)
    features = result.elements, window, math.prod(result.shape[2:])
    family = "max_pool" if "max" in call.name else "avg_pool"
    return OperatorWork(family, result.elements * window, call.traffic, features, result.elements)


def _reduction(call: Call) -> OperatorWork:
    given, results = call.inputs[0], max(1, call.outputs[0].elements)
    axes = call.args.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or [-1]
    inner = math.prod(given.shape[max(axis % max(1, len(given.shape)) for axis in axes) + 1 :])
    features = given.elements, given.elements / results, inner
    return OperatorWork(
        "reduction", given.elements, call.traffic, features, results / max(1, inner)
    )


def _lookup(call: Call) -> OperatorWork:
    table, result = call.inputs[0], call.outputs[0]
    rows = max(1, call.inputs[1].elements)
    if call.name == "embedding_bag":
        width, bag = table.shape[1], rows / max(1, result.shape[0])
        features = rows, width, table.nbytes, bag
        traffic = rows * width * table.item_bytes + result.nbytes
        return OperatorWork("embedding_bag", rows * width, traffic, features, rows)
    features_ = rows, result.elements / rows, table.nbytes
    return OperatorWork("lookup", result.elements, 2 * result.nbytes, features_, rows)


def _elementwise(family: str) -> Callable[[Call], OperatorWork]:
    def work(call: Call) -> OperatorWork:
        result = call.outputs[0]
        count, is_in_place = max(1, result.elements), call.name.endswith("_")
        run = min([count, *(each.run for each in call.inputs if each.elements > 1)])
        traffic = call.traffic - is_in_place * result.nbytes
        features = result.nbytes, traffic / max(1, result.nbytes), min(run, 1024), 1 + is_in_place
        return OperatorWork(family, count, traffic, features, count / max(1, run))

    return work


def _normalised(call: Call) -> int:
    if "num_groups" in call.args:
        return int(math.prod(call.inputs[0].shape[1:]) // call.args["num_groups"])
    return int(math.prod(call.args["normalized_shape"]))


_NAMES: dict[str, Callable[[Call], OperatorWork]] = {
    "linear mm addmm matmul bmm baddbmm mv": _matmul,
    "einsum": _einsum,
    "conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d": (
        _convolution
    ),
    "lstm gru rnn_tanh rnn_relu": _recurrent,
    "scaled_dot_product_attention": _attention,
    "batch_norm instance_norm _native_batch_norm_legit_no_training": _by_rows(
        "batch_norm", lambda call: math.prod(call.inputs[0].shape[2:])
    ),
    "layer_norm native_layer_norm rms_norm group_norm": _by_rows("layer_norm", _normalised),
    "softmax log_softmax _softmax _log_softmax": _by_rows(
        "softmax", lambda call: call.inputs[0].shape[call.args["dim"]]
    ),
    "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices adaptive_max_pool1d "
    "adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
    "adaptive_avg_pool2d adaptive_avg_pool3d": _pool,
    "sum mean amax amin max min argmax argmin all any prod linalg_vector_norm": _reduction,
    "embedding embedding_bag index_select index gather": _lookup,
    "gelu erf mish": _elementwise("gelu"),
    "sigmoid silu glu exp log sqrt rsqrt elu softplus": _elementwise("sigmoid"),
    "tanh sin cos": _elementwise("tanh"),
    "remainder fmod floor_divide": _elementwise("remainder"),
    "cat concat stack clone contiguous reshape flatten to _to_copy type_as copy repeat roll flip "
    "pad constant_pad_nd zeros ones full zeros_like ones_like full_like new_zeros new_ones "
    "new_full fill arange tril triu lift_fresh_copy": _elementwise("copy"),
}
_WORK = {name: work for names, work in _NAMES.items() for name in names.split()}
#: Arithmetic operators that torch does not tag as pointwise in every form.
_ARITHMETIC = frozenset(
    ("hardtanh", "relu6", "hardswish", "hardsigmoid", "leaky_relu", "prelu", "masked_fill", "where")
) | {"__and__", "__or__", "rsub", "cumsum"}
VIEW = OperatorWork("view", 0, 0, (1,))


def work_of(call: Call, is_pointwise: bool) -> OperatorWork | None:
    """The work of a call, or None for an operator that no regressor covers."""
    name = call.name if call.name.endswith("__") else call.name.removesuffix("_")
    if work := _WORK.get(name):
        return work(call)
    return guess(call) if is_pointwise or name in _ARITHMETIC else None


#: An unknown operator is taken to pass over its tensors once.
guess = _elementwise("arithmetic")
