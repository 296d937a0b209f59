"""One model at a gateway: reading its queries, and keeping count of them."""

import math
import time
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from mlsched.serving import protocol
from mlsched.serving.batcher import Setting
from mlsched.serving.gateway.dispatch import Dispatcher
from mlsched.serving.protocol import EngineStatus, Refusal, Status
from mlsched.serving.service import Service
from mlsched.serving.signature import Array

MAX_HELD_BYTES = 2 * protocol.MAX_BODY_BYTES
Headers = dict[bytes, bytes]
Receive = Callable[[], Awaitable[dict[str, Any]]]
JSON = (b"content-type", b"application/json")
BINARY = (b"content-type", b"application/octet-stream")


class Response(NamedTuple):
    parts: Sequence[bytes | memoryview]
    headers: Sequence[tuple[bytes, bytes]] = (JSON,)
    status: int = 200


def _number(text: bytes, header: bytes) -> int:
    if not (text.isdigit() and len(text) < 19):
        raise Refusal(400, f"the header {header.decode()} must be a whole number")
    return int(text)


def _trial(headers: Headers) -> Setting | None:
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


class Served:
    #: The size of all request bodies that are being read or worked on, across all models.
    held_bytes: ClassVar[int] = 0

    def __init__(
        self,
        name: str,
        service: Service,
        dispatcher: Dispatcher,
        example: list[Array],
        is_built_in: bool = False,
    ) -> None:
        self.name, self.dispatcher, self.example = name, dispatcher, example
        self._service, self._is_built_in = service, is_built_in
        #: The latencies of real queries since they were last collected; infinite if one was shed.
        self.latencies: list[float] = []
        self.items = 0
        self._sizes: deque[int] = deque(maxlen=2000)
        #: Bytes per item in the latest JSON (False) and binary (True) request.
        self._item_bytes = {False: math.inf, True: math.inf}

    def status(self) -> Status:
        dispatcher, accelerators = self.dispatcher, self.dispatcher.batcher.accelerators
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

    async def infer(self, headers: Headers, receive: Receive) -> Response:
        began, trial = time.monotonic(), _trial(headers)
        held: list[int] = []
        try:
            request = await self._read_request(headers, receive, trial, held)
            outputs = await self.dispatcher.infer(request.inputs, request.size, trial)
        except Refusal as refusal:
            if refusal.status == 503 and not trial:
                self.latencies.append(math.inf)
                self.items += self._sizes[-1] if self._sizes else 1
            raise
        finally:
            Served.held_bytes -= sum(held)
        parts = protocol.format_response(self.name, self.dispatcher.signature, request, outputs)
        if not trial:
            self.latencies.append(time.monotonic() - began)
            self._sizes.append(request.size)
            self.items += request.size
        if len(parts) == 1:
            return Response(parts)
        return Response(parts, [BINARY, (protocol.LENGTH_HEADER, b"%d" % len(parts[0]))])

    def _hold(self, length: int, held: list[int]) -> None:
        held.append(length)
        Served.held_bytes += length
        if Served.held_bytes > MAX_HELD_BYTES:
            raise Refusal(503, "overloaded: the requests under way take too much memory")

    async def _read_request(
        self, headers: Headers, receive: Receive, trial: Setting | None, held: list[int]
    ) -> protocol.InferRequest:
        length = _number(headers.get(b"content-length", b"0"), b"content-length")
        given = headers.get(protocol.LENGTH_HEADER)
        json_length = None if given is None else _number(given, protocol.LENGTH_HEADER)
        protocol.check_lengths(length, json_length)
        # Shedding must cost little, so it is tried on a guess at the size before the body is read.
        guess = int(length / self._item_bytes[bool(given)])
        self.dispatcher.queue_for(max(1, min(guess, self._service.max_size)), trial)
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
        signature, max_size = self.dispatcher.signature, self._service.max_size
        request = protocol.parse_request(content, json_length, signature, max_size)
        self._item_bytes[bool(given)] = (length or math.inf) / request.size
        return request
