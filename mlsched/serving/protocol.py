"""A gateway's HTTP bodies: the Open Inference Protocol, in JSON and binary, and its status."""

import codecs
import math
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct, field

from mlsched.model.wording import excerpt
from mlsched.serving.batcher import Setting
from mlsched.serving.catalogue import EAGER
from mlsched.serving.latency import Profile
from mlsched.serving.signature import (
    ANY,
    BYTES,
    DATATYPES,
    DTYPES,
    Array,
    Signature,
    Tensor,
    from_raw,
    raw,
)
from mlsched.serving.wire import Contender

#: Where tensors follow the JSON, this header holds the JSON's length.
LENGTH_HEADER = b"inference-header-content-length"
#: mlsched's own header, `BATCH,THRESHOLD`: the setting for one of the tuner's queries.
TRIAL_HEADER = b"mlsched-trial"
MAX_BODY_BYTES, MAX_JSON_BYTES = 256 << 20, 64 << 20
_Count = Annotated[int, Meta(ge=0)]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Parameters(Struct, frozen=True):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str = ""

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            raise ValueError("the classification and shared memory extensions are not supported")


class _Input(Struct):
    name: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=32)]
    datatype: str
    data: Raw = field(default_factory=Raw)
    parameters: _Parameters | None = None


class _Output(Struct):
    name: str
    parameters: _Parameters | None = None


