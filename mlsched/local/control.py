"""Starting, restarting and stopping the cluster of one home."""

import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

from mlsched.errors import BadInput, MlschedError, Unreachable
from mlsched.local import listening, redis_server
from mlsched.local.children import end_with_parent
from mlsched.local.config import load_settings
from mlsched.local.finding import host_name
from mlsched.local.home import Home
from mlsched.local.locks import MANAGER_LOCK_VARIABLE, is_locked, try_lock
from mlsched.local.up_options import UpOptions
from mlsched.local.waiting import scheduler_answers, wait_until
from mlsched.model import events
from mlsched.model.node import NodeState
from mlsched.store import records, requests
from mlsched.store.connection import FormatMismatch, connect

#: How long a start may take until the user is told that it is slow, and until `up -d` gives up.
SLOW_SECONDS, DETACHED_SECONDS = 20.0, 600.0


class StillStarting(MlschedError):
    pass


def running(home: Home) -> dict[str, Any] | None:
    """Return the state that the process manager last wrote, or None if it is not running."""
    return home.read("running") if is_locked(home.manager_lock) else None


def start(
    home: Home, options: UpOptions, tell: Callable[[str], None], *, to_files: bool, detach: bool
) -> subprocess.Popen[bytes] | None:
    """Return the process manager once jobs can run. None if it was up with these options."""
    settings = load_settings(home, options.overrides)
    if options.url:
        connect(options.url, older_too=True).close()
    else:
        redis_server.find_server()
    home.create()
    earlier = UpOptions.load(home)
    if (lock := _take_lock(home)) is None:
        if options != UpOptions.load(home):
            raise BadInput("the cluster is up with other options; run `mlsched down` first")
        _await_ready(home, options, tell, DETACHED_SECONDS)
        return None
    try:
        _check_running_jobs(home, earlier, options)
        if options.listen:
            listening.check(options.listen, settings)
        home.remove("running")
        options.save(home)
        manager = _spawn_manager(home, lock, to_files, detach)
    finally:
        os.close(lock)
    try:
        url = _await_ready(home, options, tell, DETACHED_SECONDS if detach else math.inf)
        _forget_old_nodes(url, home, options)
    except StillStarting:
        raise
    except BaseException:
        manager.terminate()
        manager.wait()
        raise
    return manager


def _take_lock(home: Home) -> int | None:
    for _ in range(5):  # `is_locked` in another process holds it for an instant
        if (lock := try_lock(home.manager_lock)) is not None:
            return lock
        time.sleep(0.01)
    return None


def _check_running_jobs(home: Home, earlier: UpOptions | None, options: UpOptions) -> None:
    """Refuse to divide the machine differently while jobs of the earlier nodes remain."""
    if earlier is None or earlier.division == options.division:
        return
    for name in earlier.nodes:
        locks = list(home.node_folder(name).glob("*/locks/*"))
        if any(map(is_locked, locks)) or (locks and name not in options.nodes):
            sizes = {"nodes": len(earlier.nodes), "cpus": earlier.cpus, "gpus": earlier.gpus}
            flags = " ".join(f"--{flag} {n}" for flag, n in sizes.items() if n is not None)
            raise BadInput(
                f"node {name} still has jobs from the last start; run `mlsched up {flags}` "
                "to take them back, then `mlsched down`"
            )


def _spawn_manager(home: Home, lock: int, to_files: bool, detach: bool) -> subprocess.Popen[bytes]:
    with ExitStack() as stack:
        log = stack.enter_context((home.logs / "keeper.log").open("wb")) if to_files else None
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "mlsched.local.keeper", *["--to-files"] * to_files],
            cwd=home.path,
            env={**os.environ, "MLSCHED_HOME": str(home.path), MANAGER_LOCK_VARIABLE: str(lock)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
            preexec_fn=None if detach else end_with_parent,
        )


