"""`python -m mlsched.serving.replicas.host`: a device's job. It keeps its engines running."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
import structlog

from mlsched.daemon import logs
from mlsched.errors import Unreachable
from mlsched.runtime.reporting import announce
from mlsched.serving.deployment import EngineSpec, Hosting
from mlsched.serving.replicas import shares
from mlsched.serving.service import ACCELERATOR_VARIABLE, as_config, read_config

log = structlog.get_logger()

_TICK_SECONDS = 0.1
_GRACE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 60.0
#: The share of a core for an engine that is loading while others are serving.
_LOADING_PERCENT = 12
#: With one arena, the answering thread allocates as the one in calibration did.
_VARIABLES = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"), "1")


@dataclass
class _Engine:
    process: subprocess.Popen[bytes] | None = None
    #: A pipe that becomes readable once the engine has been admitted or has ended.
    sign: int | None = None
    is_ready: bool = False
    #: Consecutive starts that failed before admission, not counting an unreachable gateway.
    failures: int = 0
    not_before: float = 0.0


class DeviceHost:
    def __init__(self, gpu_variables: Mapping[str, str]) -> None:
        self._gpu_variables = gpu_variables
        self._engines: dict[EngineSpec, _Engine] = {}

    def obey(self, hosting: Hosting) -> int:
        """Start and stop engines. Returns the revision if ready, its negative on failure, or 0."""
        for spec in self._engines.keys() - {*hosting.engines, *hosting.leaving}:
            self._stop(spec)
        for spec in hosting.engines:
            self._engines.setdefault(spec, _Engine())
        for spec, engine in self._engines.items():
            self._watch(spec, engine)
            if not engine.process and time.monotonic() >= engine.not_before:
                self._start(spec, engine, hosting)
        wanted = [self._engines[spec] for spec in hosting.engines]
        if any(engine.failures for engine in wanted):
            return -hosting.revision
        return hosting.revision if all(engine.is_ready for engine in wanted) else 0

    def _start(self, spec: EngineSpec, engine: _Engine, hosting: Hosting) -> None:
        device = os.environ.get(ACCELERATOR_VARIABLE, "cuda:0") if hosting.is_gpu else "cpu"
        variables = {**os.environ, **_VARIABLES}
        nicenesses = [0, 0]
        if hosting.is_gpu:
            variables |= {**self._gpu_variables, **shares.gpu_variables(spec.compute)}
        else:
            is_in_use = any(other.is_ready for other in self._engines.values())
            nicenesses = [
                shares.niceness(spec.compute),
                is_in_use * shares.niceness(_LOADING_PERCENT),
            ]
        others = sum(each.memory for each in hosting.engines if each != spec)
        engine.sign, theirs = os.pipe()
        words = *nicenesses, theirs, hosting.url, device, max(spec.memory, 100 - others)
        command = [sys.executable, "-P", "-m", "mlsched.serving.replicas.start", *map(str, words)]
        command.append(msgspec.json.encode(spec).decode())
        engine.process = subprocess.Popen(command, env=variables, pass_fds=[theirs])
        os.close(theirs)
        _tell("engine starting", spec, engine.process.pid)

    def _watch(self, spec: EngineSpec, engine: _Engine) -> None:
        if not engine.process:
            return
        status = engine.process.poll()
        if engine.sign is not None and select.select([engine.sign], [], [], 0)[0]:
            if os.read(engine.sign, 64):
                engine.is_ready, engine.failures = True, 0
                _tell("engine ready", spec, engine.process.pid)
            engine.sign = _close(engine.sign)
        if status is not None:
            engine.failures += not engine.is_ready and status != Unreachable.exit_status
            pause = 0 if engine.is_ready else min(_LONGEST_PAUSE_SECONDS, 4**engine.failures)
            if engine.is_ready or status < 0:
                log.warning("engine died", pid=engine.process.pid, status=status)
            engine.process, engine.sign, engine.is_ready = None, _close(engine.sign), False
            engine.not_before = time.monotonic() + pause

    def _stop(self, spec: EngineSpec) -> None:
        engine = self._engines.pop(spec)
        _close(engine.sign)
        if process := engine.process:
            process.terminate()
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            _tell("engine stopped", spec, process.pid)

    def close(self) -> None:
        for spec in list(self._engines):
            self._stop(spec)


def _close(descriptor: int | None) -> int | None:
    if descriptor is not None:
        os.close(descriptor)
    return None


def _tell(event: str, spec: EngineSpec, pid: int) -> None:
    log.info(event, pid=pid, batches={m.name: m.batch for m in spec.models}, compute=spec.compute)


def main() -> None:
    logs.configure("host")
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    hosting = read_config().service.hosting
    with ExitStack() as stack:
        variables = stack.enter_context(shares.mps()) if hosting and hosting.is_gpu else {}
        host, announced = DeviceHost(variables), 0
        while not stops and (hosting := read_config().service.hosting):
            revision = host.obey(hosting)
            if revision != announced:
                announce(details=as_config(revision=(announced := revision)))
            time.sleep(_TICK_SECONDS)
        host.close()


if __name__ == "__main__":
    main()