class _Body(Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


_decode_body = msgspec.json.Decoder(_Body).decode
_NO_PARAMETERS = _Parameters()


class InferRequest(NamedTuple):
    id: str | None
    #: In the order of the signature.
    inputs: list[Array]
    #: Whether each wanted output is to be sent in binary, by its index.
    outputs: dict[int, bool]


def check_lengths(length: int, json_length: int | None) -> None:
    if length > MAX_BODY_BYTES:
        raise Refusal(413, f"the request is larger than the limit of {MAX_BODY_BYTES >> 20}M")
    if (length if json_length is None else json_length) > MAX_JSON_BYTES:
        limit = f"{MAX_JSON_BYTES >> 20}M"
        raise Refusal(413, f"the JSON is larger than the limit of {limit}; send tensors in binary")


def parse_request(
    content: bytes, json_length: int | None, signature: Signature, max_size: int
) -> InferRequest:
    check_lengths(len(content), json_length)
    if json_length is not None and json_length > len(content):
        raise Refusal(400, "Inference-Header-Content-Length is more than the length of the body")
    text, rest = (
        memoryview(content)[:json_length],
        memoryview(content)[json_length or len(content) :],
    )
    try:
        body = _decode_body(text[3:] if content.startswith(codecs.BOM_UTF8) else text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, f"not an inference request: {error}") from None
    given: dict[int, Array] = {}
    for each in body.inputs:
        index = _index(each.name, signature.inputs, "input")
        if index in given:
            raise Refusal(400, f"input {each.name!r} is given twice")
        if each.datatype == "BYTES" and each.shape[1:] == (1,):
            each.shape = each.shape[:1]  # Triton's clients are used to a column
        _check_input(each, signature.inputs[index], max_size)
        given[index], rest = _read_input(each, rest)
    if missing := [t.name for index, t in enumerate(signature.inputs) if index not in given]:
        raise Refusal(400, f"input {missing[0]!r} is missing")
    if rest:
        raise Refusal(400, f"{len(rest)} bytes of the body belong to no input")
    inputs = [given[index] for index in range(len(given))]
    if signature.splits:  # one text stands for all items, as a reranker's query does
        items = signature.items(inputs)
        inputs = [a.repeat(items) if (a.dtype, len(a)) == (BYTES, 1) else a for a in inputs]
    if signature.splits and len({len(array) for array in inputs}) > 1:
        sizes = ", ".join(
            f"{t.name} {len(a)}" for t, a in zip(signature.inputs, inputs, strict=True)
        )
        raise Refusal(400, f"the inputs differ in the size of their first dimension: {sizes}")
    return InferRequest(body.id, inputs, _wanted(body, signature))


def _index(name: str, tensors: Sequence[Tensor], kind: str) -> int:
    names = [tensor.name for tensor in tensors]
    if name not in names:
        raise Refusal(400, f"unknown {kind} {excerpt(name)}; the model has {', '.join(names)}")
    return names.index(name)


def _check_input(given: _Input, tensor: Tensor, max_size: int) -> None:
    shape = given.shape
    if given.datatype != tensor.datatype:
        problem = f"datatype {excerpt(given.datatype)}; expected {tensor.datatype}"
    elif len(shape) != len(tensor.shape) or any(
        expected not in (ANY, length) for length, expected in zip(shape, tensor.shape, strict=True)
    ):
        problem = f"shape {list(shape)}; expected {list(tensor.shape)}, where -1 is any length"
    elif 0 in shape:
        problem = f"shape {list(shape)}, which is empty; expected a size of at least 1"
    elif tensor.has_items and shape[0] > max_size:
        problem = f"size {shape[0]}; the limit is {max_size} items (`serve --max-size`)"
    else:
        return
    raise Refusal(400, f"input {given.name!r} has {problem}")


def _read_input(given: _Input, rest: memoryview) -> tuple[Array, memoryview]:
    dtype, count = DTYPES[given.datatype], math.prod(given.shape)
    length = (given.parameters or _NO_PARAMETERS).binary_data_size
    try:
        if (length is None) == (not given.data):
            raise ValueError("expected either `data` or the parameter `binary_data_size`")
        if length is None:
            array = _from_json(given.data, dtype, given.shape)
            if array.size != count:
                raise ValueError(f"{array.size} values, where its shape needs {count}")
        else:
            array, rest = from_raw(rest[:length], given.datatype, given.shape), rest[length:]
    except (ValueError, ArithmeticError, msgspec.DecodeError) as error:
        raise Refusal(400, f"input {given.name!r} of type {given.datatype}: {error}") from None
    return array.reshape(given.shape), rest


@cache
def _list_decoder(kind: str, depth: int) -> msgspec.json.Decoder[Any]:
    nested: Any = {"b": bool, "f": float, "O": str}.get(kind, int)
    for _ in range(depth):
        nested = list[nested]
    return msgspec.json.Decoder(nested)


def _from_json(data: Raw, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """The values are one flat list, or are nested as the shape says."""
    start = bytes(memoryview(data)[:4096]).translate(None, b" \t\r\n")
    depth = 1 if start.startswith(b"[") and not start.startswith(b"[[") else len(shape)
    if dtype == BYTES:
        texts = _list_decoder(dtype.kind, 1 + start.startswith(b"[[")).decode(data)
        rows = texts if start.startswith(b"[[") else [texts]
        return np.array([text.encode() for row in rows for text in row], BYTES)
    with np.errstate(over="raise"):
        array = np.array(_list_decoder(dtype.kind, depth).decode(data), dtype)
    if depth > 1 and array.shape != shape:
        raise ValueError(f"the data is nested as {list(array.shape)}, and its shape {list(shape)}")
    return array


def _wanted(body: _Body, signature: Signature) -> dict[int, bool]:
    usual = (body.parameters or _NO_PARAMETERS).binary_data_output
    wanted = {}
    for output in body.outputs or ():
        own = (output.parameters or _NO_PARAMETERS).binary_data
        wanted[_index(output.name, signature.outputs, "output")] = usual if own is None else own
    return wanted or dict.fromkeys(range(len(signature.outputs)), usual)


def _describe(name: str, array: Array, binary: memoryview | None) -> dict[str, Any]:
    described = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
    if binary is not None:
        return described | {"parameters": {"binary_data_size": len(binary)}}
    if array.dtype == BYTES:
        try:
            return described | {"data": [each.decode() for each in array.flat]}
        except UnicodeDecodeError:
            raise Refusal(400, f"output {name!r} is not text, so ask for it in binary") from None
    return described | {"data": array.reshape(-1).tolist()}


def format_response(
    name: str, signature: Signature, request: InferRequest, outputs: Sequence[Array]
) -> list[bytes | memoryview]:
    """The JSON, and then the outputs that are wanted in binary."""
    wanted = {i: raw(outputs[i]) if binary else None for i, binary in request.outputs.items()}
    content = {
        "model_name": name,
        "model_version": "1",
        **({} if request.id is None else {"id": request.id}),
        "outputs": [_describe(signature.outputs[i].name, outputs[i], wanted[i]) for i in wanted],
    }
    return [msgspec.json.encode(content), *(each for each in wanted.values() if each is not None)]


def format_request(signature: Signature, inputs: Sequence[Array]) -> list[bytes | memoryview]:
    """The JSON, and then every input in binary."""
    names, contents = (tensor.name for tensor in signature.inputs), list(map(raw, inputs))
    content = {
        "inputs": list(map(_describe, names, inputs, contents)),
        "parameters": {"binary_data_output": True},
    }
    return [msgspec.json.encode(content), *contents]


class EngineStatus(Struct, frozen=True):
    pid: int
    #: None for an accelerator.
    core: int | None


class Status(Struct, frozen=True):
    signature: Signature
    slo_seconds: float
    max_size: int
    is_built_in: bool
    setting: Setting
    engines: list[EngineStatus]
    accelerator: Profile | None
    #: The sizes of the latest real queries.
    sizes: list[int]
    gateway_cpu_seconds: float
    engine_cpu_seconds: float
    contenders: tuple[Contender, ...] = ()

    @property
    def backend(self) -> str:
        return self.contenders[0].backend if self.contenders else EAGER

    @property
    def cores(self) -> int:
        return max(1, sum(engine.core is not None for engine in self.engines))

    @property
    def accelerators(self) -> int:
        return sum(engine.core is None for engine in self.engines)
