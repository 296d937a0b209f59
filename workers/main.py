"""`mlsched node`: a Celery worker, the hardware monitor and the task watchers, in one process."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import structlog
from msgspec.structs import replace

from mlsched.daemon import logs
from mlsched.daemon.celery_app import JOB_FOLDERS, add_task, make_app, run_worker
from mlsched.daemon.process import Daemon, hide_memory, machine_id
from mlsched.errors import BadInput, MlschedError, NotAllowed, Refused
from mlsched.local.cpus import read_cpus
from mlsched.local.finding import host_name
from mlsched.local.home import Home
from mlsched.local.roles import NodeOptions
from mlsched.model import urls
from mlsched.model.node import NODE_REVISION, GpuSlot, NodeSpec
from mlsched.model.settings import Settings
from mlsched.registry import NODE_PLUGINS
from mlsched.store import members
from mlsched.store.broker import node_queue
from mlsched.store.connection import Connection
from mlsched.store.node import CLAIM_SECONDS, NodeStore

from . import accounts
from .agent import NodeAgent
from .disk import NodeDisk, identity
from .drivers.gang import own_address
from .enrolment import sign_in
from .hardware.devices import Devices, Share, divide
from .hardware.gpu_suspension import GpuSuspension
from .hardware.monitor import Monitor
from .hardware.nvml import Nvml, visible
from .job_connections import JobConnections
from .job_folders import JobFolders
from .launcher import Launcher
from .log_cleanup import LogCleanup
from .replicas import NodeReplica
from .tasks import NodeTasks

log = structlog.get_logger()


def run(url: str, settings: Settings, options: NodeOptions, health_file: Path | None) -> None:
    logs.configure("node")
    home, daemon, nvml = Home.find(), Daemon(health_file), Nvml()
    home.create()
    _recall_gpus(home, nvml)
    if urls.credentials(url)[0]:
        hide_memory()
    replica = NodeReplica(home.path / "seats") if options.replica else None
    name = f"{options.name or host_name()}-{replica.number}" if replica else options.name
    devices = _devices(options, nvml, replica)
    home_identity = identity(home.path / "identity")
    name, connection = sign_in(url, name, home, home_identity)
    if settings.trust_all and os.geteuid() != 0:
        _require_nothing_to_steal(home, connection)
    store = NodeStore(connection, name)
    disk = NodeDisk(home, name, _register(store, home_identity), settings)
    node = _describe(name, devices, options, disk, settings)
    node = replace(node, address=settings.address or own_address(urls.host(url)))
    owns_machine = not (options.replica or options.share[1] > 1 or node.oversubscribed)
    plugins = [
        kind.create(node, settings, home.node_folder(name), home_identity, owns_machine)
        for kind in NODE_PLUGINS.values()
    ]
    launcher = Launcher(node, disk, store, settings, nvml.device_files)
    monitor = Monitor(node, nvml, settings.foreign_gpu_mem_mib, settings.overload_after_seconds)
    suspension = GpuSuspension(nvml, node.gpus, home)
    agent = NodeAgent(node, disk, store, launcher, monitor, suspension, plugins, home_identity)

    def after_monitor() -> None:
        daemon.show_health()
        if nvml.has_recovered() or (replica and replica.is_outdated() and agent.is_idle):
            daemon.start_afresh()

    def start_afresh(error: MlschedError) -> None:
        log.warning(str(error))
        daemon.start_afresh()

    def watch_tasks() -> None:
        try:
            agent.run_watchers()
        except MlschedError as error:
            start_afresh(error)

    app, queue = make_app(connection.url), node_queue(name)
    tasks = NodeTasks(app, queue, agent, after_monitor, start_afresh)
    add_task(app, JOB_FOLDERS, JobFolders(disk, store).handle)
    log.info("node starting", name=name, cpus=len(node.cpus), gpus=len(node.gpus))
    daemon.spawn("job connections", JobConnections(disk.job_socket, store).run)
    daemon.spawn("watchers", watch_tasks)
    daemon.spawn("celery", lambda: run_worker(app, f"node@{name}", queue, threads=2))
    daemon.spawn("timer", tasks.run_timer)
    daemon.spawn("log cleanup", LogCleanup(disk, settings.node_log_limit_mib).run)
    daemon.run_until_stopped(agent.leave)


def _recall_gpus(home: Home, nvml: Nvml) -> None:
    nvml.expect(
        earlier := msgspec.convert((home.read("gpus") or {}).get("gpus", []), list[GpuSlot])
    )
    if nvml.problem and (earlier or not nvml.lacks_driver):
        log.warning("NVML fails; it is tried again until it works", error=nvml.problem)
    if nvml.gpus != earlier:
        with suppress(OSError):  # another node of this home may be writing the same
            home.write("gpus", {"gpus": msgspec.to_builtins(nvml.gpus)})


def _require_nothing_to_steal(home: Home, connection: Connection) -> None:
    """Refuse `--trust-all` if other users' jobs could read the admin's password."""
    processes = (each.info for each in psutil.process_iter(["uids", "cmdline"]))
    is_heads_account = home.read("admin") or any(
        "mlsched.local.keeper" in (each["cmdline"] or ()) and each["uids"].effective == os.geteuid()
        for each in processes
    )
    if is_heads_account or not members.is_node(connection):
        raise BadInput(
            "with --trust-all, anyone's job could read the admin's password; run the node as root, "
            "or under another account than `up`, with the join URL or a node's"
        )


def _register(store: NodeStore, home_identity: str) -> str:
    """Claim the node's name, and return the cluster's id."""
    try:
        cluster, claimed = store.register(), store.claim_name(home_identity)
    except (NotAllowed, Refused) as error:
        if store.connection.username in (None, store.name):
            raise
        raise BadInput(
            f"this credential is for node {store.connection.username}, not {store.name}"
        ) from error
    if not claimed:
        raise BadInput(
            f"another machine runs as node {store.name}, or did within {CLAIM_SECONDS}s; "
            "choose another --name"
        )
    return cluster


def _describe(
    name: str, devices: Devices, options: NodeOptions, disk: NodeDisk, settings: Settings
) -> NodeSpec:
    return NodeSpec(
        name=name,
        labels=options.labels,
        storage=disk.storage_id,
        host=socket.gethostname(),
        pid=os.getpid(),
        machine=machine_id(),
        account=accounts.own_name(),
        is_root=os.geteuid() == 0,
        trust_all=settings.trust_all,
        owner=settings.owner,
        revision=NODE_REVISION,
        **devices._asdict(),
    )


def _devices(options: NodeOptions, nvml: Nvml, replica: NodeReplica | None) -> Devices:
    cpus, gpus = read_cpus(), visible(nvml.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))

    def devices_of(share: Share) -> list[str] | None:
        if share.position >= share.nodes:
            return None
        own = divide(cpus, gpus, share, None, None)
        return [f"cpu-{slot.cpu}" for slot in own.cpus] + [
            gpu.uuid.replace("/", "_") for gpu in own.gpus
        ]

    share = replica.claim(devices_of) if replica else Share(*options.share)
    return divide(cpus, gpus, share, options.cpus, options.gpus)
