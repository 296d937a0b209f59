"""OpenAI's `/v1/embeddings`, for a model that takes texts and gives an `embedding`."""

import base64
import codecs
import time
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from mlsched.serving.gateway.bodies import Body, Headers, Receive, Response, as_json
from mlsched.serving.gateway.served import Served
from mlsched.serving.protocol import Refusal, check_lengths
from mlsched.serving.signature import BYTES, Array, Signature


class _Request(Struct):
    input: str | Annotated[list[str], Meta(min_length=1)]
    model: str = ""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


_decode = msgspec.json.Decoder(_Request).decode


def _output(signature: Signature, name: str) -> int:
    shapes = {tensor.name: tensor.shape for tensor in signature.outputs}
    takes_text = [tensor.datatype for tensor in signature.inputs] == ["BYTES"]
    if not (takes_text and len(shapes.get("embedding", ())) == 2):
        raise Refusal(400, f"{name} gives no embeddings of texts; query /v2/models/{name}/infer")
    return list(shapes).index("embedding")


def _encoded(vector: Array, encoding: str | None) -> object:
    if encoding == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()


async def answer(headers: Headers, receive: Receive, find: Callable[[str], Served]) -> Response:
    began = time.monotonic()
    with Body(headers, receive) as body:
        check_lengths(len(content := await body.read()), None)
        try:
            request = _decode(content.removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            hint = "; send texts, not token ids" * ("`$.input[" in str(error))
            raise Refusal(400, f"not a request for embeddings: {error}{hint}") from None
        model = find(request.model)
        index, limit = _output(model.dispatcher.signature, model.name), model.dispatcher.max_size
        texts = [request.input] if isinstance(request.input, str) else request.input
        if len(texts) > limit:
            raise Refusal(400, f"the query has {len(texts)} texts; the limit is {limit}")
        outputs, size = await model.run([np.array([t.encode() for t in texts], BYTES)], began)
    if request.dimensions not in (None, width := outputs[index].shape[1]):
        raise Refusal(400, f"{model.name} gives {width} dimensions, not {request.dimensions}")
    data = [
        {"object": "embedding", "index": n, "embedding": _encoded(row, request.encoding_format)}
        for n, row in enumerate(outputs[index])
    ]
    usage = {"prompt_tokens": size, "total_tokens": size}
    return as_json({"object": "list", "data": data, "model": model.name, "usage": usage})
