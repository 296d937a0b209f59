"""A gateway's control loop: it applies its configuration, and asks for more or fewer cores."""

import asyncio
import math
import os
import time

import structlog
from msgspec.structs import asdict

from mlsched.runtime.reporting import announce, report
from mlsched.serving.gateway.scaling import Scaler, Second, p95
from mlsched.serving.gateway.versions import Versions
from mlsched.serving.service import ServiceConfig, as_config, read_config

log = structlog.get_logger()

_TICK_SECONDS = 0.2
REPORT_SECONDS = 5.0


def report_traffic(latencies: list[float], seconds: float, engines: int) -> None:
    if latencies:
        answered = [latency for latency in latencies if latency < math.inf]
        rate, shed_rate = len(answered) / seconds, (len(latencies) - len(answered)) / seconds
        report(p95_ms=1000 * p95(answered), rate=rate, shed_rate=shed_rate, engines=engines)


class Steering:
    def __init__(self, config: ServiceConfig, port: int, versions: Versions) -> None:
        self._config, self._port, self._versions = config, port, versions
        self._wanted, service = len(config.cores), config.service
        self._scaler = Scaler(
            service.slo_seconds, self._wanted, service.max_cpus, service.cool_down_seconds
        )
        self._asked = 0
        self._announced: object = None
        self._judged_at = self._reported_at = time.monotonic()
        self._unreported: list[float] = []

    async def run(self) -> None:
        while True:
            self._obey()
            for pool in self._versions.pools:
                pool.end_hung_engines()
            now = time.monotonic()
            if now - self._judged_at >= 1:
                self._judge(now)
            self._ask()
            if now - self._reported_at >= REPORT_SECONDS:
                self._report(now)
            await asyncio.sleep(_TICK_SECONDS if self._asked else 0.01)

    def _obey(self) -> None:
        self._config = read_config()
        cores, dispatcher = self._config.cores[: self._wanted], self._versions.current.dispatcher
        self._versions.follow(self._config, cores)
        if set(cores) != os.sched_getaffinity(0):
            os.sched_setaffinity(0, cores)
        if (
            setting := dispatcher.batcher.setting(self._config.service.tuning)
        ) != dispatcher.setting:
            dispatcher.setting = setting
            log.info("new setting", **setting._asdict())

    def _judge(self, now: float) -> None:
        served, granted = self._versions.served, len(self._config.cores)
        dispatcher, latencies, served.latencies = served.dispatcher, served.latencies, []
        busy, dispatcher.busy_seconds = dispatcher.busy_seconds / (now - self._judged_at), 0.0
        self._judged_at, self._scaler.slo_seconds = now, dispatcher.slo_seconds
        self._unreported += latencies
        # Released cores may already be another job's, so wait until the release is confirmed.
        if granted <= self._wanted and not dispatcher.is_in_trials:
            self._wanted = self._scaler.wanted(Second(latencies, busy), granted)

    def _ask(self) -> None:
        """Announce the wanted cores: first once all engines are up, and fewer once vacated."""
        engines = max(len(pool.on_cores) for pool in self._versions.pools)
        is_ready = engines <= self._wanted if self._asked else engines == self._wanted
        if self._asked != self._wanted and is_ready:
            log.info("asking for cores", cores=self._wanted)
            self._asked = self._wanted
        if self._asked and (news := (self._asked, self._versions.details)) != self._announced:
            announce(self._port, self._asked, as_config(**asdict(self._versions.details)))
            self._announced = news

    def _report(self, now: float) -> None:
        engines = len(self._versions.current.on_cores)
        report_traffic(self._unreported, now - self._reported_at, engines)
        self._unreported, self._reported_at = [], now
