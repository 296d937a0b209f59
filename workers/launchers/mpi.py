"""One task of an MPI job, under Open MPI or MPICH.

The first task runs mpirun. Where that would use ssh, the first task on the other node starts the
daemon. The daemons start shims, and each task starts its own rank. So every rank has its task's
cores, GPUs, limits and supervisor.
"""

import hashlib
import json
import os
import select
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress

from mlsched.runtime.reporting import CONTROL_VARIABLE

from . import local, mpi_sockets, rendezvous
from .mpi_rank import Rank
from .mpi_shim import NAME_VARIABLE

#: The scheduler blames the first task to exit. So when another rank has failed, task 0 waits this
#: long to be stopped, and the other tasks wait longer.
_FIRST_WAITS, _OTHERS_WAIT = 3.0, 10.0
_SHIM = shlex.join([*local.PROGRAM, "mpi_shim"])
#: Each node has its own Python, so the command for a rank's shim is in its daemon's environment.
_RANK_VARIABLE = "MLSCHED_MPI_RANK"


def _label(index: int) -> str:
    """Return a fake host name for a node. Nothing connects to it, and it needs no DNS lookup."""
    return f"127.77.{index // 250}.{index % 250 + 1}" if index else "localhost"


class MpiTask:
    def __init__(self, launcher: list[str], program: list[str]) -> None:
        self._launcher, self._program = launcher, program
        self._gang = gang = rendezvous.Gang.take()
        self._prefix = f"mlsched-{hashlib.sha256(gang.secret).hexdigest()[:24]}"
        self._scratch = tempfile.mkdtemp(prefix="mlsched-mpi-", dir=_memory_folder())
        #: mpirun, or the daemon of this node.
        self._daemon: subprocess.Popen[bytes] | None = None
        self._rank: Rank | None = None

    def run(self) -> int:
        try:
            local.raise_on_sigterm()
            return self._run()
        except local.Terminated:
            if self._rank is None:
                return 143
            self._rank.process.terminate()
            return self._rank.wait()
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _run(self) -> int:
        is_first = self._gang.rank == 0
        server = self._lead() if is_first else self._follow()
        while not select.select([server], [], [], 0.1)[0]:
            if is_first and self._daemon and self._daemon.poll() is not None:
                return local.status_of(self._daemon) or 1
        shim = mpi_sockets.accept(server)
        self._rank = Rank(self._program, shim, self._own_parameters(), own_log=not is_first)
        status = self._rank.wait()
        if status and not self._rank.aborted:
            if is_first and self._daemon:  # the rank's last output is still inside mpirun
                with suppress(subprocess.TimeoutExpired):
                    self._daemon.wait(_FIRST_WAITS)
            return status
        if self._daemon and (ended := local.status_of(self._daemon)) and is_first:
            status = ended
        if status:
            time.sleep(_FIRST_WAITS if is_first else _OTHERS_WAIT)
        return status

    def _own_parameters(self) -> dict[str, str]:
        """Open MPI's parameters that differ by task. Those that the job has set itself win."""
        parameters = {"btl_vader_backing_directory": self._scratch}
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            parameters |= {"oob_tcp_if_include": interface, "btl_tcp_if_include": interface}
        names = {f"OMPI_MCA_{name}": value for name, value in parameters.items()}
        return {name: os.environ.get(name, value) for name, value in names.items()}

    def _variables(self, address: str) -> dict[str, str]:
        """Return the environment of mpirun and its daemons."""
        os.environ["MPIR_CVAR_CH3_INTERFACE_HOSTNAME"] = address
        parameters = {
            "hwloc_base_binding_policy": "none",
            "if_base_do_not_resolve": "1",
            "plm_rsh_no_tree_spawn": "1",
            "plm_rsh_pass_environ_mca_params": "0",
            "orte_leave_session_attached": "1",
            "routed": "direct",
            "orte_tmpdir_base": self._scratch,
        }
        return {
            **{f"OMPI_MCA_{name}": value for name, value in parameters.items()},
            **self._own_parameters(),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            **os.environ,
            NAME_VARIABLE: self._prefix,
            _RANK_VARIABLE: f"{_SHIM} rank",
        }

    def _listen(self, rank: int) -> socket.socket:
        os.environ["RANK"] = str(rank)
        return mpi_sockets.listen(f"{self._prefix}-{rank}")

    def _lead(self) -> socket.socket:
        others = rendezvous.gather(self._gang)
        own = os.environ["MLSCHED_NODE"]
        counts = Counter([own, *(node for _, node in others.values())])
        labels = {node: _label(index) for index, node in enumerate(counts)}
        hosts: dict[str, rendezvous.Link] = {}
        # mpirun numbers the ranks node by node.
        in_order = sorted(others.values(), key=lambda other: list(counts).index(other[1]))
        for rank, (link, node) in enumerate(in_order, 1):
            link.send(rank)
            hosts.setdefault(labels[node], link)
        for link, _ in in_order:
            link.receive()
        server, ssh = self._listen(0), mpi_sockets.listen(f"{self._prefix}-ssh")
        threading.Thread(target=self._serve_ssh, args=(ssh, hosts), daemon=True).start()
        slots = ",".join(f"{labels[node]}:{count}" for node, count in counts.items())
        variables = self._variables(self._gang.host)
        self._daemon = local.spawn(self._mpirun(slots, variables), env=variables)
        return server

    def _mpirun(self, slots: str, variables: dict[str, str]) -> list[str]:
        asked = local.spawn([self._launcher[0], "--version"], stdout=subprocess.PIPE, env=variables)
        # A script on the PATH, since neither MPI accepts a remote shell with spaces in it.
        agent, folder = "mpi-agent", os.environ[CONTROL_VARIABLE]
        variables["PATH"] = f"{variables.get('PATH', os.defpath)}:{folder}"
        local.write_file(f"{folder}/{agent}", f'#!/bin/sh\nexec {_SHIM} ssh "$@"\n', 0o700)
        if b"HYDRA" in asked.communicate()[0]:
            options = ["-hosts", slots, "-launcher", "rsh", "-launcher-exec", agent, "-genvnone"]
            options += ["-localhost", self._gang.host]
        else:
            options = ["--host", slots, "--bind-to", "none", "--map-by", "slot"]
            variables["OMPI_MCA_plm_rsh_agent"] = variables["PRTE_MCA_plm_ssh_agent"] = agent
        rank = ["/bin/sh", "-c", f'eval "exec ${_RANK_VARIABLE}"']
        return [*self._launcher, *options, "-np", str(self._gang.size), *rank]

    def _serve_ssh(self, server: socket.socket, hosts: dict[str, rendezvous.Link]) -> None:
        def forward(shim: socket.socket) -> None:
            with shim, suppress(OSError, EOFError):
                host, command = json.loads(shim.makefile("rb").readline())
                hosts[host].send(command)
                shim.sendall(str(hosts[host].receive()).encode())

        while True:
            threading.Thread(
                target=forward, args=(mpi_sockets.accept(server),), daemon=True
            ).start()

    def _follow(self) -> socket.socket:
        link = rendezvous.join(self._gang)
        server, variables = self._listen(link.receive()), self._variables(link.address)
        link.send("ready")

        def serve_as_host() -> None:
            with suppress(OSError, EOFError):
                self._daemon = local.spawn(["/bin/sh", "-c", link.receive()], env=variables)
                link.send(local.status_of(self._daemon))

        threading.Thread(target=serve_as_host, daemon=True).start()
        return server


def _memory_folder() -> str | None:
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def main(arguments: list[str]) -> int:
    split = int(arguments[0]) + 1
    if not shutil.which(arguments[split]):
        raise FileNotFoundError(f"command not found: {arguments[split]}")
    return MpiTask(arguments[1:split], arguments[split:]).run()
