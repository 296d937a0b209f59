"""Handing a task to a new supervisor."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from mlsched.model import ports, urls
from mlsched.model.environment import Environment
from mlsched.model.ids import split_task_key
from mlsched.model.job import Assignment, Reason
from mlsched.model.node import NodeSpec
from mlsched.model.settings import Settings
from mlsched.seams import TaskContext
from mlsched.store.node import LaunchFiles, NodeStore

from . import accounts
from .disk import NodeDisk
from .drivers import driver_of
from .drivers.environment import task_environment
from .drivers.gang import port_is_free
from .supervisor.folder import write_json
from .supervisor.launch import Launch
from .supervisor.workspace import set_aside

# The last argument only names the process in `ps`.
_FORKER = "import sys; sys.path.append(sys.argv[1]); from supervisor.forker import serve; serve()"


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
        cgroup_parent: Path | None,
    ) -> None:
        self._node, self._disk, self._store = node, disk, store
        self._settings = settings
        self._cgroup_parent = cgroup_parent
        self._variables = dict(os.environ)
        self._start_forker()

    def _start_forker(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)  # a frozen forker must not freeze the node
        with theirs:
            self._forker = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    _FORKER,
                    str(Path(__file__).parent),
                    "mlsched-supervisor",
                ],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                # No credentials, since a job can read its parent's environment.
                env={k: v for k, v in os.environ.items() if k.startswith(("LD_", "LC_", "LANG"))},
                start_new_session=True,
            )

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

    def launch(self, assignment: Assignment, lock: int) -> None:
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
            write_json(folder.launch, self._describe(assignment, files)._asdict())
            if self._forker.poll() is not None:
                self._requests.close()
                self._start_forker()
            socket.send_fds(self._requests, [os.fsencode(folder.path)], [lock])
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

    def _describe(self, assignment: Assignment, files: LaunchFiles) -> Launch:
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
        cgroup = (
            self._cgroup_parent
            and self._cgroup_parent / f"mlsched-{self._disk.cluster}-{assignment.key}"
        )
        own_gpus = [gpus[uuid] for uuid in assignment.gpu_uuids]
        task = TaskContext(assignment, own_gpus, workdir, urls.host(self._store.connection.url))
        driver = driver_of(spec)
        return Launch(
            has_peers=spec.task_count > 1,
            terminal=spec.pty,
            has_rule=spec.has_rule,
            is_preemptible=spec.preemptible,
            may_suspend=driver.may_suspend,
            resumes=spec.resumes_from is not None,
            may_restart=spec.may_run_again,
            replaces=assignment.replaces,
            takes_announcements=spec.persistent,
            command=driver.command(task),
            env=task_environment(
                driver,
                task,
                submitted,
                login.variables if login else self._variables,
                node=self._node.name,
                checkpoint_dir=checkpoint_dir,
                control_dir=control_dir,
                library=library,
            ),
            umask=submitted.umask,
            attempt=assignment.attempt,
            submitted_at=assignment.submitted_at,
            account=login.ids if login else None,
            control_dir=control_dir,
            workdir=workdir,
            checkpoint_dir=checkpoint_dir,
            tree=str(tree) if spec.tree else None,
            cpus=list(assignment.cpus),
            mem_mib=spec.mem_mib,
            cgroup=str(cgroup) if cgroup else None,
            time_seconds=spec.time_seconds,
            grace_seconds=assignment.grace_seconds,
            metric=spec.metric,
            metric_regex=spec.metric_regex,
            last_step=assignment.last_step,
            log_limit_bytes=self._settings.log_limit_mib << 20,
            wake_pipe=self._disk.wake_pipe,
        )
