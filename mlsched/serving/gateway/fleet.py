"""A plan's gateway: it admits replicas, routes queries to them, and announces changed rates."""

import asyncio
import hmac
import secrets
import socket
import time
from collections import defaultdict
from contextlib import suppress
from ssl import SSLContext
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from mlsched.runtime.reporting import announce
from mlsched.serving import wire
from mlsched.serving.batcher import Setting
from mlsched.serving.deployment import Deployment, Hosted
from mlsched.serving.gateway.dispatch import Dispatcher, Engine
from mlsched.serving.gateway.links import BUFFER_BYTES, EngineLink, attend
from mlsched.serving.gateway.scaling import RateWatch
from mlsched.serving.gateway.served import Served
from mlsched.serving.gateway.steering import REPORT_SECONDS, report_traffic
from mlsched.serving.replicas import handshake
from mlsched.serving.service import PlanDetails, Service, as_config, read_config
from mlsched.serving.signature import Array, Signature

#: How long queries wait for a model whose replicas have all gone.
STRANDED_SECONDS = 30


class _Version(NamedTuple):
    """Replicas share a queue only if all these fields are equal."""

    name: str
    source: str
    stamp: int
    slo_ms: float
    signature: Signature


class Fleet:
    def __init__(self, service: Service) -> None:
        self._service = service
        #: New queries go to each model's oldest version that has a replica. That version stays
        #: until the plan that replaces it is in force.
        self.models: dict[str, Served | None] = {}
        self._versions: dict[_Version, Served] = {}
        self._stranded: dict[_Version, int] = {}
        self._watches = defaultdict[str, RateWatch](lambda: RateWatch(service.cool_down_seconds))
        self._unreported: list[float] = []
        self._route()

    async def run(self, port: int, listener: socket.socket, tls: SSLContext | None) -> None:
        self._server = await asyncio.start_server(
            self._admit, sock=listener, ssl=tls, limit=BUFFER_BYTES
        )
        config = read_config()
        self._port, self._asked = port, PlanDetails(config.revision, config.rates)
        announce(port, 1)
        counted_at = reported_at = time.monotonic()
        while True:
            await asyncio.sleep(1)
            config, now = read_config(), time.monotonic()
            self._service = config.service
            if deployment := config.service.deployment:
                self._watch_rates(deployment, now - counted_at)
            idle = (version for version, s in self._versions.items() if not s.dispatcher.engines)
            self._stranded = {version: self._stranded.get(version, 0) + 1 for version in idle}
            self._route()
            counted_at = now
            if now - reported_at >= REPORT_SECONDS:
                engines = sum(len(each.dispatcher.engines) for each in self._versions.values())
                report_traffic(self._unreported, now - reported_at, engines)
                self._unreported, reported_at = [], now

    def _route(self) -> None:
        wanted = self._service.deployment.problem.models if self._service.deployment else ()
        models: dict[str, Served | None] = {demand.name: None for demand in wanted}
        live = {s.name: s for s in reversed(self._versions.values()) if s.dispatcher.engines}
        for version, served in list(self._versions.items()):
            if served.dispatcher.engines:
                continue
            if version.name in live or self._stranded.get(version, 0) > STRANDED_SECONDS:
                heir = live[version.name].dispatcher if version.name in live else None
                heir = heir if heir and heir.signature == version.signature else None
                served.dispatcher.close(heir, f"no replica of {version.name} takes this query")
                del self._versions[version]
            elif version.name in models:
                models[version.name] = served
        self.models.clear()
        self.models.update(models | live)

    def _watch_rates(self, deployment: Deployment, seconds: float) -> None:
        items = defaultdict[str, float](float)
        for served in self._versions.values():
            items[served.name] += served.items
            self._unreported += served.latencies
            served.items, served.latencies = 0, []
        asked = self._asked.rates_for(deployment)
        for demand in deployment.problem.models:
            planned, floor = asked.get(demand.name, demand.rate), demand.min_rate or demand.rate
            wanted = self._watches[demand.name].wanted(items[demand.name] / seconds, planned, floor)
            if wanted != planned:
                asked[demand.name] = wanted
        if (latest := PlanDetails(deployment.revision, asked)) != self._asked:
            announce(self._port, 1, as_config(revision=latest.revision, rates=asked))
            self._asked = latest

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link, challenge = EngineLink(reader, writer), secrets.token_bytes(handshake.CHALLENGE_BYTES)
        with suppress(OSError, EOFError, ValueError):
            async with asyncio.timeout(handshake.TIMEOUT_SECONDS):
                handshake.prepare(writer.get_extra_info("socket"))
                writer.write(challenge)
                given = await reader.readexactly(handshake.PROOF_BYTES)
                if not hmac.compare_digest(given, handshake.proof(challenge)):
                    raise PermissionError
                hello, example = await link.receive()
            if isinstance(hello, wire.Joining):
                writer.writelines(wire.pack(wire.Born(hello.pid)))
                await self._attend(link, hello, example)
        writer.close()

    async def _attend(self, link: EngineLink, hello: wire.Joining, example: list[Array]) -> None:
        hosted, loaded = msgspec.convert(hello.hosted, Hosted), hello.loaded
        version = _Version(
            hosted.name, hosted.source, hosted.stamp, hosted.slo_ms, loaded.signature
        )
        service = replace(self._service, slo_seconds=hosted.slo_ms / 1000)
        served = self._versions.get(version)
        served = served or Served(hosted.name, Dispatcher(loaded, service, example))
        self._versions[version], dispatcher = served, served.dispatcher

        def settle() -> None:
            # A large query is cut so that every replica can take its pieces.
            if sizes := [engine.planned or 1 for engine in dispatcher.engines]:
                dispatcher.setting = Setting(min(sizes))
            self._route()

        asyncio.get_running_loop().call_soon(settle)  # runs after `attend` has added the engine
        work_queue = dispatcher.batcher.cores
        planned = hosted.batch * loaded.signature.item_size
        await attend(link, Engine(link.writer, work_queue, hello.pid, 0, planned), dispatcher)
        settle()
