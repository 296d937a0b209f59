"""One task from start to end: run it, collect its output, see it all gone, write the result."""

import json
import math
import os
import resource
import select
import time
from contextlib import suppress
from typing import Any

from . import process_tree
from .checkpoints import Checkpoints
from .curves.parser import LogParser
from .curves.recorder import Recorder
from .curves.scanner import Scanner
from .early_stop import EARLY_STOPS, EarlyStops
from .ending import KILL_AFTER_SECONDS, Ending
from .fence import Fence
from .folder import (
    ATTACH,
    CORES,
    EARLY_ORDER,
    SIGNALS,
    SUSPENSION_ORDER,
    TIME_LIMIT,
    TaskFolder,
    claim,
    remove_control,
    send_line,
    write_control,
    write_json,
)
from .launch import Launch, LaunchFailed, NodeFault
from .listeners import Listeners
from .log_files import LogWriter
from .scratch import candidates
from .setup import PIPE_BYTES, READ_BYTES, SHUTDOWN_SIGNALS, Setup, read
from .signals import Signals
from .suspension import Suspension
from .verdict import judge
from .workspace import Workspace

_METRICS_LIMIT_BYTES = 256 * 1024 * 1024
#: Enough for a rank's traceback, and what its launcher prints after it.
_REMEMBERED_BYTES = 32 * 1024
_REMEMBERED_PIDS = 1000
_SHORT_JOB_SECONDS = 0.02
_INPUT_GONE = "the command that sent the job's input has gone"


def supervise(path: str, launch_file: int) -> bool:
    """Run the task in this folder. Returns whether this process may take another task."""
    folder = TaskFolder(path)
    launch = Launch(**json.loads(os.pread(launch_file, os.fstat(launch_file).st_size, 0)))
    os.close(launch_file)
    terms = {
        "submitted_at": launch.submitted_at,
        "boot": process_tree.BOOT_ID,
        # What the node must clean up if this process is killed.
        "control": launch.control_dir,
        "cgroups": list(set(launch.cgroups.values())),
        "scratch": candidates(launch),
        "container": launch.container,
    }
    if not claim(folder, terms):
        return False
    workspace, fence = Workspace(launch, folder.snapshot), Fence(launch, folder.key)
    setup = Setup(launch, folder)
    result = _Supervisor(launch, folder, fence, setup).run(workspace)
    fence.watch()
    result["saved_state"] = not fence.is_replaced and workspace.tidy()
    fence.leave()
    remove_control(launch.control_dir)
    with suppress(OSError):
        os.unlink(folder.snapshot)
    while True:
        try:
            write_json(folder.result, result)
            break
        except FileNotFoundError:
            return False  # someone has removed the node's folder
        except OSError:
            time.sleep(0.5)  # the disk is full, and the result is worth waiting for
    send_line(launch.wake_pipe, folder.key)
    with suppress(OSError):  # the node need not wait for the disk
        os.fsync(os.open(folder.result, os.O_RDONLY))
    has_threads = fence.is_looking or launch.terminal or launch.takes_input or setup.refused
    return not (has_threads or launch.tree)  # a snapshot's archive is an open file


