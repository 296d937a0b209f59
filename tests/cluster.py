"""Real clusters for tests: Redis, Celery and processes, driven as a user would drive them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import redis

from mlsched import Client

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
MLSCHED = (sys.executable, "-m", "mlsched")


def until(condition, seconds=60):
    """Wait for a truthy result, and return it."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.03)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def curl(url, *options, through=(), **popen):
    """The status of the answer, or 000."""
    command = [*through, "curl", "-s", "--noproxy", "*", "-o", os.devnull, "-w", "%{http_code}"]
    return subprocess.run([*command, *options, url], capture_output=True, text=True, **popen).stdout


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def reaches(job, state):
    until(lambda: job.refresh().state == state or job.finished_at)
    assert job.state == state, (job.reason, job.message, job.logs())
    return job


def printed(job, text, seconds=60):
    """Wait until the job's log has the text, and return the log."""
    return until(lambda: (log := job.logs()) and text in log and log, seconds)


@contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def counted(path, command):
    """The command, after adding a line to a file: evidence of each start."""
    return ["sh", "-c", 'echo "$MLSCHED_NODE $$" >> "$0"; exec "$@"', str(path), *command]


def starts(path):
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def python(code):
    return [sys.executable, "-c", code]


def gate(path):
    """A command that runs until the file exists."""
    return ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done', str(path)]


class LiveCluster:
    def __init__(self, home, env=None, program=MLSCHED, **popen):
        self.home = Path(home)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MLSCHED_")}
        self.env = {**inherited, "MLSCHED_HOME": str(home), **(env or {})}
        self._program, self._popen = program, {"cwd": self.home.parent, **popen}
        self._children = []
        self._client = None

    def up(self, *arguments):
        self.run("up", "--detach", *arguments)
        return self

    @property
    def url(self):
        return json.loads((self.home / "running.json").read_text())["url"]

    @property
    def client(self):
        if self._client is None or self._client[0] != self.url:
            self._client = (self.url, Client(self.url))
        return self._client[1]

    def submit(self, command, **options):
        return self.client.submit(command, **{"cwd": self.home.parent, **options})

    def spawn(self, *arguments, env=None, program=None, **popen):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        child = subprocess.Popen(
            [*(program or self._program), *map(str, arguments)],
            env={**self.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            **pipes | self._popen | popen,
        )
        self._children.append(child)
        return child

    def run(self, *arguments, status=0, **options):
        child = self.spawn(*arguments, **options)
        stdout, stderr = child.communicate(timeout=120)
        assert child.returncode == status, (stdout, stderr)
        assert "Traceback" not in str(stderr)
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def json(self, command, *arguments, status=0):
        text = self.run(command, "--json", *arguments, status=status).stdout
        return json.loads(text, parse_constant=lambda name: 1 / 0)

    def pids(self, role):
        children = json.loads((self.home / "running.json").read_text())["children"]
        return [child["pid"] for child in children if child["role"] == role and child["pid"]]

    @property
    def redis(self):
        """A plain client, with the admin's rights."""
        return redis.Redis.from_url(self.url)

    def kill(self, role):
        """SIGKILL a daemon, and wait until it has been replaced and Redis answers."""
        (pid,) = self.pids(role)
        os.kill(pid, signal.SIGKILL)
        until(lambda: self.pids(role) not in ([], [pid]))
        until(lambda: self.spawn("nodes").wait() == 0)

    def node_states(self):
        return {node["name"]: node["state"] for node in self.client.nodes()}

    def join(self, url, name, *arguments, **popen):
        """Start a node with a home of its own, and wait until it is up."""
        env = {"MLSCHED_URL": url, "MLSCHED_HOME": str(self.home.with_name(f"node-{name}"))}
        with (self.home / "logs" / f"joined-{name}.log").open("ab") as log:
            node = self.spawn(
                "node", f"--name={name}", *arguments, env=env, stdout=log, stderr=log, **popen
            )
        until(lambda: self.node_states().get(name) == "up" or node.poll() is not None)
        assert node.poll() is None, self.daemon_logs()
        return node

    def serve_web(self, *arguments):
        """Start a further dashboard, and return its URL."""
        server = self.spawn("web", f"--port={(port := free_port())}", *arguments)
        assert "serving the dashboard" in server.stderr.readline()
        return f"http://127.0.0.1:{port}"

    def cancel_all(self):
        for job in [job.cancel() for job in reversed(self.client.jobs()) if not job.finished_at]:
            job.wait(60)

    def close(self):
        try:
            self.run("down", "--cancel")
        finally:
            for child in self._children:
                child.terminate()
                child.send_signal(signal.SIGCONT)
                child.communicate()
            if self._client:
                self._client[1].close()

    def daemon_logs(self):
        return "".join(path.read_text() for path in sorted((self.home / "logs").glob("*.log")))
