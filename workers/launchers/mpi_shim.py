"""The shims that mpirun runs in place of a rank and of ssh. Each delegates to a task, and waits."""

import json
import os
import socket

from . import mpi_sockets

#: Where each implementation puts a rank's number, and a descriptor that the rank is to use.
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
DESCRIPTOR_VARIABLE = "PMI_FD"
NAME_VARIABLE = "MLSCHED_MPI_SOCKETS"


def main(arguments: list[str]) -> int:
    prefix = os.environ[NAME_VARIABLE]
    if arguments[0] == "ssh":
        host, *command = arguments[next(i for i, w in enumerate(arguments) if i and w[0] != "-") :]
        connected = mpi_sockets.connect(f"{prefix}-ssh")
        connected.sendall(json.dumps([host, " ".join(command)]).encode() + b"\n")
    else:
        rank = next(os.environ[name] for name in _RANK_VARIABLES if name in os.environ)
        connected = mpi_sockets.connect(f"{prefix}-{rank}")
        own = [int(os.environ[DESCRIPTOR_VARIABLE])] if DESCRIPTOR_VARIABLE in os.environ else []
        socket.send_fds(connected, [b"."], [1, *own])
        for descriptor in own:
            os.close(descriptor)
        connected.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
    return int(connected.recv(16) or 1)
