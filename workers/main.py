"""`mlsched node`: a Celery worker, the hardware monitor and the relays, in one process."""

import os
import socket
import time
from pathlib import Path

import structlog

from mlsched.daemon import logs
from mlsched.daemon.celery_app import make_app, run_worker
from mlsched.daemon.process import Daemon, await_store
from mlsched.errors import BadInput
from mlsched.local.home import Home
from mlsched.local.roles import NodeOptions
from mlsched.model.node import NodeSpec
from mlsched.model.settings import Settings
from mlsched.store.broker import node_queue
from mlsched.store.node import CLAIM_SECONDS, NodeStore

from .agent import Agent, Displaced
from .disk import NodeDisk
from .hardware import cgroups
from .hardware.capacity import Capacity, Share, divide
from .hardware.cpus import read_cpus
from .hardware.monitor import Monitor
from .hardware.nvml import Nvml, visible
from .launcher import Launcher
from .replicas import Seat
from .tasks import NodeTasks

log = structlog.get_logger()


def run(url: str, settings: Settings, options: NodeOptions, health_file: Path | None) -> None:
    logs.configure("node")
    home, daemon, nvml = Home.find(), Daemon(health_file), Nvml()
    home.create()
    seat = Seat(home.path / "seats") if options.replica else None
    name = f"{options.name}-{seat.number}" if seat else options.name
    cpus, gpus, mem_mib, oversubscribed = _capacity(options, nvml, seat)
    store = NodeStore(await_store(url), name)
    disk = NodeDisk(home.node_folder(name), home.storage(settings), store.register())
    if not store.claim_name(disk.identity):
        raise BadInput(
            f"another machine runs as node {name}, or did within {CLAIM_SECONDS}s; "
            "choose another --name"
        )
    host = socket.gethostname()
    node = NodeSpec(
        name,
        cpus,
        mem_mib,
        gpus,
        options.labels,
        disk.storage_id,
        oversubscribed,
        host,
        os.getpid(),
    )
    launcher = Launcher(
        node, disk, store, settings, cgroups.find_parent() if settings.cgroups else None
    )
    agent = Agent(node, disk, store, launcher, Monitor(node, nvml, settings.foreign_gpu_mem_mib))

    def after_monitor() -> None:
        daemon.show_health()
        if seat and seat.is_outdated() and agent.is_idle:
            daemon.start_afresh()

    def relay() -> None:
        try:
            agent.run_relays()
        except Displaced as error:
            log.warning(str(error))
            time.sleep(1)
            daemon.start_afresh()

    app, queue = make_app(url), node_queue(name)
    tasks = NodeTasks(app, queue, agent, after_monitor)
    log.info("node starting", name=name, cpus=len(cpus), gpus=len(gpus))
    daemon.spawn("relay", relay)
    daemon.spawn("celery", lambda: run_worker(app, f"node@{name}", queue, threads=2))
    daemon.spawn("monitor", tasks.time_monitoring)
    daemon.run_until_stopped(agent.leave)


def _capacity(options: NodeOptions, nvml: Nvml, seat: Seat | None) -> Capacity:
    cpus, gpus = read_cpus(), visible(nvml.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))

    def devices_of(share: Share) -> list[str] | None:
        if share.position >= share.nodes:
            return None
        own = divide(cpus, gpus, share, None, None)
        return [f"cpu-{slot.cpu}" for slot in own.cpus] + [
            gpu.uuid.replace("/", "_") for gpu in own.gpus
        ]

    share = seat.claim(devices_of) if seat else Share(*options.share)
    return divide(cpus, gpus, share, options.cpus, options.gpus)
