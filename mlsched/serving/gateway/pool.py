"""Keeping an engine on each of a service's cores and accelerators."""

import asyncio
import json
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import structlog
from msgspec.structs import replace

from mlsched.errors import BadInput, MlschedError
from mlsched.serving import engine as engine_package
from mlsched.serving import wire
from mlsched.serving.batcher import WorkQueue
from mlsched.serving.catalogue import EAGER, parse_source
from mlsched.serving.engine.order import Order
from mlsched.serving.gateway import memory
from mlsched.serving.gateway.dispatch import Dispatcher, Engine, QueuedQuery
from mlsched.serving.gateway.links import BUFFER_BYTES, EngineLink, attend
from mlsched.serving.service import ACCELERATOR_VARIABLE, Release
from mlsched.serving.signature import Array

log = structlog.get_logger()

#: An engine is killed once a batch has taken this long, and a hundred times what was expected.
HUNG_SECONDS = 30.0
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
#: Huge pages for torch's large tensors, so that lookups in a big table miss the TLB less often.
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
_START = os.path.join(*engine_package.__path__, "start.py")
_IS_FIT = (
    "import sys, importlib.util as u\n"
    "sys.exit(not (sys.version_info >= (3, 10) and u.find_spec('torch') and u.find_spec('numpy')))"
)
_RELOAD_SECONDS = 10.0


def _accelerators() -> list[str]:
    if device := os.environ.get(ACCELERATOR_VARIABLE):
        return [device]
    visible = filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return [f"cuda:{index}" for index, _ in enumerate(visible)]


async def _interpreter(submitters: str) -> str:
    """The submitter's Python if it has torch, and otherwise mlsched's."""
    if submitters and (path := shutil.which(submitters)):
        check = await asyncio.create_subprocess_exec(path, "-c", _IS_FIT, cwd="/")
        if not await check.wait():
            return path
        log.info("using mlsched's Python", cause=f"{path} lacks torch or NumPy, or is before 3.10")
    return sys.executable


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


def _backends(release: Release) -> tuple[str, ...]:
    """Unasked, only the hub's standard networks leave eager torch. Other code may do more than
    compute its outputs, which an exported graph would leave out."""
    service = release.service
    if service.is_eager or service.backends is not None:
        return service.backends or ()
    return (
        ("onnx",) if parse_source(release.model).kind == "hub" and not service.allows_code else ()
    )


async def start_host(release: Release, device: str, gives_way: bool = False) -> EngineParent:
    model, service = release.model, release.service
    # CUDA does not survive a fork, so the host of the engines on cores must never start it.
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cores" else {}
    order = Order(model, device, service.max_size, gives_way, service.scale)
    order = order._replace(
        task=service.task, allows_code=service.allows_code, allows_pickles=service.allows_pickles
    )
    if device == "cores" and (backends := _backends(release)):
        order = order._replace(
            backends=backends,
            usual_size=service.usual_size,
            tolerance=service.tolerance,
            spare_bytes=await asyncio.to_thread(memory.spare_bytes),
        )
    if release.cwd and not os.path.isdir(release.cwd):
        raise BadInput(f"cannot load {model}: there is no folder {release.cwd} on this node")
    python = await _interpreter(service.python)
    own, theirs = _socket_pair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *(python, _START, str(theirs.fileno()), json.dumps(order)),
            pass_fds=[theirs.fileno()],
            cwd=release.cwd or None,
            env=_HUGE_PAGES | os.environ | _ONE_THREAD | hidden,
        )
    link = await _open(own.dup())
    message = None
    try:
        with suppress(OSError):
            message, example = await link.receive()
    finally:
        if not isinstance(message, wire.Loaded):
            link.writer.close()
            own.close()
            if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                process.kill()
    if isinstance(message, wire.Loaded):
        return EngineParent(process, link, own, message, example)
    if isinstance(message, wire.Failed):
        raise BadInput(f"cannot load {model}: {message.message}")
    raise MlschedError(f"loading {model} ended its process, with status {await process.wait()}")


class Pool:
    """The engines of one version of the model."""

    def __init__(self, release: Release, host: EngineParent, tasks: asyncio.TaskGroup) -> None:
        self.release, self._host, self._tasks = release, host, tasks
        if contenders := host.loaded.contenders:  # a restart need not try the others again
            log.info(
                "backends", **{each.backend: each.seconds or each.cause for each in contenders}
            )
            chosen = tuple({contenders[0].backend} - {EAGER})
            self.release = replace(release, service=replace(release.service, backends=chosen))
        self.dispatcher = Dispatcher(host.loaded, release.service, host.example)
        self._cores: Sequence[int] = ()
        #: The cores whose engines have been requested, but have not started yet.
        self._expected: list[int] = []
        self._is_closed = False
        tasks.create_task(self._keep_host())

    @classmethod
    async def start(cls, release: Release, tasks: asyncio.TaskGroup, gives_way: bool) -> Self:
        pool = cls(release, await start_host(release, "cores", gives_way), tasks)
        try:
            await asyncio.gather(*map(pool._add_accelerator, _accelerators()))
        except asyncio.CancelledError:
            pool.close()
            raise
        return pool

    def close(self) -> None:
        """Its engines end once they have finished their batches."""
        self._is_closed, self._cores = True, ()
        for engine in self.dispatcher.engines:
            self.dispatcher.retire(engine)
        self.dispatcher.close(None, "this version of the model has been replaced")
        self._host.close()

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
        while (status := await self._host.process.wait()) is not None and not self._is_closed:
            log.warning("reloading the model", host_status=status)
            self._host.close()
            try:
                self._host = await self._load("cores")
            except MlschedError as error:
                if not self.on_cores:
                    raise
                log.warning("its engines go on as they are", cause=str(error))
                await asyncio.sleep(_RELOAD_SECONDS)
                continue
            for engine in self.on_cores:
                self.dispatcher.retire(engine)
            self.close() if self._is_closed else self.use(self._cores)

    async def _load(self, device: str) -> EngineParent:
        host = await start_host(self.release, device)
        if host.loaded.signature.inputs != self.dispatcher.signature.inputs:
            host.close()
            raise MlschedError(f"{self.release.model} now takes other inputs")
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
            engine.is_retiring = self._is_closed
            await attend(link, engine, self.dispatcher)
        self.use(self._cores)

    async def _add_accelerator(self, device: str) -> None:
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
        if engine and not self._is_closed:
            await attend(host.link, engine, self.dispatcher)
        host.close()
        await host.process.wait()
        if not self._is_closed:
            await self._add_accelerator(device)

    async def _await_birth(
        self, link: EngineLink, work_queue: WorkQueue[QueuedQuery], core: int | None
    ) -> Engine | None:
        with suppress(OSError):
            if isinstance(born := (await link.receive())[0], wire.Born):
                return Engine(link.writer, work_queue, born.pid, core)
        link.writer.close()
        return None
