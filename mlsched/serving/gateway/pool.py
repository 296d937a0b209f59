"""Keeping an engine on each of a service's cores and accelerators."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import structlog

from mlsched.errors import BadInput, MlschedError
from mlsched.serving import wire
from mlsched.serving.batcher import WorkQueue
from mlsched.serving.gateway.dispatch import (
    BUFFER_BYTES,
    Dispatcher,
    Engine,
    EngineLink,
    QueuedQuery,
    attend,
)
from mlsched.serving.service import Service
from mlsched.serving.signature import Array

log = structlog.get_logger()

#: An engine is killed once a batch has taken this long, and a hundred times what was expected.
HUNG_SECONDS = 30.0
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
    return pair


async def _open(own: socket.socket) -> EngineLink:
    return EngineLink(*await asyncio.open_unix_connection(sock=own, limit=BUFFER_BYTES))


class EngineParent(NamedTuple):
    """A process that has loaded the model."""

    process: asyncio.subprocess.Process
    link: EngineLink
    control: socket.socket
    loaded: wire.Loaded
    example: list[Array]

    def close(self) -> None:
        self.link.writer.close()
        self.control.close()


async def start_host(model: str, service: Service, device: str = "cores") -> EngineParent:
    # CUDA does not survive a fork, so the host of the engines on cores must never start it.
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cores" else {}
    own, theirs = _socket_pair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "mlsched.serving.engine", str(theirs.fileno())),
            *(device, model, str(service.scale or 0), str(service.max_size)),
            pass_fds=[theirs.fileno()],
            env=os.environ | _ONE_THREAD | hidden,
        )
    link = await _open(own.dup())
    message = None
    with suppress(OSError):
        message, example = await link.receive()
        if isinstance(message, wire.Loaded):
            return EngineParent(process, link, own, message, example)
    link.writer.close()
    own.close()
    if isinstance(message, wire.Failed):
        raise BadInput(f"cannot load {model}: {message.message}")
    raise MlschedError(f"loading {model} ended its process, with status {await process.wait()}")


class Pool:
    def __init__(
        self, model: str, service: Service, host: EngineParent, tasks: asyncio.TaskGroup
    ) -> None:
        self._model, self._service, self._host, self._tasks = model, service, host, tasks
        self.dispatcher = Dispatcher(host.loaded, service)
        self._cores: Sequence[int] = ()
        #: The cores whose engines have been requested, but have not started yet.
        self._expected: list[int] = []
        tasks.create_task(self._keep_host())

    @property
    def on_cores(self) -> list[Engine]:
        return [engine for engine in self.dispatcher.engines if engine.core is not None]

    def use(self, cores: Sequence[int]) -> None:
        """Keep one engine for each entry of `cores`. An oversubscribed node may repeat a core."""
        self._cores, missing = cores, list(cores)
        for core in self._expected:
            with suppress(ValueError):
                missing.remove(core)
        for engine in (engine for engine in self.on_cores if not engine.is_retiring):
            if engine.core in missing:
                missing.remove(engine.core)
            else:
                self.dispatcher.retire(engine)
        for core in missing if self._host.process.returncode is None else ():
            self._expected.append(core)
            self._tasks.create_task(self._run_on_core(core))

    def end_hung_engines(self) -> None:
        for engine in self.dispatcher.engines:
            limit = max(HUNG_SECONDS, 100 * sum(piece.expected_seconds for piece in engine.batch))
            if engine.batch and time.monotonic() - engine.busy_since > limit:
                with suppress(ProcessLookupError):
                    os.kill(engine.pid, signal.SIGKILL)

    async def _keep_host(self) -> None:
        """Restart the parent if it dies, and replace its engines so the weights are held once."""
        while True:
            log.warning("reloading the model", host_status=await self._host.process.wait())
            self._host.close()
            self._host = await self._load("cores")
            for engine in self.on_cores:
                self.dispatcher.retire(engine)
            self.use(self._cores)

    async def _load(self, device: str) -> EngineParent:
        host = await start_host(self._model, self._service, device)
        if host.loaded.signature.inputs != self.dispatcher.signature.inputs:
            host.close()
            raise MlschedError(f"{self._model} now takes other inputs")
        return host

    async def _run_on_core(self, core: int) -> None:
        own, theirs = _socket_pair()
        with theirs, suppress(OSError):
            socket.send_fds(self._host.control, [core.to_bytes(4)], [theirs.fileno()])
        engine = await self._await_birth(
            link := await _open(own), self.dispatcher.batcher.cores, core
        )
        if not engine:
            await asyncio.sleep(0.5)
        self._expected.remove(core)
        if engine:
            await attend(link, engine, self.dispatcher)
        self.use(self._cores)

    async def add_accelerator(self, device: str) -> None:
        try:
            host = await self._load(device)
        except MlschedError as error:
            log.warning("serving without this accelerator", device=device, cause=str(error))
            return
        work_queue = self.dispatcher.batcher.open_accelerators(host.loaded.profile)
        engine = await self._await_birth(host.link, work_queue, None)
        self._tasks.create_task(self._run_accelerator(device, host, engine))

    async def _run_accelerator(
        self, device: str, host: EngineParent, engine: Engine | None
    ) -> None:
        if engine:
            await attend(host.link, engine, self.dispatcher)
        host.close()
        await host.process.wait()
        await self.add_accelerator(device)

    async def _await_birth(
        self, link: EngineLink, work_queue: WorkQueue[QueuedQuery], core: int | None
    ) -> Engine | None:
        with suppress(OSError):
            if isinstance(born := (await link.receive())[0], wire.Born):
                return Engine(link.writer, work_queue, born.pid, core)
        link.writer.close()
        return None
