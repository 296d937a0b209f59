"""The routes of the Open Inference Protocol, as an ASGI application."""

import hmac
import math
import time
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

import mlsched
from mlsched.model.service import Orders
from mlsched.model.wording import excerpt
from mlsched.serving import protocol, wire
from mlsched.serving.gateway.dispatch import Dispatcher
from mlsched.serving.lanes import Setting
from mlsched.serving.protocol import Refusal
from mlsched.serving.signature import Array
from mlsched.serving.status import EngineStatus, Status

#: The bodies of all requests that are being read or worked on.
MAX_HELD_BYTES = 2 * protocol.MAX_BODY_BYTES
_Headers = dict[bytes, bytes]
_Receive = Callable[[], Awaitable[dict[str, Any]]]
_Send = Callable[[dict[str, Any]], Awaitable[None]]
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
#: Routes that need no token.
_OPEN = (["v2", "health", "live"], ["v2", "health", "ready"])
_ADVICE = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class _Response(NamedTuple):
    parts: Sequence[bytes | memoryview]
    headers: Sequence[tuple[bytes, bytes]] = (_JSON,)
    status: int = 200


def _json(content: object) -> _Response:
    return _Response([msgspec.json.encode(content)])


def _number(text: bytes, header: bytes) -> int:
    if not (text.isdigit() and len(text) < 19):
        raise Refusal(400, f"the header {header.decode()} must be a whole number")
    return int(text)


def _trial(headers: _Headers) -> Setting | None:
    if (given := headers.get(protocol.TRIAL_HEADER)) is None:
        return None
    batch, _, threshold = given.partition(b",")
    return Setting(*(max(1, _number(text, protocol.TRIAL_HEADER)) for text in (batch, threshold)))


def _decompress(content: bytes, encoding: bytes) -> bytes:
    if encoding.lower() == b"identity":
        return content
    if encoding.lower() not in (b"gzip", b"deflate"):
        raise Refusal(415, "the content encoding must be gzip or deflate")
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(
            content, protocol.MAX_BODY_BYTES + 1
        )
    except zlib.error as error:
        raise Refusal(400, f"the body cannot be decompressed: {error}") from None


