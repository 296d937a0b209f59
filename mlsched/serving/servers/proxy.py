"""`python -m mlsched.serving.servers.proxy COMMAND...`: the job behind a server's URL."""

import asyncio
import hmac
import signal
import sys
import time
from contextlib import suppress

import aiohttp
import structlog
from aiohttp import web
from msgspec.structs import asdict
from multidict import CIMultiDict

from mlsched.local import certificates
from mlsched.model import wording
from mlsched.runtime.reporting import announce
from mlsched.serving.gateway import startup
from mlsched.serving.gateway.startup import Front
from mlsched.serving.gateway.steering import REPORT_SECONDS, report_traffic
from mlsched.serving.protocol import Refusal
from mlsched.serving.replicas.handshake import proof
from mlsched.serving.servers import forwarding
from mlsched.serving.servers.balancer import Balancer, Member
from mlsched.serving.servers.callers import Callers
from mlsched.serving.servers.forwarding import NoAnswer, Upstream
from mlsched.serving.servers.settings import JOIN_ROUTE, PROOF_HEADER
from mlsched.serving.service import as_config, read_config

log = structlog.get_logger()

#: How long a request waits for a replica to start.
WAIT_SECONDS = 900.0
_TICK_SECONDS, _REST_SECONDS, _HEARTBEAT_SECONDS = 0.1, 0.5, 20.0
#: Requests with these methods may be sent again, even if they might have run (RFC 9110).
_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "PUT", "DELETE")
_MOST_REPEATS = 2


class Proxy:
    def __init__(self, front: Front, session: aiohttp.ClientSession) -> None:
        service = front.config.service
        assert service.server
        self._front, self._session, self._failed = front, session, service.failed
        self._balancer = Balancer(service.server, service.cool_down_seconds, front.config.demand)
        self._callers = Callers(front.token, front.port)
        self._ticked = asyncio.Event()
        self._latencies: list[float] = []
        self.links: set[web.WebSocketResponse] = set()

    async def steer(self) -> None:
        announced, reported_at = None, time.monotonic()
        while True:
            self._failed, now = read_config().service.failed, time.monotonic()
            if (demand := self._balancer.review(now)) != announced:
                log.info("replicas", wanted=demand.replicas, ready=demand.ready)
                announce(self._front.port, 1, as_config(**asdict(announced := demand)))
            if now - reported_at >= REPORT_SECONDS:
                report_traffic(self._latencies, now - reported_at, demand.ready)
                self._latencies, reported_at = [], now
            self._ticked.set()
            self._ticked.clear()
            await asyncio.sleep(_TICK_SECONDS)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            if request.path == JOIN_ROUTE:
                return await self._attend(request)
            if (redirect := self._callers.sign_in(request)) is not None:
                return redirect
            return await self._pass_on(request, self._callers.admit(request))
        except Refusal as refusal:
            advice = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
            status = refusal.status
            return web.json_response(
                {"error": str(refusal)}, status=status, headers=advice.get(status)
            )

    async def _attend(self, request: web.BaseRequest) -> web.WebSocketResponse:
        """A replica gets requests for as long as it keeps this connection."""
        given = request.headers.get(PROOF_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(given, proof(b"replica").hex().encode()):
            raise Refusal(401, "this route is for the service's own replicas")
        query, certificate = request.query, self._front.config.service.certificate
        upstream = Upstream(query.get("server") or query["relay"])
        if "relay" in query:
            tls = certificates.client_context(certificate) if certificate else None
            upstream = upstream._replace(tls=tls, proof=proof(b"proxy").hex())
        await (link := web.WebSocketResponse(heartbeat=_HEARTBEAT_SECONDS)).prepare(request)
        member = Member(query["job"], upstream)
        if member.job not in self._balancer.demand.retired:
            self._balancer.members.append(member)
        self.links.add(link)
        try:
            await link.receive()
        finally:
            self.links.remove(link)
            with suppress(ValueError):
                self._balancer.members.remove(member)
        return link

    async def _await_replica(self) -> Member:
        give_up, failed = time.monotonic() + WAIT_SECONDS, self._failed
        while not (member := self._balancer.choose(time.monotonic())):
            if self._failed != failed:
                raise Refusal(503, f"its server cannot start; see `mlsched logs {self._failed}`")
            if time.monotonic() > give_up:
                raise Refusal(503, f"no replica has started in {wording.duration(WAIT_SECONDS)}")
            await self._ticked.wait()
        return member

    async def _pass_on(
        self, request: web.BaseRequest, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        began = time.monotonic()
        self._balancer.count(+1)
        try:
            await self._await_replica()  # a body that waits unread takes no memory
            response = await self._send(request, headers, await forwarding.hold_body(request))
        finally:
            self._balancer.count(-1)
        if not isinstance(response, web.WebSocketResponse):
            self._latencies.append(time.monotonic() - began)
        return response

    async def _send(
        self, request: web.BaseRequest, headers: CIMultiDict[str], body: bytes | None
    ) -> web.StreamResponse:
        repeats = _MOST_REPEATS if request.method in _IDEMPOTENT and body is not None else 0
        while repeats >= 0:
            member = await self._await_replica()
            member.busy += 1
            try:
                return await forwarding.forward(
                    self._session, member.upstream, request, headers, body
                )
            except NoAnswer as failure:
                repeats -= failure.may_have_run
                member.rests_until = time.monotonic() + _REST_SECONDS
            finally:
                member.busy -= 1
        raise Refusal(502, "the server ended without an answer, and may have run this request")


async def _serve(front: Front) -> None:
    async with forwarding.make_session() as session:
        proxy = Proxy(front, session)
        runner = await forwarding.make_runner(proxy.handle, startup.DRAIN_SECONDS / 2)
        site = web.SockSite(runner, front.listener, ssl_context=front.tls, backlog=2048)
        await site.start()
        steering = asyncio.create_task(proxy.steer())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, steering.cancel)
        with suppress(asyncio.CancelledError):
            await steering
        await site.stop()
        await asyncio.gather(*(link.close() for link in proxy.links))
        await runner.cleanup()


if __name__ == "__main__":
    sys.exit(startup.run("proxy", _serve))
