"""The process manager behind `mlsched up`. It starts the daemons, and restarts any that dies."""

import os
import select
import signal
import socket
import sys
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from mlsched.local import append_only, redis_server
from mlsched.local.children import Child, stop_all
from mlsched.local.config import load_settings
from mlsched.local.home import Home
from mlsched.local.locks import IDENTITY_VARIABLE, wait_for_lock
from mlsched.local.up_options import UpOptions

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


@cache
def log() -> Any:
    """The logger. It is loaded for the first entry, since it doubles this process's size."""
    import structlog

    from mlsched.daemon import logs

    logs.configure("process-manager")
    return structlog.get_logger()


def _free_port(preferred: int, claim: socket.socket) -> int:
    """Pick a port. `claim` reserves the preferred one against other process managers."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            claim.bind(f"\0mlsched-port-{preferred}")
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class ProcessManager:
    def __init__(
        self, home: Home, options: UpOptions, to_files: bool, socket_path: Path | None
    ) -> None:
        self._home, self._options, self._to_files = home, options, to_files
        self._settings = load_settings(home, options.overrides)
        self._url = redis_server.admin_url(home, socket_path) if socket_path else str(options.url)
        self._start_id = uuid.uuid4().hex
        self._pages: dict[str, str] = {}
        self._port_claims: list[socket.socket] = []
        self._described = False
        self._redis = [self._redis_child(socket_path)] if socket_path else []
        sets = [f"--set={override}" for override in options.overrides]
        self._scheduler = [self._role("scheduler", "scheduler", *sets)]
        self._rest = [self._node(position, sets) for position in range(len(options.nodes))]
        if options.own_tls and options.listen:
            self._rest.append(self._tls_child(str(socket_path), options.listen))
        if options.flower:
            self._add_page("flower", self._settings.flower_port)
        if options.web:
            self._add_page("web", self._settings.web_port)
        self._children = self._redis + self._scheduler + self._rest

    def _add_page(self, role: str, preferred_port: int) -> None:
        self._port_claims.append(socket.socket(socket.AF_UNIX))
        port = _free_port(preferred_port, self._port_claims[-1])
        self._pages[f"{role}_url"] = f"http://127.0.0.1:{port}"
        self._rest.append(self._role(role, role, f"--port={port}"))

    def _redis_child(self, socket_path: Path) -> Child:
        data = redis_server.prepare(self._home)
        listen = None if self._options.own_tls else self._options.listen
        command = redis_server.server_command(socket_path, listen, self._settings)
        # Redis inherits the lock, so that two never write one file, even if this process dies.
        lock = wait_for_lock(data / "lock", 20)
        if copy := append_only.drop_zero_tail(data):
            log().warning("dropped zeros from the end of the append-only file", copy=str(copy))
        env = redis_server.server_environment()
        return Child("redis", "redis", command, data, env, self._home.logs / "redis.log", (lock,))

    def _tls_child(self, socket_path: str, listen: tuple[str, int]) -> Child:
        from mlsched.local import tls  # with asyncio and OpenSSL, which most clusters can spare

        arguments = map(str, (tls.certificate(self._home), socket_path, *listen))
        command = [sys.executable, "-P", "-m", tls.__name__, *arguments]
        log_file = self._home.logs / "tls.log" if self._to_files else None
        return Child("tls", "tls", command, self._home.path, dict(os.environ), log_file)

    def _node(self, position: int, sets: list[str]) -> Child:
        options = self._options
        sizes = {"cpus": options.cpus, "gpus": options.gpus}
        return self._role(
            "node",
            f"node-{options.nodes[position]}",
            f"--name={options.nodes[position]}",
            f"--share={position + 1}/{len(options.nodes)}",
            *(f"--{name}={size}" for name, size in sizes.items() if size is not None),
            *sets,
        )

    def _role(self, role: str, name: str, *arguments: str) -> Child:
        # -P keeps the current folder off the import path. The URL stays out of the process list.
        command = [sys.executable, "-P", "-m", "mlsched", role, *arguments]
        env = {**os.environ, "MLSCHED_HOME": str(self._home.path), "MLSCHED_URL": self._url}
        env[IDENTITY_VARIABLE] = self._start_id
        log_file = self._home.logs / f"{name}.log" if self._to_files else None
        return Child(role, name, command, self._home.path, env, log_file)

    def run(self, signals: int) -> bool:
        """Keep the daemons running until told otherwise. Returns whether to start afresh."""
        try:
            while True:
                self._tend()
                has_room = all(append_only.keep_room(each.cwd) for each in self._redis)
                waiting = not (self._described and has_room) or any(
                    child.process is None for child in self._children
                )
                if select.select([signals], [], [], 0.05 if waiting else 5)[0]:
                    received = set(os.read(signals, 1024))
                    if received & {*STOP_SIGNALS, signal.SIGUSR1}:
                        return not received & STOP_SIGNALS
        finally:
            # Nodes first, so that the scheduler still records their leaving.
            for group in (self._rest, self._scheduler, self._redis):
                stop_all(group)
            for each in self._redis:
                append_only.give_room_back(each.cwd)

    def _tend(self) -> None:
        changed = False
        for child in self._children:
            child.trim_log()
            if (status := child.collect()) is not None:
                log().warning("daemon died; starting it again", daemon=child.name, status=status)
                changed = True
            elif child.process is None and time.monotonic() >= child.start_at:
                child.start()
                changed = True
        self._described = self._described and not changed
        if not self._described:
            with suppress(OSError):  # the disk may be full
                self._describe()
                self._described = True

    def _describe(self) -> None:
        children = [
            {
                "role": c.role,
                "name": c.name,
                "pid": c.process and c.process.pid,
                "exits": c.exits,
                "status": c.last_status,
            }
            for c in self._children
        ]
        about = {"pid": os.getpid(), "start": self._start_id, "url": self._url}
        self._home.write("running", {**about, **self._pages, "children": children})
