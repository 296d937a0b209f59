"""The signals that a job has asked for: a warning of its end, and those that its owner sends."""

import os
import stat
from contextlib import suppress

from . import process_tree
from .launch import Launch
from .roles import read_roles

#: Each `srun` reads signals from a pipe in the control folder: this, and then its pid.
STEP_PIPE = "step-signals."
#: The target of a warning on the other workers, whose tasks get it from `srun`.
BY_FIRST_WORKER = "relayed"
#: When a job whose whole time limit lies within its warning gets that. Slurm looks this often.
_LATEST_FIRST_LOOK_SECONDS = 30.0


class Signals:
    def __init__(self, launch: Launch, leader: int) -> None:
        self._launch, self._leader = launch, leader
        self._delivered = 0
        self._warned_of: float | None = None

    def take(self, signals: dict[str, tuple[int, str]]) -> None:
        """Deliver those that are new. A restarted node sends them all again."""
        for serial, (number, target) in signals.items():
            if int(serial) > self._delivered:
                self._delivered = int(serial)
                self._deliver(number, target)

    def warn_if_due(self, run_seconds: float, limit: float) -> None:
        if (warning := self._launch.warning) and self._warned_of != limit:
            due = max(0.0, limit - warning[2]) or min(limit / 2, _LATEST_FIRST_LOOK_SECONDS)
            if run_seconds >= due:
                self._warned_of = limit
                self.warn()

    def warn(self) -> bool:
        """Returns whether the job wants a warning, and had a process to take it."""
        warning = self._launch.warning
        return warning is not None and self._deliver(warning[0], warning[1])

    def _deliver(self, number: int, target: str) -> bool:
        sruns: set[int] = set()
        if target == BY_FIRST_WORKER:
            return True
        if target == "script":
            pids = [self._leader]
        elif not self._launch.attach_command:  # a plain command is its job's one step
            pids = [each.pid for each in read_roles(self._leader).programs] or [self._leader]
        else:
            sruns = self._tell_steps(number)
            pids = [self._leader] if target == "all" and self._leader not in sruns else []
            for pid in pids:
                pids += (child for child in process_tree.children(pid) if child not in sruns)
        ours = process_tree.descendants(os.getpid())
        process_tree.send([pid for pid in pids if pid in ours], number)
        return bool(pids or sruns)

    def _tell_steps(self, number: int) -> set[int]:
        """Returns the pids of the `srun`s. The job owns the folder, so no link is followed."""
        control, sruns = self._launch.control_dir, set()
        with suppress(OSError):
            for name in (name for name in os.listdir(control) if name.startswith(STEP_PIPE)):
                with suppress(OSError, ValueError):
                    pipe = os.open(f"{control}/{name}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
                    try:
                        if stat.S_ISFIFO(os.fstat(pipe).st_mode):
                            sruns.add(int(name.removeprefix(STEP_PIPE)))
                            os.write(pipe, bytes([number]))
                    finally:
                        os.close(pipe)
        return sruns
