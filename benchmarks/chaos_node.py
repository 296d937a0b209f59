"""A node of the chaos run that can be cut off. It has a home and a storage of its own.

All that it sends goes through one process. While that is frozen, its packets go unanswered.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from harness import cli

from mlsched.local import tls
from mlsched.local.home import Home
from mlsched.model import urls


class FarNode:
    def __init__(self, home: Path, cores: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        place = (tls.certificate(Home(home)), home / "redis/socket", "127.0.0.1", port)
        self._command = [sys.executable, "-m", tls.__name__, *map(str, place)]
        self._link = subprocess.Popen(self._command)
        login = urls.credentials(cli("user", "add", "far", "--role=node").strip())
        url = f"rediss://127.0.0.1:{port}?ssl_fingerprint={tls.fingerprint(Home(home))}"
        own = {
            "MLSCHED_URL": urls.with_credentials(url, login[0], login[1] or ""),
            "MLSCHED_HOME": str(home.with_name("far")),
        }
        command = [sys.executable, "-m", "mlsched", "node", f"--cpus={cores}", "--gpus=1"]
        self._node = subprocess.Popen(command, env=os.environ | own, stderr=subprocess.DEVNULL)

    def link(self) -> subprocess.Popen[bytes]:
        """It is started again if it has been killed."""
        if self._link.poll() is not None:
            self._link = subprocess.Popen(self._command)
        return self._link

    def stop(self) -> None:
        for process in (self._node, self._link):
            process.terminate()
            process.wait()
