"""Suspending a task in place: its processes are frozen, and its GPU memory goes to the host.

The node's orders are numbered. An odd number suspends the task, and an even one lets it run.
"""

import json
import re
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any

from . import process_tree
from .isolation import Isolation
from .listeners import Listeners

#: The threads of torch.distributed and NCCL. Their timeouts would run on, and end the job.
_COLLECTIVES = (b"gloo", b"pt_gloo", b"pt_nccl", b"pt_tcpstore", b"NCCL")
_GPU_DEVICE = re.compile(r"/dev/(nvidia\d+|kfd|dri/renderD\d+)")
_FREEZE_SECONDS, _COPY_SECONDS, _RETRY_SECONDS = 2.0, 600.0, 5.0


class _Refused(Exception):
    pass


class Suspension:
    def __init__(self, isolation: Isolation, listeners: Listeners) -> None:
        self._isolation, self._listeners = isolation, listeners
        self._order: dict[str, Any] = {"number": 0}
        #: The latest order that was carried out or refused, and what went wrong with any since.
        self.answered, self.problem = 0, ""
        #: Why a suspension has failed, until it is undone.
        self._refusal = ""
        #: Whether the task's GPU state is lost, so that it can never run again.
        self.is_broken = False
        self._since: float | None = None
        self._seconds_before = self._retry_at = 0.0
        #: The processes that we froze, parents first. Those that the job had stopped stay so.
        self._frozen: list[int] = []
        #: Whether the cgroup's freezer holds them too, so that a stray SIGCONT cannot wake one.
        self._is_held = False
        #: The process whose GPU memory is in host memory.
        self.gpu_pid: int | None = None

    @property
    def is_active(self) -> bool:
        return self._since is not None

    @property
    def seconds(self) -> float:
        """How long the task has been suspended in all."""
        return self._seconds_before + (time.monotonic() - self._since if self._since else 0.0)

    def take(self, order: dict[str, Any]) -> None:
        if order["number"] >= self._order["number"]:
            self._order = order

    def advance(self) -> None:
        """Carry out the latest order, and keep a suspended task frozen."""
        number = self._order["number"]
        if number > self.answered and time.monotonic() >= self._retry_at:
            try:
                if number % 2 and not self._refusal:
                    self._suspend()
                if self._refusal or not number % 2:
                    self._resume()
                self.answered, self.problem, self._refusal = number, self._refusal, ""
            except _Refused as failure:
                self.problem, self._retry_at = str(failure), time.monotonic() + _RETRY_SECONDS
        if self.is_active and not self._is_held:
            self._freeze()
            self._is_held = self._isolation.freeze()

    def _suspend(self) -> None:
        if self.is_active:
            return
        try:
            if self._order["unless_it_asks"] and self._listeners.are_present:
                raise _Refused("it saves when it is asked to")
            self._probe()
            self._since = time.monotonic()
            if not self._freeze():
                raise _Refused("one of its processes cannot be frozen")
            self._probe()
            if self._order["gpu_tool"]:
                self._isolation.lift_limit()
                self._copy("suspend", self._isolation.pids())
        except (_Refused, OSError) as refusal:
            self._refusal = str(refusal)

    def _probe(self) -> None:
        pids = self._isolation.pids()
        if any(name.startswith(_COLLECTIVES) for name in process_tree.thread_names(pids)):
            raise _Refused("it uses torch.distributed or NCCL, which would time out")
        if (problem := self._order["gpu_problem"]) and (
            self._order["is_on_gpu"] or any(map(_GPU_DEVICE.match, process_tree.open_files(pids)))
        ):
            raise _Refused(f"it uses a GPU, and this node cannot suspend those: {problem}")

    def _resume(self) -> None:
        if not self.is_active:
            return
        self._let_go()
        try:
            self._isolation.move(self._order["cpus"])
        except OSError as error:
            raise _Refused(f"cannot pin it to its cores: {error.strerror}") from None
        if self.gpu_pid and not self.is_broken:
            self._copy("resume", [self.gpu_pid])
        if self.is_broken:
            raise _Refused(self._refusal)
        self.thaw()

    def _copy(self, action: str, pids: list[int]) -> None:
        """Run the node's tool, which moves GPU memory. A supervisor has no CUDA of its own."""
        if not self._order["gpu_tool"]:
            raise _Refused(f"its node cannot restore GPU memory: {self._order['gpu_problem']}")
        command, env = self._order["gpu_tool"]
        printed = b""
        try:
            printed = subprocess.run(
                [*command, action, *map(str, pids)],
                env=env,
                stdout=subprocess.PIPE,
                timeout=_COPY_SECONDS,
            ).stdout
        except subprocess.TimeoutExpired as late:
            printed = late.stdout or b""
        except OSError as error:
            raise _Refused(f"cannot run {command[0]}: {error.strerror}") from None
        # Each line says how things stand if the tool should get no further.
        answer: dict[str, Any] = {"pid": self.gpu_pid, "problem": "the tool for GPUs crashed"}
        with suppress(ValueError, IndexError):
            answer = json.loads(printed.splitlines()[-1])
        self.gpu_pid, self.is_broken = answer["pid"], answer.get("is_broken", False)
        if answer["problem"]:
            raise _Refused(answer["problem"])

    def _freeze(self) -> bool:
        """Stop parents before children, so that no shell sees its command stop."""
        give_up = time.monotonic() + _FREEZE_SECONDS
        while running := [pid for pid in self._isolation.pids() if self._may_run(pid)]:
            process_tree.send(running, signal.SIGSTOP)
            self._frozen += [pid for pid in running if pid not in self._frozen]
            if time.monotonic() > give_up:
                return False
            time.sleep(0.002)
        return True

    def _may_run(self, pid: int) -> bool:
        """One that waits in the kernel, as for the child of a vfork, will stop as it comes out."""
        states = process_tree.states(pid)
        return bool(states & {b"R", b"S"}) or (b"D" in states and pid not in self._frozen)

    def _let_go(self) -> None:
        self._isolation.thaw()
        self._is_held = False

    def thaw(self) -> None:
        """Let the processes run, with or without their GPU memory."""
        if self.is_active:
            self._let_go()
            if not self.gpu_pid:
                self._isolation.restore_limit()
            ours = set(self._isolation.pids())
            process_tree.send([p for p in reversed(self._frozen) if p in ours], signal.SIGCONT)
            self._seconds_before, self._since, self._frozen = self.seconds, None, []