def _await_ready(
    home: Home,
    options: UpOptions,
    tell: Callable[[str], None],
    seconds: float,
    unless_start: str | None = None,
) -> str:
    """Wait until jobs can run, and return the URL. A slow start is fine; a dead daemon is not."""
    give_up, tell_at = time.monotonic() + seconds, time.monotonic() + SLOW_SECONDS
    exits_before = {
        child["name"]: child["exits"] for child in (running(home) or {}).get("children", ())
    }
    while time.monotonic() < give_up:
        if not is_locked(home.manager_lock):
            raise MlschedError(f"the cluster did not start: {_last_error(home, 'keeper')}")
        state = home.read("running")
        if state and state["start"] != unless_start:
            for child in state["children"]:
                if child["exits"] > (0 if unless_start else exits_before.get(child["name"], 0)):
                    raise (BadInput if child["status"] == BadInput.exit_status else MlschedError)(
                        f"{child['name']} did not start: {_last_error(home, child['name'])}"
                    )
            with suppress(Unreachable, FormatMismatch, OSError):
                if _is_ready(state, options):
                    return str(state["url"])
        if time.monotonic() > tell_at:
            tell("the cluster is slow to start, and its daemons are alive; still waiting")
            tell_at = math.inf
        time.sleep(0.02)
    raise StillStarting(f"the cluster is still starting after {seconds:g}s; see {home.logs}")


def is_ready(home: Home, options: UpOptions) -> bool:
    with suppress(Unreachable, FormatMismatch, OSError):
        return bool((state := running(home)) and _is_ready(state, options))
    return False


def _is_ready(state: dict[str, Any], options: UpOptions) -> bool:
    """Whether all daemons work. A node's pid is recorded only once the scheduler has heard it."""
    with closing(connect(state["url"])) as connection:
        cluster = records.overview(connection)
    pids = {child["pid"] for child in state["children"]}
    ours = [
        node
        for name, node in cluster.nodes.items()
        if name in options.nodes and node.spec.pid in pids
    ]
    up = sum(node.state is NodeState.UP for node in ours)
    if up < len(options.nodes) or not (cluster.scheduler_running and cluster.version):
        return False
    if options.own_tls and options.listen:
        socket.create_connection(options.listen, 1).close()
    for url in filter(None, map(state.get, ("flower_url", "web_url"))):
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 1).close()
    return True


def _last_error(home: Home, name: str) -> str:
    path = home.logs / f"{name}.log"
    lines = []
    with suppress(OSError):
        lines = path.read_text(errors="replace").strip().splitlines()[-5:]
    for line in reversed(lines):
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            if entry["level"] == "info":
                continue
            line = entry.get("exception", entry["event"]).strip().rpartition("\n")[2]
        return f"{line.removeprefix('mlsched: ')} (see {path})"
    return "see its output"


def _forget_old_nodes(url: str, home: Home, options: UpOptions) -> None:
    """Forget the local nodes of an earlier start, which would otherwise count as down for ever.

    Returns once the scheduler is handling events.
    """
    local = re.compile(re.escape(host_name()) + r"(-[0-9]+)?")
    with closing(connect(url)) as connection:
        for name, node in records.overview(connection).nodes.items():
            ours = local.fullmatch(name) and home.node_folder(name).is_dir()
            gone = not (name in options.nodes or is_locked(home.node_folder(name) / "lock"))
            if ours and gone and not node.booked.tasks:
                requests.administer(connection, events.NodeForgotten(name))
        requests.ping(connection)
        scheduler_answers(connection, 5)


def restart(home: Home, tell: Callable[[str], None]) -> UpOptions:
    state, options = running(home), UpOptions.load(home)
    if state is None or options is None:
        raise Unreachable(f"no cluster is running from {home.path}; start one with `mlsched up`")
    load_settings(home, options.overrides)
    os.kill(state["pid"], signal.SIGUSR1)
    _await_ready(home, options, tell, DETACHED_SECONDS, unless_start=state["start"])
    return options


def stop(home: Home) -> None:
    if state := running(home):
        os.kill(state["pid"], signal.SIGTERM)
        if not wait_until(lambda: not is_locked(home.manager_lock), 60):
            raise MlschedError(f"the cluster is still stopping; see {home.logs}")
