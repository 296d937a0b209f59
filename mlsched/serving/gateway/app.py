"""The routes of the Open Inference Protocol and of OpenAI's embeddings, as an ASGI application."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import mlsched
from mlsched.model.wording import excerpt
from mlsched.serving import wire
from mlsched.serving.gateway import access, embeddings
from mlsched.serving.gateway.bodies import BINARY, JSON, Receive, Response, as_json
from mlsched.serving.gateway.served import Served
from mlsched.serving.protocol import Refusal

_Send = Callable[[dict[str, Any]], Awaitable[None]]
#: Routes that need no token.
_OPEN = (["v2", "health", "live"], ["v2", "health", "ready"], ["mlsched", "door"])
_ADVICE = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


def _check_ready(model: Served | None) -> None:
    if not (model and model.dispatcher.engines):
        raise Refusal(503, "no engine is running")


def _check_method(scope: dict[str, Any], *allowed: str) -> None:
    if scope["method"] not in allowed:
        raise Refusal(405, f"this route takes {allowed[0]}")


class App:
    """`models` may change while it runs. A model that no engine has loaded yet is None."""

    def __init__(
        self, models: Mapping[str, Served | None], token: str, engine_port: int = 0
    ) -> None:
        self._models, self._token, self._engine_port = models, token.encode(), engine_port

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: _Send) -> None:
        try:
            response = await self._route(scope, receive)
        except Refusal as refusal:
            headers = [JSON, *_ADVICE.get(refusal.status, ())]
            as_openai = {"message": str(refusal), "type": "invalid_request_error"}
            error = as_openai if scope["path"].startswith("/v1/") else str(refusal)
            response = Response(as_json({"error": error}).parts, headers, refusal.status)
        body = b"".join(response.parts)
        headers = [*response.headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _route(self, scope: dict[str, Any], receive: Receive) -> Response:
        headers, words = dict(scope["headers"]), scope["path"].strip("/").split("/")
        if words not in _OPEN and self._token:
            access.check_token(headers.get(b"authorization", b""), self._token)
        elif words not in _OPEN:
            host = headers.get(b"host", b"localhost").decode("latin-1")
            access.check_account(host, scope["client"], scope["server"])
        if words == ["v1", "embeddings"]:
            _check_method(scope, "POST")
            return await embeddings.answer(headers, receive, self._named_or_only)
        if words[:2] == ["v2", "models"] and words[3:4] == ["versions"]:
            if words[4:5] != ["1"]:
                raise Refusal(404, f"unknown version; {self._model(words[2]).name} has version 1")
            del words[3:5]
        is_query = words[:2] == ["v2", "models"] and words[3:] == ["infer"]
        target = self._model(words[2]) if is_query else self._page(words)
        _check_method(scope, *(("POST",) if is_query else ("GET", "HEAD")))
        return await target.infer(headers, receive) if isinstance(target, Served) else target

    def _named_or_only(self, name: str) -> Served:
        return self._model(next(iter(self._models)) if len(self._models) == 1 else name)

    def _model(self, name: str) -> Served:
        if name not in self._models:
            known = ", ".join(self._models)
            raise Refusal(404, f"unknown model {excerpt(name)}; this service has {known}")
        if model := self._models[name]:
            return model
        raise Refusal(503, f"no replica of {name} is running")

    def _page(self, words: list[str]) -> Response:
        match words:
            case ["v2"]:
                about = {"name": "mlsched", "version": mlsched.__version__}
                return as_json(about | {"extensions": ["binary_tensor_data"]})
            case ["v2", "health", "live"]:
                return as_json({"live": True})
            case ["v2", "health", "ready"]:
                for model in self._models.values():
                    _check_ready(model)
                return as_json({"ready": True})
            case ["v2", "models", name, "ready"]:
                _check_ready(self._model(name))
                return as_json({"ready": True, "name": name})
            case ["v2", "models", name]:
                signature = self._model(name).dispatcher.signature
                tensors = {"inputs": signature.inputs, "outputs": signature.outputs}
                return as_json({"name": name, "platform": "pytorch", "versions": ["1"]} | tensors)
            case ["v1", "models"]:
                about_each = {"object": "model", "created": 0, "owned_by": "mlsched"}
                data = [{"id": name} | about_each for name in self._models]
                return as_json({"object": "list", "data": data})
            case ["mlsched", name, "status"]:
                return as_json(self._model(name).status())
            case ["mlsched", name, "example"]:
                return Response(
                    wire.pack(wire.Run(), self._model(name).dispatcher.example), [BINARY]
                )
            case ["mlsched", "door"] if self._engine_port:
                return as_json(self._engine_port)
        name = next(iter(self._models)) if len(self._models) == 1 else "NAME"
        raise Refusal(404, f"no such route; queries go to /v2/models/{name}/infer")