class _Supervisor:
    def __init__(self, launch: Launch, folder: TaskFolder, fence: Fence, setup: Setup) -> None:
        self._launch, self._folder, self._fence, self._setup = launch, folder, fence, setup
        self._log = LogWriter(folder.path, "log", launch.log_limit_bytes)
        metrics = LogWriter(folder.path, "metrics", _METRICS_LIMIT_BYTES)
        self._recorder = Recorder(
            metrics.write, launch.metric, launch.last_step, bool(launch.metric_regex)
        )
        self._scanner = Scanner(
            LogParser(launch.metric, launch.metric_regex, launch.last_step), self._warn
        )
        #: When a preemption that the job was warned of is to be enforced.
        self._preempt_at: float | None = None
        self._last_output = b""
        self._received_bytes = 0
        self._early_order: dict[str, Any] | None = None
        self._notes: dict[str, Any] = {}
        self._announcement: str | None = None
        self._partial_announcement = self._partial_command = b""
        self._pids: dict[int, None] = {}
        self._status: int | None = None
        self._ended_at = self._run_seconds = 0.0
        self._started: dict[str, Any] = {}
        self._start_recorded = self._has_woken_node = False
        self._cpu_seconds_before, self._peak_kib = _reaped_cpu_seconds(), 0

    def run(self, workspace: Workspace) -> dict[str, Any]:
        try:
            process = self._setup.start(workspace, self._fence)
            result: dict[str, Any] = {"at": time.time(), "reason": "declined"}
        except (LaunchFailed, NodeFault, OSError) as error:
            process, result = None, {"at": time.time(), "reason": "declined", "message": str(error)}
            if isinstance(error, LaunchFailed):
                result |= {"reason": "launch_failed", "exit_code": error.exit_code}
        if process:
            self._process, self._isolation = process, self._setup.isolation
            began, at = time.monotonic(), time.time()
            os.sched_yield()  # the command may be waiting for this very core
            self._begin(began, at)
            self._watch()
            result = self._result()
        self._setup.close()
        return result

    def _begin(self, began: float, at: float) -> None:
        launch, pid = self._launch, self._process.pid
        self._began, born = began, process_tree.birth(pid)
        container_pid = self._isolation.follow(pid)
        self._listeners = listeners = Listeners(launch.control_dir)
        self._suspension = Suspension(self._isolation, listeners)
        self._ending = Ending(launch.control_dir, pid, listeners, self._isolation.kill)
        self._early = EarlyStops(pid, listeners, Checkpoints(launch), self._recorder)
        self._signals = Signals(launch, pid)
        self._pids[pid] = None
        site = {
            "pid": pid,
            "workdir": launch.workdir,
            "checkpoint_dir": launch.checkpoint_dir,
            "mem_enforcement": self._isolation.enforcement,
            "suspends": launch.may_suspend,
            "takes_requests": True,
            "takes_commands": True,
        }
        self._started = {
            "at": at,
            "supervisor": os.getpid(),
            "birth": born,
            "container_pid": container_pid,
            "control": launch.control_dir,
            "site": site,
            "cpu_seconds_before": self._cpu_seconds_before,
        }
        self._record_start()

    def _record_start(self) -> None:
        """Write `started.json` and wake the node. It is retried, since the disk may be full."""
        if not self._start_recorded:
            with suppress(OSError):
                write_json(self._folder.started, self._started)
                self._start_recorded = True
        # The start of a job that ends at once goes with its end, which saves a commit.
        is_worth_it = self._launch.terminal or time.monotonic() - self._began >= _SHORT_JOB_SECONDS
        if self._start_recorded and is_worth_it and not self._has_woken_node:
            self._has_woken_node = True
            send_line(self._launch.wake_pipe, self._folder.key)

    def _watch(self) -> None:
        launch, setup = self._launch, self._setup
        readers = {
            setup.output: self._take_output,
            setup.reports: self._take_reports,
            setup.commands: self._take_commands,
            setup.signals: self._take_signals,
        }
        if launch.takes_announcements:
            readers[setup.announcements] = self._take_announcements
        assert setup.node
        sources = [*readers, setup.node.fileno()]
        has_limits = launch.mem_mib or launch.time_seconds or launch.has_rule
        poll_seconds = 0.2 if has_limits or self._isolation.is_urgent else 1.0
        poll_at = self._began + 0.2
        record_at = self._began + _SHORT_JOB_SECONDS
        while self._reap():
            self._ending.enforce()
            self._early.enforce()
            busy = self._ending.under_way or self._early.under_way or self._recorder.is_holding
            timeout = 0.05 if busy else max(0.0, min(poll_at, record_at) - time.monotonic())
            for descriptor in select.select(sources, [], [], timeout)[0]:
                if descriptor in readers:
                    readers[descriptor](read(descriptor))
                else:
                    setup.node.pass_on()
            self._recorder.flush()
            if time.monotonic() >= record_at:
                self._record_start()
                record_at = math.inf
            if time.monotonic() >= poll_at:
                self._check_limits()
                self._follow_suspension()
                self._record_start()
                self._write_notes()
                poll_at = time.monotonic() + poll_seconds
        for descriptor in (setup.reports, setup.output):
            # Bounded, in case a process that is not ours was handed the pipe.
            for _ in range(2 * PIPE_BYTES // READ_BYTES):
                if not (data := read(descriptor)):
                    break
                readers[descriptor](data)
        self._recorder.add_printed(self._scanner.finish())
        self._recorder.finish()

    def _reap(self) -> bool:
        """Reap the children that have exited. Returns whether any process of the job is left."""
        while True:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self._peak_kib = max(self._peak_kib, used.ru_maxrss)
            if pid == self._process.pid and self._status is None:
                self._status, self._ended_at = os.waitstatus_to_exitcode(status), time.time()
                self._process.returncode = self._status
                self._run_seconds = time.monotonic() - self._began
                self._early.drop()
                self._ending.leader_exited()

    def _take_output(self, data: bytes) -> None:
        self._log.write(data)
        if self._launch.terminal:  # someone is waiting to see it
            send_line(self._launch.wake_pipe, self._folder.key)
        self._last_output = (self._last_output + data)[-_REMEMBERED_BYTES:]
        self._received_bytes += len(data)
        self._recorder.add_printed(self._scanner.feed(data))

    def _take_reports(self, data: bytes) -> None:
        self._received_bytes += len(data)
        self._recorder.add_reports(data)

    def _take_announcements(self, data: bytes) -> None:
        *lines, rest = (self._partial_announcement + data).split(b"\n")
        self._partial_announcement = rest[:READ_BYTES]
        if lines:
            self._announcement = lines[-1].decode(errors="replace")
            self._write_notes()

    def _write_notes(self) -> None:
        launch, evidence = self._launch, []
        if self._ending.under_way:
            return
        if launch.has_rule:
            evidence = self._early.evidence(self._received_bytes)
            if launch.warning:  # submitit and Lightning then catch SIGTERM only to ignore it
                evidence = [each for each in evidence if each != "handles_sigterm"]
        elif launch.is_preemptible and self._listeners.are_present:
            evidence = ["asks"]
        known = {
            "evidence": evidence,
            "passed": self._early.passed,
            "worker_counts": launch.is_resizable and self._listeners.worker_counts(),
            "announcement": self._announcement,
            "suspension": self._suspension.answered,
            "suspension_problem": self._suspension.problem,
        }
        notes = {name: value for name, value in known.items() if value}
        if notes != self._notes:
            with suppress(OSError):
                write_json(self._folder.notes, notes)
                self._notes = notes
                send_line(self._launch.wake_pipe, self._folder.key)

    def _stop(self, cause: str, grace_seconds: float) -> None:
        if cause in EARLY_STOPS and self._early_order:
            if not self._ending.under_way:
                self._early.request(cause, grace_seconds, self._early_order)
        elif not (cause == "preempted" and self._warn_of_preemption(grace_seconds)):
            self._early.drop()
            self._setup.scratch.watch(self._isolation.pids())
            if self._suspension.gpu_pid:  # it cannot save, as others may have its GPU
                grace_seconds = min(grace_seconds, KILL_AFTER_SECONDS)
            if grace_seconds:
                self._suspension.thaw()
            self._ending.request(cause, grace_seconds)

    def _warn_of_preemption(self, grace_seconds: float) -> bool:
        """A job that has asked for a warning saves on that signal, and not on SIGTERM."""
        if not (self._preempt_at or self._suspension.is_active) and self._signals.warn():
            self._preempt_at = time.monotonic() + grace_seconds
        return self._preempt_at is not None

    def _follow_suspension(self) -> None:
        if not (self._ending.under_way or self._fence.has_paused):
            problem = self._suspension.problem
            self._suspension.advance()
            if self._suspension.is_broken:
                self._warn(f"the job's GPU state is lost: {self._suspension.problem}")
                self._stop("node_lost", 0)
            elif self._suspension.is_active and self._suspension.problem not in ("", problem):
                self._warn(f"the job cannot resume yet: {self._suspension.problem}")

    def _take_commands(self, data: bytes) -> None:
        *lines, self._partial_command = (self._partial_command + data).split(b"\n")
        for line in lines:
            match json.loads(line):
                case [name, str(text)] if name == SIGNALS:
                    self._signals.take(json.loads(text))
                case [name, str(text)] if name == TIME_LIMIT:
                    self._launch = self._launch._replace(time_seconds=json.loads(text))
                case [name, str(token)] if name == ATTACH:
                    if not (self._ending.under_way or self._suspension.is_active):
                        self._setup.attach(token)
                case [name, str(text)] if name == EARLY_ORDER:
                    self._early_order = json.loads(text)
                case [name, dict(order)] if name == SUSPENSION_ORDER:
                    self._suspension.take(order)
                    self._follow_suspension()
                    self._write_notes()
                case [name, str(text)] if name == CORES:
                    with suppress(OSError):
                        self._isolation.resize(json.loads(text))
                case [name, str(text)]:
                    write_control(self._launch.control_dir, name, text)
                case [cause, grace_seconds]:
                    self._stop(cause, grace_seconds)

    def _take_signals(self, numbers: bytes) -> None:
        if SHUTDOWN_SIGNALS.intersection(numbers):
            self._stop("node_lost", self._launch.grace_seconds)

    def _warn(self, message: str) -> None:
        self._log.write(f"\nmlsched: {message}\n".encode())

    def _check_limits(self) -> None:
        self._fence.watch()
        if self._fence.is_replaced:
            self._stop("node_lost", 0)
        pids = self._isolation.pids()
        self._pids = dict.fromkeys([*self._pids, *pids][-_REMEMBERED_PIDS:])
        self._setup.scratch.watch(pids)
        if self._isolation.exceeded(pids):
            self._stop("out_of_memory", 0)
        if self._ending.cause is None and self._setup.feed and self._setup.feed.is_cut_off:
            self._warn(_INPUT_GONE)
            self._stop("cancelled", self._launch.grace_seconds)
        if self._preempt_at and time.monotonic() >= self._preempt_at:
            self._ending.request("preempted", KILL_AFTER_SECONDS)
        if limit := self._launch.time_seconds:
            run_seconds = time.monotonic() - self._began - self._suspension.seconds
            self._signals.warn_if_due(run_seconds, limit)
            if run_seconds >= limit:
                self._stop("time_limit", self._launch.grace_seconds)

    def _result(self) -> dict[str, Any]:
        self._isolation.note_end(status := self._status or 0)
        reason, message = judge(
            status, self._ending, self._early, self._isolation, self._launch, self._last_output
        )
        if reason is None and self._setup.feed and self._setup.feed.is_cut_off:
            reason, message = "cancelled", _INPUT_GONE
        if self._preempt_at and reason in (None, "exit_code"):  # it has saved, and is not done
            reason, message = "preempted", None
        if self._suspension.is_broken:
            reason = "node_lost"
            message = f"its GPU state was lost in a suspension: {self._suspension.problem}"
        cpu_seconds = _reaped_cpu_seconds() - self._cpu_seconds_before
        return {
            "at": self._ended_at,
            "run_seconds": self._run_seconds,
            "started": self._started,
            "reason": reason,
            "message": message,
            "exit_code": status if status >= 0 else 128 - status,
            "signal": max(0, -status),
            "cpu_seconds": round(max(cpu_seconds, self._isolation.outside_cpu_seconds), 3),
            "mem_mib": max(self._isolation.peak_bytes >> 20, self._peak_kib >> 10),
            "pids": list(self._pids),
        }


def _reaped_cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