class App:
    def __init__(
        self,
        orders: Orders,
        dispatcher: Dispatcher,
        example: list[Array],
        token: str,
        is_built_in: bool,
    ) -> None:
        self._name, self._service, self._dispatcher = orders.name, orders.service, dispatcher
        self._example, self._token, self._is_built_in = example, token.encode(), is_built_in
        #: Of real queries, until they are collected; infinite for one that was shed.
        self.latencies: list[float] = []
        self._sizes: deque[int] = deque(maxlen=2000)
        self._held_bytes = 0
        #: By whether the tensors came in binary, in the last request of that kind.
        self._item_bytes = {False: math.inf, True: math.inf}

    async def __call__(self, scope: dict[str, Any], receive: _Receive, send: _Send) -> None:
        try:
            response = await self._route(scope, receive)
        except Refusal as refusal:
            headers = [_JSON, *_ADVICE.get(refusal.status, ())]
            response = _Response(_json({"error": str(refusal)}).parts, headers, refusal.status)
        body = b"".join(response.parts)
        headers = [*response.headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _route(self, scope: dict[str, Any], receive: _Receive) -> _Response:
        headers, words = dict(scope["headers"]), scope["path"].strip("/").split("/")
        if words not in _OPEN:
            self._check_token(headers)
        if words[:2] == ["v2", "models"] and len(words) > 2:
            words = ["v2", "models", self._name, *self._after_model(words[2:])]
        page = None if words == ["v2", "models", self._name, "infer"] else self._page(words)
        if scope["method"] not in (allowed := ("GET", "HEAD") if page else ("POST",)):
            raise Refusal(405, f"this route takes {allowed[0]}")
        return page or await self._infer(headers, receive)

    def _check_token(self, headers: _Headers) -> None:
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        is_right = scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._token)
        if self._token and not is_right:
            raise Refusal(401, "this service needs its token, as `Authorization: Bearer TOKEN`")

    def _after_model(self, words: list[str]) -> list[str]:
        if words[0] != self._name:
            raise Refusal(404, f"unknown model {excerpt(words[0])}; this service has {self._name}")
        if words[1:2] != ["versions"]:
            return words[1:]
        if words[2:3] != ["1"]:
            raise Refusal(404, f"unknown version; {self._name} has version 1")
        return words[3:]

    def _page(self, words: list[str]) -> _Response:
        signature = self._dispatcher.signature
        match words:
            case ["v2"]:
                about = {"name": "mlsched", "version": mlsched.__version__}
                return _json(about | {"extensions": ["binary_tensor_data"]})
            case ["v2", "health", "live"]:
                return _json({"live": True})
            case ["v2", "health", "ready"] | ["v2", "models", _, "ready"]:
                if not self._dispatcher.engines:
                    raise Refusal(503, "no engine is running")
                return _json({"ready": True} | ({"name": self._name} if "models" in words else {}))
            case ["v2", "models", _]:
                about = {"name": self._name, "platform": "pytorch"}
                tensors = {"inputs": signature.inputs, "outputs": signature.outputs}
                return _json(about | {"versions": ["1"]} | tensors)
            case ["mlsched", self._name, "status"]:
                return _json(self._status())
            case ["mlsched", self._name, "example"]:
                return _Response(wire.pack(wire.Run(), self._example), [_BINARY])
        raise Refusal(404, f"no such route; queries go to /v2/models/{self._name}/infer")

    def _status(self) -> Status:
        dispatcher, accelerators = self._dispatcher, self._dispatcher.lanes.accelerators
        return Status(
            dispatcher.signature,
            self._service.slo_seconds,
            self._service.max_size,
            self._is_built_in,
            dispatcher.setting,
            [EngineStatus(engine.pid, engine.core) for engine in dispatcher.engines],
            accelerators.profile if accelerators else None,
            list(self._sizes),
            time.process_time(),
            dispatcher.cpu_seconds,
        )

    async def _infer(self, headers: _Headers, receive: _Receive) -> _Response:
        began, trial = time.monotonic(), _trial(headers)
        held: list[int] = []
        try:
            request = await self._read_request(headers, receive, trial, held)
            outputs = await self._dispatcher.infer(request.inputs, request.size, trial)
        except Refusal as refusal:
            if refusal.status == 503 and not trial:
                self.latencies.append(math.inf)
            raise
        finally:
            self._held_bytes -= sum(held)
        parts = protocol.format_response(self._name, self._dispatcher.signature, request, outputs)
        if not trial:
            self.latencies.append(time.monotonic() - began)
            self._sizes.append(request.size)
        if len(parts) == 1:
            return _Response(parts)
        return _Response(parts, [_BINARY, (protocol.LENGTH_HEADER, b"%d" % len(parts[0]))])

    def _hold(self, length: int, held: list[int]) -> None:
        held.append(length)
        self._held_bytes += length
        if self._held_bytes > MAX_HELD_BYTES:
            raise Refusal(503, "overloaded: the requests under way take too much memory")

    async def _read_request(
        self, headers: _Headers, receive: _Receive, trial: Setting | None, held: list[int]
    ) -> protocol.Request:
        length = _number(headers.get(b"content-length", b"0"), b"content-length")
        given = headers.get(protocol.LENGTH_HEADER)
        json_length = None if given is None else _number(given, protocol.LENGTH_HEADER)
        protocol.check_lengths(length, json_length)
        # Shedding must cost little, so it is tried on a guess at the size before the body is read.
        guess = int(length / self._item_bytes[bool(given)])
        self._dispatcher.lane_for(max(1, min(guess, self._service.max_size)), trial)
        chunks, has_more = [], True
        while has_more:
            message = await receive()
            chunks.append(message.get("body", b""))
            self._hold(len(chunks[-1]), held)
            protocol.check_lengths(sum(held), json_length)
            has_more = message.get("more_body", False)
        content = b"".join(chunks)
        if encoding := headers.get(b"content-encoding"):
            self._hold(len(content := _decompress(content, encoding)), held)
        signature, max_size = self._dispatcher.signature, self._service.max_size
        request = protocol.parse_request(content, json_length, signature, max_size)
        self._item_bytes[bool(given)] = (length or math.inf) / request.size
        return request
