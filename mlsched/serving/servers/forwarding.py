"""Passing one HTTP request on, with its answer streamed back. WebSockets are passed on too."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from ssl import SSLContext
from typing import NamedTuple

import aiohttp
from aiohttp import WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from mlsched.serving.gateway.startup import KEEP_ALIVE_SECONDS
from mlsched.serving.servers.settings import PROOF_HEADER

#: The headers that describe one connection, and not the message.
_OF_THE_HOP = {
    *("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer"),
    *("transfer-encoding", "upgrade", "expect"),
}
#: A body up to this size is held, so that it can be sent again.
HELD_BYTES = 1 << 20
_MESSAGE_BYTES = 256 << 20
#: Shorter than any common server keeps an idle connection, so that none closes as it is reused.
_REUSE_SECONDS = 1.0
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Upstream(NamedTuple):
    url: str
    #: For the relay of a replica on another machine: how to trust it, and how it trusts us.
    tls: SSLContext | None = None
    proof: str = ""


class NoAnswer(Exception):
    """The upstream failed before the caller had been sent anything."""

    def __init__(self, may_have_run: bool) -> None:
        self.may_have_run = may_have_run


def make_session() -> aiohttp.ClientSession:
    """A client that adds, decodes and remembers nothing."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_REUSE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        max_field_size=1 << 16,
    )


async def make_runner(handler: Handler, shutdown_seconds: float) -> web.ServerRunner:
    """A caller that leaves cancels its request, so that a model stops writing for nobody."""
    server = web.Server(
        handler,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        keepalive_timeout=KEEP_ALIVE_SECONDS,
        max_field_size=1 << 16,
        max_line_size=1 << 16,
    )
    await (runner := web.ServerRunner(server, shutdown_timeout=shutdown_seconds)).setup()
    return runner


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((n, v) for n, v in headers.items() if n.lower() not in _OF_THE_HOP)


async def hold_body(request: web.BaseRequest) -> bytes | None:
    """The body, or None if it is to be streamed."""
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # the answer itself has not begun
    is_small = (request.content_length or HELD_BYTES + 1) <= HELD_BYTES
    return await request.content.read() if is_small or not request.body_exists else None


async def forward(
    session: aiohttp.ClientSession,
    upstream: Upstream,
    request: web.BaseRequest,
    headers: CIMultiDict[str],
    body: bytes | None,
) -> web.StreamResponse:
    # Only the path and query come from the caller, whatever its request line names.
    url, tls = URL(f"{upstream.url}/{request.rel_url.raw_path_qs[1:]}", encoded=True), upstream.tls
    headers = CIMultiDict([(n, v) for n, v in headers.items() if n.lower() != PROOF_HEADER.lower()])
    if upstream.proof:
        headers[PROOF_HEADER] = upstream.proof
    try:
        if web.WebSocketResponse().can_prepare(request):
            return await _bridge(session, url, tls, request, headers)
        answer = await session.request(
            request.method,
            url,
            headers=headers,
            data=request.content if body is None else body or None,
            allow_redirects=False,
            ssl=tls or True,
        )
    except aiohttp.WSServerHandshakeError as refusal:
        return web.Response(status=refusal.status if refusal.status >= 400 else 502)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        raise NoAnswer(may_have_run=False) from None
    except aiohttp.ClientError:
        raise NoAnswer(may_have_run=True) from None
    async with answer:
        response = web.StreamResponse(
            status=answer.status, reason=answer.reason, headers=end_to_end(answer.headers)
        )
        try:
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:  # a clean end would pass half an answer off as whole
                request.transport.close()
    return response


async def _bridge(
    session: aiohttp.ClientSession,
    url: URL,
    tls: SSLContext | None,
    request: web.BaseRequest,
    headers: CIMultiDict[str],
) -> web.WebSocketResponse:
    offered = [each.strip() for each in headers.get("Sec-WebSocket-Protocol", "").split(",")]
    async with session.ws_connect(
        url,
        protocols=list(filter(None, offered)),
        headers=[(n, v) for n, v in headers.items() if not n.lower().startswith("sec-websocket")],
        max_msg_size=_MESSAGE_BYTES,
        ssl=tls or True,
    ) as theirs:
        chosen = [theirs.protocol] if theirs.protocol else []
        own = web.WebSocketResponse(protocols=chosen, max_msg_size=_MESSAGE_BYTES, compress=False)
        await own.prepare(request)
        await _relay_both_ways(own, theirs)
    return own


async def _relay_both_ways(*ends: _Socket) -> None:
    """Until one end closes. The other is no longer read then, or it would close unconfirmed."""
    async with asyncio.TaskGroup() as group:
        pumps = [group.create_task(_pump(*pair)) for pair in (ends, ends[::-1])]
        ended, going = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for pump in going:
            pump.cancel()
    code, reason = max(pump.result() for pump in ended)
    for end in ends:
        await end.close(code=code, message=reason.encode())


async def _pump(source: _Socket, sink: _Socket) -> tuple[int, str]:
    """Returns the code and the reason with which `source` closed."""
    while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
        with suppress(ConnectionError):  # the other pump learns why
            is_text = message.type is WSMsgType.TEXT
            await (sink.send_str(message.data) if is_text else sink.send_bytes(message.data))
    if message.type is WSMsgType.CLOSE:
        return message.data or aiohttp.WSCloseCode.OK, message.extra or ""
    return aiohttp.WSCloseCode.GOING_AWAY, ""
