"""Handing a task to a new supervisor."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from mlsched.model import ids
from mlsched.model.environment import Environment
from mlsched.model.job import Assignment, Reason
from mlsched.model.node import NodeSpec
from mlsched.model.settings import Settings
from mlsched.store.node import LaunchFiles, NodeStore

from .disk import NodeDisk
from .environment import task_environment
from .supervisor.folder import TaskFolder, write_json
from .supervisor.start import Launch

# The last argument only names the process in `ps`.
_FORKER = "import sys; sys.path.append(sys.argv[1]); from supervisor.forker import serve; serve()"


class NotLaunched(Exception):
    def __init__(self, reason: Reason, message: str | None = None) -> None:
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

    def launch(self, assignment: Assignment, lock: int) -> None:
        """The task's lock goes along, so it is held without a gap until the supervisor ends."""
        if assignment.stop or not self._has_devices(assignment):
            raise NotLaunched(Reason.DECLINED)
        job_folder = self._disk.job_folder(ids.split_task_key(assignment.key)[0])
        unpack = assignment.spec.tree is not None and not (job_folder / "work").is_dir()
        files = self._store.launch_files(assignment, with_snapshot=unpack)
        if files.cancelled:
            raise NotLaunched(Reason.CANCELLED)
        folder = self._disk.task_folder(assignment.key)
        try:
            os.makedirs(folder.path, mode=0o700, exist_ok=True)
            if unpack:
                Path(folder.snapshot).write_bytes(files.snapshot or b"")
            write_json(folder.launch, vars(self._describe(assignment, files, folder, job_folder)))
            if self._forker.poll() is not None:
                self._requests.close()
                self._start_forker()
            socket.send_fds(self._requests, [os.fsencode(folder.path)], [lock])
        except BrokenPipeError:
            raise NotLaunched(Reason.DECLINED) from None
        except OSError as error:
            raise NotLaunched(Reason.LAUNCH_FAILED, f"node {self._node.name}: {error}") from None

    def _has_devices(self, assignment: Assignment) -> bool:
        """The node may have restarted with other hardware since the task was placed."""
        cpus, gpus = {slot.cpu for slot in self._node.cpus}, {gpu.uuid for gpu in self._node.gpus}
        return cpus.issuperset(assignment.cpus) and gpus.issuperset(assignment.gpu_uuids)

    def _describe(
        self, assignment: Assignment, files: LaunchFiles, folder: TaskFolder, job_folder: Path
    ) -> Launch:
        spec = assignment.spec
        try:
            submitted = Environment.decode(files.environment or b"")
        except ValueError:
            raise NotLaunched(Reason.LAUNCH_FAILED, "its stored environment is missing") from None
        tree = job_folder / "work"
        workdir = str(tree / spec.tree.subfolder) if spec.tree else spec.cwd
        checkpoint_dir = str(job_folder / "checkpoints")
        gpus = {gpu.uuid: gpu for gpu in self._node.gpus}
        cgroup = (
            self._cgroup_parent
            and self._cgroup_parent / f"mlsched-{self._disk.cluster}-{assignment.key}"
        )
        return Launch(
            command=list(spec.command),
            env=task_environment(
                assignment,
                submitted,
                self._variables,
                [gpus[uuid] for uuid in assignment.gpu_uuids],
                workdir=workdir,
                checkpoint_dir=checkpoint_dir,
                control_dir=folder.control,
                standin=self._disk.standin,
            ),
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
