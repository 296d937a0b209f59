"""The handshake by which a replica's engine connects to its gateway.

The engine asks the gateway's URL for the engine port, proves that it knows the plan's secret, says
what it has loaded, and is told that it has been admitted.
"""

import hmac
import http.client
import os
import socket
from collections.abc import Sequence

from mlsched.model.environment import SECRET_VARIABLE
from mlsched.serving import wire
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.signature import Array

ROUTE = "/mlsched/door"
CHALLENGE_BYTES = PROOF_BYTES = 32
TIMEOUT_SECONDS = 30.0


def proof(challenge: bytes) -> bytes:
    return hmac.digest(os.environ[SECRET_VARIABLE].encode(), challenge, "sha256")


def prepare(link: socket.socket) -> None:
    """Set TCP options, so that either end notices within a minute if the other machine is gone."""
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT:
        link.setsockopt(socket.IPPROTO_TCP, option, 5)


def enter(gateway: Endpoint, hello: wire.Joining, example: Sequence[Array]) -> socket.socket:
    try:
        port = int(gateway.get(ROUTE, TIMEOUT_SECONDS)[1])
    except (http.client.HTTPException, ValueError):
        raise ConnectionRefusedError(f"what answers at {gateway.url} is not a gateway") from None
    prepare(link := gateway.connect(TIMEOUT_SECONDS, port))
    link.sendall(proof(bytes(wire.read_exactly(link, CHALLENGE_BYTES))))
    wire.send(link, hello, example)
    wire.receive(link)
    link.settimeout(None)
    return link
