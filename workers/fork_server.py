"""The node's end of the fork server, which starts its supervisors."""

import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

from .hardware import cgroups
from .supervisor.launch import Launch

_HERE = Path(__file__).parent
_CODE = (
    "import sys; sys.path.append(sys.argv[1]); "
    f"from {_HERE.name}.supervisor.forker import serve; serve()"
)
_COMMAND = [sys.executable, "-I", "-S", "-c", _CODE, str(_HERE.parent)]
_SCOPE_SECONDS = 60


class ForkServer:
    def __init__(self, use_cgroups: bool) -> None:
        self._use_cgroups = use_cgroups
        #: By controller, the cgroup below which its supervisors make those of their tasks.
        self.cgroup_parents: dict[str, Path] = {}
        self._start()

    def _start(self) -> None:
        if not ((scope := cgroups.scope_command()) and self._spawn_in(scope)):
            self._spawn([])
        if self._use_cgroups:
            self.cgroup_parents = cgroups.find_parents(Path(f"/proc/{self._process.pid}/cgroup"))

    def _spawn_in(self, scope: list[str]) -> bool:
        self._spawn(scope)
        if select.select([self._requests], [], [], _SCOPE_SECONDS)[0] and self._requests.recv(1):
            return True
        self._process.kill()
        self._process.wait()
        self._requests.close()
        return False

    def _spawn(self, prefix: list[str]) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)  # a frozen server must not freeze the node
        with theirs:
            self._process = subprocess.Popen(
                # The last argument only names the process in `ps`.
                [*prefix, *_COMMAND, *["--greet"] * bool(prefix), "mlsched-supervisor"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                # No credentials, since a job can read its parent's environment.
                env={k: v for k, v in os.environ.items() if k.startswith(("LD_", "LC_", "LANG"))},
                start_new_session=True,
            )

    def revive(self) -> None:
        if self._process.poll() is not None:
            self._requests.close()
            self._start()

    def send(self, folder: str, lock: int, launch: Launch) -> None:
        with open(os.memfd_create("launch"), "wb", buffering=0) as file:
            file.write(json.dumps(launch._asdict()).encode())
            socket.send_fds(self._requests, [os.fsencode(folder)], [lock, file.fileno()])
