"""Handing a task to a new supervisor."""

import os
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from mlsched.model import ports, urls
from mlsched.model.assignment import Assignment
from mlsched.model.environment import Environment
from mlsched.model.ids import split_task_key
from mlsched.model.job import Reason
from mlsched.model.messages import Signal
from mlsched.model.node import GpuSlot, NodeSpec
from mlsched.model.settings import Settings
from mlsched.seams import TaskContext
from mlsched.store.node import LaunchFiles, NodeStore

from . import accounts, confinement
from .disk import NodeDisk
from .drivers import driver_of
from .drivers.container import order_container
from .drivers.environment import task_environment
from .drivers.gang import port_is_free
from .fork_server import ForkServer
from .launchers.local import PROGRAM
from .supervisor.launch import Launch
from .supervisor.signals import BY_FIRST_WORKER
from .supervisor.workspace import set_aside


class NotLaunched(Exception):
    def __init__(self, reason: Reason, message: str | None = None) -> None:
        self.message = message
        self.result = {"at": time.time(), "reason": reason, "message": message}


class Launcher:
    def __init__(
        self,
        node: NodeSpec,
        disk: NodeDisk,
        store: NodeStore,
        settings: Settings,
        device_files: Mapping[str, Path],
    ) -> None:
        """`device_files` has each GPU's file in /dev, by UUID."""
        self._node, self._disk, self._store = node, disk, store
        self._settings, self._device_files = settings, device_files
        self._variables = dict(os.environ)
        self._fork_server = ForkServer(settings.cgroups)
        self._may_mount = confinement.may_mount()

    @property
    def enforces(self) -> tuple[str, ...]:
        names = [*self._fork_server.cgroup_parents, *["shm"] * self._may_mount]
        return tuple(
            n for n in names if n != "devices" or self._denied(self._node.gpus) is not None
        )

    def _denied(self, gpus: Sequence[GpuSlot]) -> list[int] | None:
        """The devices to close to a task that has these GPUs. None if that cannot be done."""
        may_filter = "devices" in self._fork_server.cgroup_parents
        return confinement.other_cards(gpus, self._device_files) if may_filter else None

    def get_ready(self, assignment: Assignment) -> None:
        """Check that a task at its gang's barrier can start. Raises NotLaunched if not."""
        self._check(assignment)
        try:
            if assignment.attempt == 1 and not assignment.spec.resumes_from:
                set_aside(str(self._disk.places(assignment, bool(assignment.account)).job_folder))
        except OSError as error:
            raise NotLaunched(Reason.DECLINED, str(error)) from None

    def _check(self, assignment: Assignment) -> None:
        if assignment.stop or not self._is_as_placed(assignment):
            raise NotLaunched(Reason.DECLINED)
        # A gang's ports were checked at the barrier. A new placement gets other ports.
        tries_port = assignment.at_barrier or assignment.spec.task_count == 1
        own = ports.of(assignment.port, assignment.spec)[split_task_key(assignment.key)[2] :][:1]
        if tries_port and not all(map(port_is_free, own)):
            raise NotLaunched(Reason.DECLINED)

    def launch(self, assignment: Assignment, lock: int, attempt_gpus: Collection[str]) -> None:
        """Send the task to a supervisor, with its lock, so that the lock is never free."""
        self._check(assignment)
        files = self._store.launch_files(assignment)
        if files.cancelled:
            raise NotLaunched(Reason.CANCELLED)
        folder = self._disk.task_folder(assignment.key)
        try:
            os.makedirs(folder.path, mode=0o700, exist_ok=True)
            if assignment.spec.tree:
                Path(folder.snapshot).write_bytes(files.snapshot or b"")
            self._fork_server.revive()
            self._fork_server.send(
                folder.path, lock, self._describe(assignment, files, attempt_gpus)
            )
        except ValueError as error:
            raise NotLaunched(Reason.LAUNCH_FAILED, f"on node {self._node.name}, {error}") from None
        except OSError as error:
            shutil.rmtree(folder.path, ignore_errors=True)
            raise NotLaunched(Reason.DECLINED, str(error)) from None

    def _is_as_placed(self, assignment: Assignment) -> bool:
        """Whether the node still has the hardware and the rights that the placement assumed."""
        cpus, gpus = {slot.cpu for slot in self._node.cpus}, {gpu.uuid for gpu in self._node.gpus}
        same_rights = assignment.on_root_node == self._node.is_root
        return (
            same_rights
            and cpus.issuperset(assignment.cpus)
            and gpus.issuperset(assignment.gpu_uuids)
        )

    def _describe(
        self, assignment: Assignment, files: LaunchFiles, attempt_gpus: Collection[str]
    ) -> Launch:
        spec = assignment.spec
        submitted = Environment.decode(files.environment or b"")
        login = (
            accounts.look_up(assignment.account, self._variables) if assignment.account else None
        )
        job_folder, control_dir, library = self._disk.places(assignment, login is not None)
        tree = job_folder / "work"
        workdir = str(tree / spec.tree.subfolder) if spec.tree else spec.cwd
        checkpoint_dir = str(job_folder / "checkpoints")
        gpus = {gpu.uuid: gpu for gpu in self._node.gpus}
        task = TaskContext(
            assignment,
            [gpus[uuid] for uuid in assignment.gpu_uuids],
            workdir,
            urls.host(self._store.connection.url),
            [gpu for uuid, gpu in gpus.items() if uuid in attempt_gpus],
        )
        driver, denied = driver_of(spec), self._denied(task.attempt_gpus)
        name = f"mlsched-{self._disk.cluster}-{assignment.key}"
        node_variables = login.variables if login else self._variables
        env = task_environment(
            driver,
            task,
            submitted,
            node_variables,
            node=self._node.name,
            checkpoint_dir=checkpoint_dir,
            control_dir=control_dir,
            library=library,
        )
        control_files = driver.files(task, env)
        container = order_container(
            task, name, env, [workdir, str(job_folder), control_dir, str(library)]
        )
        engine_filters = container and container["gpus"] and not container["is_apptainer"]
        is_filtered = denied is not None or bool(engine_filters)
        env["CUDA_VISIBLE_DEVICES"] = confinement.visible_devices(task, is_filtered)
        given = node_variables if spec.node_env else submitted.inherited
        tmp_parents = confinement.tmp_parents(given.get("TMPDIR"))
        warning = spec.script.warning if spec.script else None
        return Launch(
            has_peers=spec.task_count > 1,
            terminal=spec.pty,
            takes_input=spec.takes_input and not task.rank,
            node_socket=self._disk.job_socket,
            files=control_files,
            hosts=driver.hosts(task),
            attach_command=(*PROGRAM, "attach"),
            warning=warning and _warning_order(*warning, task.rank),
            has_rule=spec.has_rule,
            is_preemptible=spec.preemptible,
            is_resizable=spec.is_resizable,
            may_suspend=driver.may_suspend,
            resumes=spec.resumes_from is not None,
            may_restart=spec.may_run_again,
            replaces=assignment.replaces,
            takes_announcements=spec.persistent,
            command=driver.command(task),
            env=env,
            umask=submitted.umask,
            attempt=assignment.attempt,
            submitted_at=assignment.submitted_at,
            account=login.ids if login else None,
            control_dir=control_dir,
            workdir=workdir,
            checkpoint_dir=checkpoint_dir,
            tree=str(tree) if spec.tree else None,
            cpus=list(assignment.granted_cpus or assignment.cpus),
            mem_mib=spec.mem_mib,
            cgroups={c: str(p / name) for c, p in self._fork_server.cgroup_parents.items()},
            denied_devices=denied or (),
            limits=confinement.resource_limits(submitted.limits),
            scratch=confinement.scratch_name(self._disk.cluster, assignment),
            tmp_parents=() if "TMPDIR" in submitted.explicit else tmp_parents,
            may_mount=self._may_mount,
            container=container,
            time_seconds=spec.time_seconds,
            grace_seconds=assignment.grace_seconds,
            metric=spec.metric,
            metric_regex=spec.metric_regex,
            last_step=assignment.last_step,
            log_limit_bytes=self._settings.log_limit_mib << 20,
            wake_pipe=self._disk.wake_pipe,
        )


def _warning_order(signal: Signal, seconds: float, rank: int) -> tuple[int, str, float]:
    return signal.number, BY_FIRST_WORKER if rank else signal.target, seconds
