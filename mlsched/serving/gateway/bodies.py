"""Reading the bodies of requests, within one limit on the memory that they all hold."""

import zlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import msgspec

from mlsched.serving import protocol
from mlsched.serving.protocol import Refusal

MAX_HELD_BYTES = 2 * protocol.MAX_BODY_BYTES
Headers = dict[bytes, bytes]
Receive = Callable[[], Awaitable[dict[str, Any]]]
JSON = (b"content-type", b"application/json")
BINARY = (b"content-type", b"application/octet-stream")


class Response(NamedTuple):
    parts: Sequence[bytes | memoryview]
    headers: Sequence[tuple[bytes, bytes]] = (JSON,)
    status: int = 200


def as_json(content: object) -> Response:
    return Response([msgspec.json.encode(content)])


def number(text: bytes, header: bytes) -> int:
    if not (text.isdigit() and len(text) < 19):
        raise Refusal(400, f"the header {header.decode()} must be a whole number")
    return int(text)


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


class Body:
    """A request's body, which counts as held until the block ends."""

    _all_bytes: ClassVar[int] = 0

    def __init__(self, headers: Headers, receive: Receive) -> None:
        self._encoding, self._receive, self._bytes = headers.get(b"content-encoding"), receive, 0
        self.length = number(headers.get(b"content-length", b"0"), b"content-length")
        given = headers.get(protocol.LENGTH_HEADER)
        self.json_length = None if given is None else number(given, protocol.LENGTH_HEADER)
        protocol.check_lengths(self.length, self.json_length)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        Body._all_bytes -= self._bytes

    def _hold(self, content: bytes) -> bytes:
        self._bytes += len(content)
        Body._all_bytes += len(content)
        if Body._all_bytes > MAX_HELD_BYTES:
            raise Refusal(503, "overloaded: the requests under way take too much memory")
        return content

    async def read(self) -> bytes:
        chunks, has_more = [], True
        while has_more:
            message = await self._receive()
            chunks.append(self._hold(message.get("body", b"")))
            protocol.check_lengths(self._bytes, self.json_length)
            has_more = message.get("more_body", False)
        content = b"".join(chunks)
        return self._hold(_decompress(content, self._encoding)) if self._encoding else content
