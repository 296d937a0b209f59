"""Running one MPI rank as this task's own child, with what mpirun gave to its shim."""

import json
import os
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

from mlsched.attach.stdio import write_all

from . import local
from .mpi_shim import DESCRIPTOR_VARIABLE

_FROM_MPI = ("OMPI_", "OPAL_", "ORTE_", "PRTE_", "PMI_", "PMIX_", "MPI_", "HYDRA_")


class Rank:
    def __init__(
        self, program: Sequence[str], shim: socket.socket, own: dict[str, str], own_log: bool
    ) -> None:
        """Start the rank. Its output goes to mpirun, and with `own_log` to this task's log.

        `own` variables replace mpirun's, which are those of the first task's node.
        """
        self._shim = shim
        mpirun_output, *passed = socket.recv_fds(shim, 1, 2)[1]
        given = json.loads(shim.makefile("rb").readline())
        variables = given | os.environ | {k: v for k, v in given.items() if k.startswith(_FROM_MPI)}
        variables |= own
        if passed:
            variables[DESCRIPTOR_VARIABLE] = str(passed[0])
        #: Whether mpirun has aborted this rank, as it does when another rank fails.
        self.aborted = False
        self.process = local.spawn(
            program,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=passed,
        )
        for descriptor in passed:
            os.close(descriptor)
        sinks = [mpirun_output, 1] if own_log else [mpirun_output]
        self._copier = threading.Thread(target=self._copy, args=(sinks,), daemon=True)
        self._copier.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def _copy(self, sinks: list[int]) -> None:
        assert self.process.stdout
        while data := os.read(self.process.stdout.fileno(), 65536):
            for sink in reversed(sinks):
                with suppress(OSError):
                    write_all(sink, data)
        os.close(sinks[0])

    def _watch(self) -> None:
        with suppress(OSError):
            self._shim.recv(1)
        if self.process.poll() is None:
            self.aborted = True
            self.process.terminate()

    def wait(self) -> int:
        status = local.status_of(self.process)
        self._copier.join(1)
        with suppress(OSError):
            self._shim.sendall(str(status).encode())
        return status
