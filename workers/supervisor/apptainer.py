"""A task under Apptainer. It has no daemon, so the task is confined like any other."""

import os
import re
from collections.abc import Callable

from .account import Account
from .engines import Engine, folders_to_mount, mount_flags, with_python_path
from .launch import ContainerOrder, Entrance, Launch, LaunchFailed
from .scratch import Scratch

_FOR_IT = re.compile(r"HOME|APPTAINER_.*|(?i:\w+_proxy)")


class Apptainer:
    def __init__(self, launch: Launch, order: ContainerOrder) -> None:
        self._order, self._control = order, launch.control_dir
        self._account = Account(*launch.account) if launch.account else None
        # It runs as the job's owner, who must get nothing of the node's own environment.
        own = {name: value for name, value in launch.env.items() if _FOR_IT.fullmatch(name)}
        # conda-forge's build has its helpers beside it.
        beside = os.path.dirname(os.path.realpath(program := order["engines"][0]))
        own["PATH"] = os.pathsep.join((order["variables"].get("PATH", os.defpath), beside))
        self._engine = Engine(program, own)
        self._exec = ["--quiet", "exec", "--cleanenv", "--no-eval"]

    def fetch(self, is_called_off: Callable[[float], bool]) -> bool:
        """Run the image once as the owner, which downloads it if need be."""
        ids = dict(zip(("user", "group", "extra_groups"), self._account or (), strict=False))
        ask = [*self._exec, self._order["image"], "sh", "-c", 'printf %s "$PYTHONPATH"']
        if not (asked := self._engine.run_long(ask, is_called_off, **ids)):
            return False
        if asked.returncode:
            said = self._engine.complaint(asked)
            raise LaunchFailed(f"cannot get the image {self._order['image']}; apptainer: {said}")
        self._python_path = os.fsdecode(asked.stdout)
        return True

    def wrap(self, launch: Launch, scratch: Scratch) -> Launch:
        flags = [*self._exec, "--pwd", launch.workdir, *["--nv"] * bool(self._order["gpus"])]
        for path in folders_to_mount(self._order, scratch.tmp, self._account):
            flags += mount_flags(path, path)
        inside = with_python_path(launch.env, self._python_path)
        passed = {f"APPTAINERENV_{name}": value for name, value in inside.items() if name != "HOME"}
        self._prefix = [self._engine.program, *flags, self._order["image"]]
        command = [*self._prefix, *launch.command]
        return launch._replace(command=command, env=self._engine.variables | passed)

    def entrance(self, key: str) -> Entrance:
        """A further container of the same image, with the same folders and in the same cgroup."""
        return Entrance(self._control, self._prefix, self._prefix)
