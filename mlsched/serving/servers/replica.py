"""`python -m mlsched.serving.servers.replica COMMAND...`: the job of one replica.

It runs the command, checks its health, and offers it to the proxy. If the proxy is on another
machine, it relays the requests, so the command need listen only on loopback.
"""

import asyncio
import hmac
import os
import re
import signal
import socket
import sys
from contextlib import suppress
from ssl import SSLContext
from urllib.parse import urlsplit

import aiohttp
import psutil
from aiohttp import web

from mlsched.errors import BadInput, MlschedError
from mlsched.local import certificates
from mlsched.local.listening import bind
from mlsched.model.addresses import LOOPBACK, with_port
from mlsched.model.environment import SECRET_VARIABLE
from mlsched.runtime.reporting import announce
from mlsched.serving.gateway.startup import take_tls
from mlsched.serving.replicas.handshake import proof
from mlsched.serving.servers import forwarding
from mlsched.serving.servers.forwarding import NoAnswer, Upstream
from mlsched.serving.servers.settings import JOIN_ROUTE, PROOF_HEADER, Replica
from mlsched.serving.service import CONFIG_VARIABLE, TOKEN_VARIABLE, as_config, read_config

#: A server is ended after this many failed checks in a row.
MOST_FAILURES = 3
_CHECK_SECONDS, _CHECK_TIMEOUT_SECONDS, _POLL_SECONDS = 2.0, 20.0, 0.1
_PRIVATE = (CONFIG_VARIABLE, SECRET_VARIABLE, TOKEN_VARIABLE)


async def _start(command: list[str], port: int) -> asyncio.subprocess.Process:
    variables = {name: value for name, value in os.environ.items() if name not in _PRIVATE}
    words = [re.sub(r"\$PORT\b|\$\{PORT\}", str(port), word) for word in command]
    try:
        return await asyncio.create_subprocess_exec(
            *words, env=variables | {"PORT": str(port), "HOST": LOOPBACK}
        )
    except OSError as error:
        raise BadInput(f"cannot run {words[0]}: {error.strerror}") from None


def _listeners() -> dict[int, str]:
    """The ports on which the command listens, each with the host at which to call it."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN and each.laddr:
                    host, port = each.laddr
                    found[port] = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return found


class Sidecar:
    def __init__(self, replica: Replica, session: aiohttp.ClientSession, port: int) -> None:
        self._replica, self._session, self._port = replica, session, port
        self._host = LOOPBACK

    @property
    def _server(self) -> str:
        return f"http://{with_port(self._host, self._port)}"

    async def _problem(self) -> str:
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT_SECONDS):
                if not (path := self._replica.health_path):
                    (await asyncio.open_connection(self._host, self._port))[1].close()
                    return ""
                async with self._session.get(self._server + path, allow_redirects=False) as answer:
                    return "" if answer.ok else f"{path} answers {answer.status}"
        except TimeoutError:
            return f"it has not answered in {_CHECK_TIMEOUT_SECONDS:g}s"
        except (OSError, aiohttp.ClientError):
            return f"it does not answer on $PORT, which is {self._port}"

    async def await_health(self) -> None:
        said = None
        while True:
            listeners = _listeners()
            self._host = listeners.get(self._port, LOOPBACK)
            if not (problem := await self._problem()):
                return
            if listeners and self._port not in listeners:
                problem += f"; it listens on {', '.join(map(str, listeners))}"
            if problem != said:
                announce(details=as_config(problem=(said := problem)))
            await asyncio.sleep(_POLL_SECONDS if self._port not in listeners else 5 * _POLL_SECONDS)

    async def watch_health(self) -> None:
        failures = 0
        while failures < MOST_FAILURES:
            await asyncio.sleep(_CHECK_SECONDS)
            failures = failures + 1 if (problem := await self._problem()) else 0
        raise MlschedError(f"the server failed {failures} health checks: {problem}")

    async def _relay(self, request: web.BaseRequest) -> web.StreamResponse:
        given = request.headers.get(PROOF_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(given, proof(b"proxy").hex().encode()):
            return web.Response(status=401)
        headers, body = forwarding.end_to_end(request.headers), await forwarding.hold_body(request)
        try:
            return await forwarding.forward(
                self._session, Upstream(self._server), request, headers, body
            )
        except NoAnswer:
            if request.transport:  # the proxy decides whether to send it again
                request.transport.close()
            return web.Response(status=502)

    async def _offer(self, tls: SSLContext | None) -> dict[str, str]:
        """Where the proxy is to send requests: to the server, or to a relay that this starts."""
        proxy = urlsplit(self._replica.url)
        with socket.create_connection((proxy.hostname, proxy.port), 10) as link:
            if (own := link.getsockname()[0]) == link.getpeername()[0]:
                return {"server": self._server}
        runner, listener = await forwarding.make_runner(self._relay, 0), bind((own, 0))
        await web.SockSite(runner, listener, ssl_context=tls).start()
        return {"relay": f"http{'s' * bool(tls)}://{with_port(own, listener.getsockname()[1])}"}

    async def stay_joined(self, tls: SSLContext | None) -> None:
        certificate, offer = read_config().service.certificate, None
        while True:
            self._replica = read_config().service.replica or self._replica
            with suppress(OSError, aiohttp.ClientError):
                offer = offer or await self._offer(tls)
                async with self._session.ws_connect(
                    self._replica.url + JOIN_ROUTE,
                    params=offer | {"job": os.environ["MLSCHED_JOB_ID"]},
                    headers={PROOF_HEADER: proof(b"replica").hex()},
                    heartbeat=_CHECK_TIMEOUT_SECONDS,
                    ssl=certificates.client_context(certificate) if certificate else True,
                ) as link:
                    await link.receive()
            await asyncio.sleep(5 * _POLL_SECONDS)

    async def run(self, tls: SSLContext | None) -> None:
        await self.await_health()
        announce(self._port, 1, as_config(problem=""))
        joined = asyncio.create_task(self.stay_joined(tls))
        try:
            await self.watch_health()
        finally:
            joined.cancel()


async def _run(command: list[str]) -> None:
    replica, tls = read_config().service.replica, take_tls()
    assert replica
    with bind((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    async with forwarding.make_session() as session:
        server = await _start(command, port)
        serving = asyncio.create_task(Sidecar(replica, session, port).run(tls))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        ended = asyncio.create_task(server.wait())
        await asyncio.wait((serving, ended), return_when=asyncio.FIRST_COMPLETED)
        if serving.done() and not serving.cancelled():
            serving.result()
        serving.cancel()
        with suppress(ProcessLookupError):
            server.terminate()  # it has the job's grace to finish its requests
        raise MlschedError(f"the server ended with status {await ended}")


if __name__ == "__main__":
    try:
        asyncio.run(_run(sys.argv[1:]))
    except MlschedError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
