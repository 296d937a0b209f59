"""A gateway's control loop: it applies its configuration, and asks for more or fewer cores."""

import asyncio
import math
import os
import time

import structlog

from mlsched.runtime.reporting import announce, report
from mlsched.serving.gateway.pool import Pool
from mlsched.serving.gateway.scaling import Scaler, Second, p95
from mlsched.serving.gateway.served import Served
from mlsched.serving.service import ServiceConfig, read_config

log = structlog.get_logger()

_TICK_SECONDS = 0.2
REPORT_SECONDS = 5.0


def report_traffic(latencies: list[float], seconds: float, engines: int) -> None:
    if latencies:
        answered = [latency for latency in latencies if latency < math.inf]
        rate, shed_rate = len(answered) / seconds, (len(latencies) - len(answered)) / seconds
        report(p95_ms=1000 * p95(answered), rate=rate, shed_rate=shed_rate, engines=engines)


class Steering:
    def __init__(self, config: ServiceConfig, port: int, pool: Pool, served: Served) -> None:
        self._config, self._port, self._pool, self._served = config, port, pool, served
        self._wanted, service = len(config.cores), config.service
        self._scaler = Scaler(
            service.slo_seconds, self._wanted, service.max_cpus, service.cool_down_seconds
        )
        self._asked = 0
        self._judged_at = self._reported_at = time.monotonic()
        self._busy_seconds = 0.0
        self._unreported: list[float] = []

    async def run(self) -> None:
        while True:
            self._obey()
            self._pool.end_hung_engines()
            now = time.monotonic()
            if now - self._judged_at >= 1:
                self._judge(now)
            self._ask()
            if now - self._reported_at >= REPORT_SECONDS:
                self._report(now)
            await asyncio.sleep(_TICK_SECONDS if self._asked else 0.01)

    def _obey(self) -> None:
        self._config = read_config()
        cores, dispatcher = self._config.cores[: self._wanted], self._pool.dispatcher
        self._pool.use(cores)
        if set(cores) != os.sched_getaffinity(0):
            os.sched_setaffinity(0, cores)
        if (
            setting := dispatcher.batcher.setting(self._config.service.tuning)
        ) != dispatcher.setting:
            dispatcher.setting = setting
            log.info("new setting", **setting._asdict())

    def _judge(self, now: float) -> None:
        dispatcher, granted = self._pool.dispatcher, len(self._config.cores)
        latencies, self._served.latencies = self._served.latencies, []
        busy = (dispatcher.busy_seconds - self._busy_seconds) / (now - self._judged_at)
        self._busy_seconds, self._judged_at = dispatcher.busy_seconds, now
        self._unreported += latencies
        # Released cores may already be another job's, so wait until the release is confirmed.
        if granted <= self._wanted and not dispatcher.is_in_trials:
            self._wanted = self._scaler.wanted(Second(latencies, busy), granted)

    def _ask(self) -> None:
        """Announce the wanted cores: first once all engines are up, and fewer once vacated."""
        engines = len(self._pool.on_cores)
        is_ready = engines <= self._wanted if self._asked else engines == self._wanted
        if self._asked != self._wanted and is_ready:
            log.info("asking for cores", cores=self._wanted)
            announce(self._port, self._wanted)
            self._asked = self._wanted

    def _report(self, now: float) -> None:
        report_traffic(self._unreported, now - self._reported_at, len(self._pool.on_cores))
        self._unreported, self._reported_at = [], now
