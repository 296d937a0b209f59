"""A task in a container of Docker or Podman, whose client is the supervisor's child."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import mounts, process_tree
from .account import Account, acting_as
from .cgroup import MOST_PIDS
from .engines import Engine, csv_fields, find_image, folders_to_mount, mount_flags, with_python_path
from .folder import read_bytes
from .isolation import Isolation, counter
from .launch import ContainerOrder, Entrance, Launch, LaunchFailed
from .scratch import Scratch

#: Where root shows the engine the folders that it has opened with the owner's rights.
_STAGE = "/run/mlsched-mounts"
_START_SECONDS, _DOCKERS_UMASK = 300, 0o022


def _unstage(name: str) -> None:
    with suppress(OSError):
        for entry in list(os.scandir(f"{_STAGE}/{name}")):
            with suppress(OSError):
                mounts.detach(entry.path)
            os.rmdir(entry.path)
        os.rmdir(f"{_STAGE}/{name}")


def remove(order: ContainerOrder, engines: list[str]) -> None:
    """Kill and delete the task's container, if there is one."""
    for program in engines:
        engine = Engine(program, order["variables"])
        engine.run("rm", "--force", "--volumes", *["--time=0"] * engine.is_podman, order["name"])
    _unstage(order["name"])


class Container(Isolation):
    def __init__(self, launch: Launch, order: ContainerOrder, folder: str) -> None:
        super().__init__(launch.cpus, (launch.mem_mib or 0) << 20)
        self._order, self._name, self._folder = order, order["name"], folder
        self._account = Account(*launch.account) if launch.account else None
        self._launch = launch
        self._engine: Engine | None = None
        self._memory_events, self._was_killed, self._client = "", False, 0

    def fetch(self, is_called_off: Callable[[float], bool]) -> bool:
        if not (found := find_image(self._order, self._folder, is_called_off)):
            return False
        self._engine, described = found
        self.has_hard_limit = not self._engine.is_rootless
        self._image, variables = described["Id"], described["Config"].get("Env") or ()
        self._entry_point = described["Config"].get("Entrypoint") or []
        self._image_variables = dict(each.partition("=")[::2] for each in variables)
        return True

    def wrap(self, launch: Launch, scratch: Scratch) -> Launch:
        """Create the container, and return the launch of the client that starts it."""
        engine, flags = self._engine, ["--name", self._name, "--workdir", launch.workdir]
        assert engine
        flags += ["--init", "--network=host", "--log-driver=none", *self._rights(engine)]
        reading = ["--interactive"] * bool(launch.terminal or launch.takes_input)
        flags += [*self._limits(engine), *reading, *["--tty"] * bool(launch.terminal)]
        if engine.is_podman and launch.umask is not None:
            flags.append(f"--umask={launch.umask:04o}")
        elif (launch.umask or 0) & ~_DOCKERS_UMASK:  # the outputs are not for others to read
            flags.append("--entrypoint=/bin/sh")
            script = f'umask {launch.umask:o} && exec "$@"'
            launch = launch._replace(
                command=["-c", script, "-", *self._entry_point, *launch.command]
            )
        limits = (item for item in launch.limits.items() if item[0] != "as")  # engines lack it
        flags += [f"--ulimit={name}={soft}:{hard}" for name, (soft, hard) in limits]
        for number, path in enumerate(folders_to_mount(self._order, scratch.tmp, self._account)):
            flags += mount_flags(self._stage(path, number), path)
        if scratch.shm:
            flags += mount_flags(scratch.shm, "/dev/shm")
        variables = with_python_path(launch.env, self._image_variables.get("PYTHONPATH"))
        # Not as arguments, which anyone can read, nor in the environment of a client that is root.
        lines = os.fsencode("".join(f"{name}={value}\n" for name, value in variables.items()))
        made = engine.run(
            "create", *flags, "--env-file=/dev/stdin", self._image, *launch.command, given=lines
        )
        if made.returncode:
            raise LaunchFailed(f"{engine.name} cannot make its container: {engine.complaint(made)}")
        self._id = made.stdout.decode().strip()
        quietly = ["--log-level=error"] * engine.is_podman  # its warnings would be the job's output
        command = [engine.program, *quietly, "start", "--attach", *reading]
        return launch._replace(
            command=[*command, self._name],
            env=engine.variables,
            account=None,
            workdir="/",
            limits={},
            may_mount=False,
        )

    def entrance(self, key: str) -> Entrance:
        assert self._engine
        command, launch = [self._engine.program, "exec", "--interactive"], self._launch
        plain, with_terminal = [*command, self._name], [*command, "--tty", self._name]
        return Entrance(launch.control_dir, plain, with_terminal, (launch.node_socket, key))

    def _rights(self, engine: Engine) -> list[str]:
        uid, gid, groups = self._account or (os.geteuid(), os.getegid(), os.getgroups())
        flags = [f"--user={uid}:{gid}", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
        if engine.is_rootless:
            return [*flags, "--userns=keep-id", "--group-add=keep-groups"]
        if not uid:  # as root it may write to folders of others, as it could outside
            flags.append("--cap-add=DAC_OVERRIDE")
        return [*flags, *(f"--group-add={group}" for group in groups)]

    def _limits(self, engine: Engine) -> list[str]:
        flags = []
        if not engine.is_rootless:  # which may have no cgroup; it inherits affinity, and is polled
            cpus = ",".join(map(str, sorted(set(self._cpus))))
            flags += [f"--pids-limit={MOST_PIDS}", f"--cpuset-cpus={cpus}"]
            if self._limit_bytes:
                flags += [f"--memory={self._limit_bytes}", f"--memory-swap={self._limit_bytes}"]
        if gpus := self._order["gpus"]:
            by_cdi = [f"--device=nvidia.com/gpu={uuid}" for uuid in gpus]
            by_hook = ["--gpus", csv_fields(f"device={','.join(gpus)}")]
            flags += by_cdi if engine.is_podman else by_hook
        return flags

    def _stage(self, path: str, number: int) -> str:
        """The engine is root, so it must not follow a path that the owner could redirect."""
        try:
            with acting_as(self._account):
                folder = os.open(path, os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            raise LaunchFailed(f"cannot mount {path} in the container: {error.strerror}") from None
        try:
            if not self._account:
                return path
            os.makedirs(_STAGE, 0o700, exist_ok=True)
            os.makedirs(staged := f"{_STAGE}/{self._name}/{number}", exist_ok=True)
            mounts.bind(mounts.path_of(folder), staged)
            mounts.stop_propagation(staged)
            return staged
        finally:
            os.close(folder)

    def _state(self) -> dict[str, Any]:
        assert self._engine
        found = self._engine.run("container", "inspect", self._name)
        return {} if found.returncode else dict(json.loads(found.stdout)[0]["State"])

    def follow(self, client: int) -> int | None:
        """Wait until the container runs, and count its processes as the client's children."""
        give_up = time.monotonic() + _START_SECONDS
        while (state := self._state()).get("Status") in ("configured", "created", "initialized"):
            has_exited = os.waitid(os.P_PID, client, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if has_exited or time.monotonic() > give_up:
                return None
            time.sleep(0.05)
        pid, cgroups = int(state.get("Pid", 0)), ""
        with suppress(OSError):
            cgroups = os.fsdecode(read_bytes(f"/proc/{pid}/cgroup"))
        # The pid of an engine on another machine, or outside our container, is not ours.
        if not (self._id in cgroups or pid in process_tree.descendants(os.getpid())):
            return None
        self._client = client
        process_tree.graft(client, pid)
        for _, names, path in (line.split(":", 2) for line in cgroups.splitlines()):
            where = f"memory{path}/memory.oom_control" if names else f"{path}/memory.events"
            if names in ("", "memory") and os.path.exists(f"/sys/fs/cgroup/{where}"):
                self._memory_events = f"/sys/fs/cgroup/{where}"
        self.has_hard_limit &= bool(self._memory_events)
        return pid

    def exceeded(self, pids: list[int]) -> bool:
        if top := process_tree.grafted(self._client):
            pids = [*top, *process_tree.descendants(*top)]
            used = process_tree.cpu_seconds(pids)
            self.outside_cpu_seconds = max(self.outside_cpu_seconds, used)
        self._was_killed |= self.has_hard_limit and counter(self._memory_events, "oom_kill") > 0
        return super().exceeded(pids)

    def killed_for_memory(self) -> bool:
        return bool(self._limit_bytes) and self._was_killed

    def note_end(self, status: int) -> None:
        if status and self._limit_bytes and self.has_hard_limit:
            # Podman does not always notice.
            was_killed = status == 137 and self.machine_killed()
            self._was_killed |= was_killed or bool(self._state().get("OOMKilled"))

    def close(self) -> None:
        process_tree.forget_grafts()
        remove(self._order, [self._engine.program] if self._engine else [])
