"""A task under Apptainer. It has no daemon, so the task is confined like any other."""

import os
from collections.abc import Callable

from .engines import Engine, mount_flags, with_python_path
from .launch import ContainerOrder, Launch, LaunchFailed
from .scratch import Scratch


class Apptainer:
    def __init__(self, launch: Launch, order: ContainerOrder) -> None:
        self._launch, self._order = launch, order
        own = {name: value for name, value in launch.env.items() if name.startswith("APPTAINER_")}
        home = {"HOME": launch.env.get("HOME", "/")}
        self._engine = Engine(order["engines"][0], order["variables"] | home | own)
        self._exec = ["--quiet", "exec", "--cleanenv", "--no-eval"]

    def fetch(self, is_called_off: Callable[[float], bool]) -> bool:
        """Run the image once as the owner, which downloads it if need be."""
        ids = dict(zip(("user", "group", "extra_groups"), self._launch.account or (), strict=False))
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
        for path in dict.fromkeys(filter(None, [*self._order["mounts"], scratch.tmp])):
            flags += mount_flags(path, path)
        inside = with_python_path(launch.env, self._python_path)
        passed = {f"APPTAINERENV_{name}": value for name, value in inside.items() if name != "HOME"}
        return launch._replace(
            command=[self._engine.program, *flags, self._order["image"], *launch.command],
            env=self._engine.variables | passed,
        )
