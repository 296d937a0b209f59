"""One task from start to end: run it, collect its output, see it all gone, write the result."""

import fcntl
import json
import math
import os
import resource
import select
import signal
import time
from contextlib import suppress
from typing import Any

from . import process_tree
from .checkpoints import Checkpoints
from .curves.parser import LogParser
from .curves.recorder import Recorder
from .curves.scanner import Scanner
from .early_stop import EARLY_STOPS, EarlyStops
from .enclosure import enclose
from .ending import KILL_AFTER_SECONDS, Ending
from .fence import Fence
from .folder import (
    CORES,
    EARLY_ORDER,
    SUSPENSION_ORDER,
    TaskFolder,
    claim,
    open_pipe,
    read_json,
    remove_control,
    send_line,
    write_control,
    write_json,
)
from .isolation import Isolation
from .launch import Launch, LaunchFailed, NodeFault
from .listeners import Listeners
from .log_files import LogWriter
from .scratch import Scratch, candidates
from .start import start
from .suspension import Suspension
from .terminal import Terminal
from .verdict import judge
from .workspace import Workspace

_READ_BYTES = 64 * 1024
_PIPE_BYTES = 1024 * 1024
_METRICS_LIMIT_BYTES = 256 * 1024 * 1024
#: Enough for a rank's traceback, and what its launcher prints after it.
_REMEMBERED_BYTES = 32 * 1024
_REMEMBERED_PIDS = 1000
_SHORT_JOB_SECONDS = 0.02
#: The second is how systemd announces a shutdown to the scope of the node's jobs.
_SHUTDOWN_SIGNALS = {signal.SIGTERM, signal.SIGURG}


def supervise(path: str) -> bool:
    """Run the task in this folder. Returns whether this process may take another task."""
    folder = TaskFolder(path)
    fields = read_json(folder.launch) or {}
    del fields["format"]
    launch = Launch(**fields)
    os.unlink(folder.launch)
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
    result = _Supervisor(launch, folder, fence).run(workspace)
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
    return not (launch.tree or fence.is_looking)  # a snapshot's archive is an open file


