"""Someone who follows the manual: a folder, a shell and a throw-away cluster."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import until
from tests.conftest import ISOLATED
from tests.docs.pages import ROOT

_SECONDS = 1800  # pytest's own timeout comes first


class Reader:
    """All that it starts shares one network namespace, if the machine allows one."""

    def __init__(self, make_cluster, folder, hardware, heavy):
        self.folder, self.hardware, self.heavy = folder / "project", hardware, heavy
        shutil.copytree(Path(__file__).with_name("project"), self.folder)
        (self.folder / "examples").symlink_to(ROOT / "examples")
        variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SHELL": "/bin/sh",
            "HF_HUB_OFFLINE": "1",
            "no_proxy": "*",
        }
        self.cluster = make_cluster(env=variables, cwd=self.folder)
        self._enter = ()
        if shutil.which("unshare") and shutil.which("nsenter"):
            holder = self.cluster.spawn("sh", "-c", "echo; exec sleep 1h", program=ISOLATED)
            if holder.stdout.readline():
                self._enter = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")

    def need_namespace(self):
        if not self._enter:
            pytest.skip("cannot make a network namespace")

    def spawn(self, script, **popen):
        shell = (*self._enter, "bash", "-o", "pipefail", "-c")
        return self.cluster.spawn(script, program=shell, **popen)

    def shell(self, *commands):
        """Runs them in one shell, where each must succeed. Gives all that they printed."""
        script = "\n".join(f"{{ {command}\n}} || exit" for command in commands)
        shell = self.spawn(f"set -x\n{script}", stderr=subprocess.STDOUT)
        said, _ = shell.communicate(timeout=_SECONDS)
        assert shell.returncode == 0, said
        assert "Traceback" not in said, said
        return "".join(line for line in said.splitlines(True) if not line.startswith("+"))

    def keep_running(self, command, probe):
        """Starts a command that stays in the foreground, and waits until the probe succeeds."""
        with (log := self.folder / "foreground.log").open("a") as file:
            daemon = self.spawn(command, stdout=file, stderr=file)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        until(lambda: daemon.poll() is not None or not self.spawn(probe, **quiet).wait(), _SECONDS)
        assert daemon.poll() is None, log.read_text()

    def settle(self):
        """Every job must succeed, but for services and the devices of plans, which never end."""
        if not (self.cluster.home / "running.json").exists():
            return
        for each in self.cluster.json("status", "--all"):
            if not any(word.startswith("mlsched.serving.") for word in each["command"]):
                job = self.cluster.client.job(each["id"]).wait(_SECONDS)
                assert job.state == "succeeded", (each["command"], job.message, job.logs())
