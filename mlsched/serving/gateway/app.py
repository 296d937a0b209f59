"""The routes of the Open Inference Protocol, as an ASGI application."""

import hmac
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

import mlsched
from mlsched.local.peers import is_trusted_account
from mlsched.model.addresses import is_loopback
from mlsched.model.wording import excerpt
from mlsched.serving import wire
from mlsched.serving.gateway.served import BINARY, JSON, Headers, Receive, Response, Served
from mlsched.serving.protocol import Refusal
from mlsched.serving.service import TOKEN_VARIABLE

_Send = Callable[[dict[str, Any]], Awaitable[None]]
#: Routes that need no token.
_OPEN = (["v2", "health", "live"], ["v2", "health", "ready"], ["mlsched", "door"])
_ADVICE = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


def _json(content: object) -> Response:
    return Response([msgspec.json.encode(content)])


def _check_ready(model: Served | None) -> None:
    if not (model and model.dispatcher.engines):
        raise Refusal(503, "no engine is running")


def _check_account(scope: dict[str, Any], headers: Headers) -> None:
    """Admit only the owner's account. The Host check keeps out web pages in the owner's browser."""
    host = headers.get(b"host", b"localhost").decode("latin-1")
    is_local = is_loopback(re.sub(r":\d+$", "", host).strip("[]"))
    if not (is_local and scope["client"] and is_trusted_account(scope["client"], scope["server"])):
        raise Refusal(
            401,
            "this service answers only its own Unix account, on loopback; "
            f"to let others in, start it with {TOKEN_VARIABLE} set",
        )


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
            response = Response(_json({"error": str(refusal)}).parts, headers, refusal.status)
        body = b"".join(response.parts)
        headers = [*response.headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _route(self, scope: dict[str, Any], receive: Receive) -> Response:
        headers, words = dict(scope["headers"]), scope["path"].strip("/").split("/")
        if words not in _OPEN and self._token:
            self._check_token(headers)
        elif words not in _OPEN:
            _check_account(scope, headers)
        if words[:2] == ["v2", "models"] and words[3:4] == ["versions"]:
            if words[4:5] != ["1"]:
                raise Refusal(404, f"unknown version; {self._model(words[2]).name} has version 1")
            del words[3:5]
        is_query = words[:2] == ["v2", "models"] and words[3:] == ["infer"]
        target = self._model(words[2]) if is_query else self._page(words)
        if scope["method"] not in (allowed := ("POST",) if is_query else ("GET", "HEAD")):
            raise Refusal(405, f"this route takes {allowed[0]}")
        return await target.infer(headers, receive) if isinstance(target, Served) else target

    def _check_token(self, headers: Headers) -> None:
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if not (scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._token)):
            raise Refusal(401, "this service needs its token, as `Authorization: Bearer TOKEN`")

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
                return _json(about | {"extensions": ["binary_tensor_data"]})
            case ["v2", "health", "live"]:
                return _json({"live": True})
            case ["v2", "health", "ready"]:
                for model in self._models.values():
                    _check_ready(model)
                return _json({"ready": True})
            case ["v2", "models", name, "ready"]:
                _check_ready(self._model(name))
                return _json({"ready": True, "name": name})
            case ["v2", "models", name]:
                signature = self._model(name).dispatcher.signature
                tensors = {"inputs": signature.inputs, "outputs": signature.outputs}
                return _json({"name": name, "platform": "pytorch", "versions": ["1"]} | tensors)
            case ["mlsched", name, "status"]:
                return _json(self._model(name).status())
            case ["mlsched", name, "example"]:
                return Response(wire.pack(wire.Run(), self._model(name).example), [BINARY])
            case ["mlsched", "door"] if self._engine_port:
                return _json(self._engine_port)
        name = next(iter(self._models)) if len(self._models) == 1 else "NAME"
        raise Refusal(404, f"no such route; queries go to /v2/models/{name}/infer")