class _Supervisor:
    def __init__(self, launch: Launch, folder: TaskFolder, fence: Fence) -> None:
        self._launch, self._folder, self._fence = launch, folder, fence
        self._log = LogWriter(folder.path, "log", launch.log_limit_bytes)
        metrics = LogWriter(folder.path, "metrics", _METRICS_LIMIT_BYTES)
        self._recorder = Recorder(
            metrics.write, launch.metric, launch.last_step, bool(launch.metric_regex)
        )
        self._scanner = Scanner(
            LogParser(launch.metric, launch.metric_regex, launch.last_step), self._warn
        )
        self._isolation, self._scratch = Isolation(launch.cpus, 0), Scratch(launch)
        self._last_output = b""
        self._received_bytes = 0
        self._early_order: dict[str, Any] | None = None
        self._notes: dict[str, Any] = {}
        self._announcement: str | None = None
        self._partial_announcement = b""
        self._pids: dict[int, None] = {}
        self._status: int | None = None
        self._ended_at = self._run_seconds = 0.0
        self._started: dict[str, Any] = {}
        self._start_recorded = self._has_woken_node = False
        self._cpu_seconds_before, self._peak_kib = _reaped_cpu_seconds(), 0

    def run(self, workspace: Workspace) -> dict[str, Any]:
        result = self._launch_command(workspace)
        if result is None:
            self._begin()
            self._watch()
            result = self._result()
        self._isolation.close()
        self._scratch.close()
        return result

    def _launch_command(self, workspace: Workspace) -> dict[str, Any] | None:
        """Start the command. Returns the task's result if it does not start."""
        launch, scratch = self._launch, self._scratch
        try:
            self._isolation.pin()
            self._isolation, image = enclose(launch, self._folder.path)
            workspace.enter()
            self._open_pipes()
            has_image = not image or image.fetch(self._is_called_off)
            if not (has_image and self._fence.enter(self._is_called_off)):
                return {"at": time.time(), "reason": "declined"}
            workspace.prepare()
            scratch.make(with_shm=launch.may_mount or image is self._isolation)
            launch = launch._replace(env=scratch.add_variables(launch.env))
            launch = image.wrap(launch, scratch) if image else launch
            self._process = start(
                launch, self._output_sink, self._isolation, scratch, self._fence.locks
            )
        except (LaunchFailed, NodeFault, OSError) as error:
            result = {"at": time.time(), "reason": "declined", "message": str(error)}
            if isinstance(error, LaunchFailed):
                result |= {"reason": "launch_failed", "exit_code": error.exit_code}
            return result
        return None

    def _is_called_off(self, wait_seconds: float) -> bool:
        """Wait for a stop. Before the task starts, any command can only be one."""
        ready = select.select([self._commands, self._signals], [], [], wait_seconds)[0]
        return self._commands in ready or bool(set(_read(self._signals)) - {signal.SIGCHLD})

    def _open_pipes(self) -> None:
        launch, folder = self._launch, self._folder
        process_tree.adopt_orphans()
        os.mkdir(launch.control_dir, 0o700)
        self._reports = self._open_job_pipe("reports")
        with suppress(OSError):
            fcntl.fcntl(self._reports, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        if launch.takes_announcements:
            self._announcements = self._open_job_pipe("announcements")
        if launch.account:
            os.chown(launch.control_dir, *launch.account[:2])
        self._commands, self._partial_command = open_pipe(folder.commands), b""
        self._signals, signal_sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(signal_sink, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP, *_SHUTDOWN_SIGNALS):
            signal.signal(number, lambda *_: None)
        # Our own write end stays open, so the pipe never ends, whatever the job closes.
        self._terminal = terminal = Terminal(launch.terminal) if launch.terminal else None
        self._output, self._output_sink = terminal.ends if terminal else os.pipe()
        os.set_blocking(self._output, False)

    def _open_job_pipe(self, name: str) -> int:
        pipe = open_pipe(f"{self._launch.control_dir}/{name}")
        if self._launch.account:
            os.fchown(pipe, *self._launch.account[:2])
        return pipe

    def _begin(self) -> None:
        launch, pid = self._launch, self._process.pid
        self._began, at, born = time.monotonic(), time.time(), process_tree.birth(pid)
        container_pid = self._isolation.follow(pid)
        self._listeners = listeners = Listeners(launch.control_dir)
        self._suspension = Suspension(self._isolation, listeners)
        self._ending = Ending(launch.control_dir, pid, listeners, self._isolation.kill)
        self._early = EarlyStops(pid, listeners, Checkpoints(launch), self._recorder)
        self._pids[pid] = None
        site = {
            "pid": pid,
            "workdir": launch.workdir,
            "checkpoint_dir": launch.checkpoint_dir,
            "mem_enforcement": self._isolation.enforcement,
            "suspends": launch.may_suspend,
        }
        self._started = {
            "at": at,
            "supervisor": os.getpid(),
            "birth": born,
            "container_pid": container_pid,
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
        is_worth_it = self._terminal or time.monotonic() - self._began >= _SHORT_JOB_SECONDS
        if self._start_recorded and is_worth_it and not self._has_woken_node:
            self._has_woken_node = True
            send_line(self._launch.wake_pipe, self._folder.key)

    def _watch(self) -> None:
        readers = {
            self._output: self._take_output,
            self._reports: self._take_reports,
            self._commands: self._take_commands,
            self._signals: self._take_signals,
        }
        launch = self._launch
        if launch.takes_announcements:
            readers[self._announcements] = self._take_announcements
        has_limits = launch.mem_mib or launch.time_seconds or launch.has_rule
        poll_seconds = 0.2 if has_limits or self._isolation.is_urgent else 1.0
        poll_at = self._began + 0.2
        record_at = self._began + _SHORT_JOB_SECONDS
        while self._reap():
            self._ending.enforce()
            self._early.enforce()
            busy = self._ending.under_way or self._early.under_way or self._recorder.is_holding
            if self._terminal and self._terminal.has_pending:
                self._terminal.type()
                busy = True
            timeout = 0.05 if busy else max(0.0, min(poll_at, record_at) - time.monotonic())
            for descriptor in select.select(list(readers), [], [], timeout)[0]:
                readers[descriptor](_read(descriptor))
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
        for descriptor in (self._reports, self._output):
            # Bounded, in case a process that is not ours was handed the pipe.
            for _ in range(2 * _PIPE_BYTES // _READ_BYTES):
                if not (data := _read(descriptor)):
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
        if self._terminal:  # someone is waiting to see it
            send_line(self._launch.wake_pipe, self._folder.key)
        self._last_output = (self._last_output + data)[-_REMEMBERED_BYTES:]
        self._received_bytes += len(data)
        self._recorder.add_printed(self._scanner.feed(data))

    def _take_reports(self, data: bytes) -> None:
        self._received_bytes += len(data)
        self._recorder.add_reports(data)

    def _take_announcements(self, data: bytes) -> None:
        *lines, rest = (self._partial_announcement + data).split(b"\n")
        self._partial_announcement = rest[:_READ_BYTES]
        if lines:
            self._announcement = lines[-1].decode(errors="replace")
            self._write_notes()

    def _write_notes(self) -> None:
        launch, evidence = self._launch, []
        if self._ending.under_way:
            return
        if launch.has_rule:
            evidence = self._early.evidence(self._received_bytes)
        elif launch.is_preemptible and self._listeners.are_present:
            evidence = ["asks"]
        known = {
            "evidence": evidence,
            "passed": self._early.passed,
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
        else:
            self._early.drop()
            self._scratch.watch(self._isolation.pids())
            if self._suspension.gpu_pid:  # it cannot save, as others may have its GPU
                grace_seconds = min(grace_seconds, KILL_AFTER_SECONDS)
            if grace_seconds:
                self._suspension.thaw()
            self._ending.request(cause, grace_seconds)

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
                case ["keys", str(text)] if self._terminal:
                    self._terminal.type(text.encode("latin-1", errors="ignore"))
                case ["size", str(text)] if self._terminal:
                    self._terminal.resize(text)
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
        if _SHUTDOWN_SIGNALS.intersection(numbers):
            self._stop("node_lost", self._launch.grace_seconds)

    def _warn(self, message: str) -> None:
        self._log.write(f"\nmlsched: {message}\n".encode())

    def _check_limits(self) -> None:
        self._fence.watch()
        if self._fence.is_replaced:
            self._stop("node_lost", 0)
        pids = self._isolation.pids()
        self._pids = dict.fromkeys([*self._pids, *pids][-_REMEMBERED_PIDS:])
        self._scratch.watch(pids)
        if self._isolation.exceeded(pids):
            self._stop("out_of_memory", 0)
        limit = self._launch.time_seconds
        if limit and time.monotonic() - self._began - self._suspension.seconds >= limit:
            self._stop("time_limit", self._launch.grace_seconds)

    def _result(self) -> dict[str, Any]:
        self._isolation.note_end(status := self._status or 0)
        reason, message = judge(
            status, self._ending, self._early, self._isolation, self._launch, self._last_output
        )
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
            "cpu_seconds": round(max(cpu_seconds, self._isolation.outside_cpu_seconds), 3),
            "mem_mib": max(self._isolation.peak_bytes >> 20, self._peak_kib >> 10),
            "pids": list(self._pids),
        }


def _reaped_cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _READ_BYTES)
    except BlockingIOError:
        return b""
