import json

import numpy as np
import pytest

from mlsched.serving.protocol import Refusal, format_request, format_response, parse_request
from mlsched.serving.signature import Signature, Tensor

SIGNATURE = Signature(
    (Tensor("x", "FP32", (-1, 2)), Tensor("ids", "INT8", (-1,))),
    (Tensor("a", "FP32", (-1,)), Tensor("b", "INT8", (-1,))),
    splits=True,
)
X = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2.5, 3, 4]}
IDS = {"name": "ids", "datatype": "INT8", "shape": [2], "data": [7, 8]}
BINARY_IDS = {
    "name": "ids",
    "datatype": "INT8",
    "shape": [2],
    "parameters": {"binary_data_size": 2},
}


def parse(*inputs, tail=None, **fields):
    text = json.dumps({"inputs": inputs, **fields}, indent=1).encode()
    return parse_request(text + (tail or b""), None if tail is None else len(text), SIGNATURE, 10)


@pytest.mark.parametrize(
    ("inputs", "tail"),
    [
        ((X, IDS), None),
        ((IDS, X | {"data": [[1, 2.5], [3, 4]]}), None),
        ((X, BINARY_IDS), b"\7\10"),
    ],
)
def test_flat_nested_and_binary_tensors_read_alike(inputs, tail):
    request = parse(*inputs, tail=tail)
    assert [array.tolist() for array in request.inputs] == [[[1, 2.5], [3, 4]], [7, 8]]
    assert (len(request.inputs[0]), [array.dtype for array in request.inputs]) == (
        2,
        [np.float32, np.int8],
    )


@pytest.mark.parametrize(
    ("inputs", "tail", "cause"),
    [
        ((X,), None, "'ids' is missing"),
        ((X, IDS, IDS), None, "given twice"),
        ((X, IDS | {"name": "id"}), None, "unknown input 'id'; the model has x, ids"),
        ((X | {"datatype": "FP64"}, IDS), None, "datatype 'FP64'; expected FP32"),
        ((X | {"shape": [1, 4]}, IDS), None, r"shape \[1, 4\]; expected \[-1, 2\]"),
        ((X | {"shape": [0, 2], "data": []}, IDS), None, "empty"),
        ((X | {"shape": [-1, 2]}, IDS), None, "shape"),
        ((X | {"shape": [10**15, 2]}, IDS), None, "the limit is 10 items"),
        ((X | {"data": [1, 2, 3]}, IDS), None, "3 values, where its shape needs 4"),
        ((X | {"data": [[1, 2, 3, 4]]}, IDS), None, r"nested as \[1, 4\]"),
        ((X | {"data": [1, "2", 3, 4]}, IDS), None, "'x' of type FP32"),
        ((X | {"data": [1e99, 2, 3, 4]}, IDS), None, "overflow"),
        ((X, IDS | {"data": [1.5, 2]}), None, "'ids' of type INT8"),
        ((X, IDS | {"data": [300, 2]}), None, "out of bounds"),
        ((X, IDS | {"shape": [1], "data": [1]}), None, "x 2, ids 1"),
        ((X, BINARY_IDS), b"\7", "1 bytes, where its shape needs 2"),
        ((X, BINARY_IDS), b"\7\7\7", "belong to no input"),
        ((X, BINARY_IDS | {"parameters": {}}), None, "either `data` or"),
        ((X, IDS | {"parameters": {"shared_memory_region": "r"}}), None, "not supported"),
    ],
)
def test_a_bad_request_is_told_its_cause(inputs, tail, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        parse(*inputs, tail=tail)
    assert refusal.value.status == 400


@pytest.mark.parametrize("content", [b"", b"[]", b"{", b"\xff\xfe", b'{"a":' + b"[" * 100_000])
def test_what_is_no_request_is_refused(content):
    with pytest.raises(Refusal, match="not an inference request"):
        parse_request(content, None, SIGNATURE, 10)


def test_outputs_come_as_they_were_asked_for():
    asked = [{"name": "b", "parameters": {"binary_data": True}}, {"name": "a"}]
    request = parse(X, IDS, outputs=asked, id="q1")
    outputs = [np.array([0.5, 1], np.float32), np.array([1, 2], np.int8)]
    text, binary = format_response("m", SIGNATURE, request, outputs)
    answer = json.loads(text)
    assert (answer["id"], bytes(binary)) == ("q1", b"\1\2")
    assert [(o["name"], o.get("data")) for o in answer["outputs"]] == [("b", None), ("a", [0.5, 1])]


def test_the_generators_requests_read_back():
    inputs = parse(X, IDS).inputs
    parts = format_request(SIGNATURE, inputs)
    request = parse_request(b"".join(parts), len(parts[0]), SIGNATURE, 10)
    np.testing.assert_equal(request.inputs, inputs)
    assert request.outputs == {0: True, 1: True}


TEXTS = Signature((Tensor("query", "BYTES", (-1,)), Tensor("text", "BYTES", (-1,))), (), True)
QUERY = {"name": "query", "datatype": "BYTES", "shape": [1], "data": ["why"]}


def parse_texts(tail=b"", **fields):
    given = {"name": "text", "datatype": "BYTES", "shape": [2]} | fields
    text = json.dumps({"inputs": [QUERY, given]}).encode()
    return parse_request(text + tail, len(text), TEXTS, 10)


@pytest.mark.parametrize(
    "given",
    [
        {"data": ["é", ""]},
        {"data": [["é"], [""]], "shape": [2, 1]},
        {"tail": b"\2\0\0\0\xc3\xa9\0\0\0\0", "parameters": {"binary_data_size": 10}},
    ],
)
def test_texts_read_alike_in_every_form_and_a_single_one_stands_for_all(given):
    found = [array.tolist() for array in parse_texts(**given).inputs]
    assert found == [[b"why", b"why"], ["é".encode(), b""]]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"data": ["a"]}, "1 values"),
        ({"data": [1, 2]}, "Expected `str`"),
        ({"data": ["\ud800", "a"]}, "not an inference request|BYTES"),
        ({"tail": b"\xff\xff\xff\xffa", "parameters": {"binary_data_size": 5}}, "not 2 values"),
    ],
)
def test_bad_texts_are_told_their_cause(given, cause):
    with pytest.raises(Refusal, match=cause):
        parse_texts(**given)
