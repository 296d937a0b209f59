"""What the process behind a service's URL does as it starts."""

import os
import resource
import socket
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from ssl import SSLContext
from typing import Any, NamedTuple

import uvloop

from mlsched.daemon import logs
from mlsched.errors import BadInput, MlschedError
from mlsched.local import certificates
from mlsched.local.listening import bind
from mlsched.model.addresses import is_loopback
from mlsched.serving.service import TLS_VARIABLE, TOKEN_VARIABLE, ServiceConfig, read_config

KEEP_ALIVE_SECONDS = 75
#: How long running queries may finish after a cancel, which allows 5 s of grace.
DRAIN_SECONDS = 3


class Front(NamedTuple):
    config: ServiceConfig
    listener: socket.socket
    token: str
    tls: SSLContext | None

    @property
    def port(self) -> int:
        return int(self.listener.getsockname()[1])


def _listen(config: ServiceConfig) -> socket.socket:
    try:
        return bind((config.service.host, config.port))
    except BadInput:
        if config.service.port:
            raise
        return bind((config.service.host, 0))


def take_tls() -> SSLContext | None:
    """The service's key leaves the environment, so that no child process gets it."""
    pem = os.environ.pop(TLS_VARIABLE, "")
    return certificates.server_context(pem) if pem else None


def run(role: str, serve: Callable[[Front], Coroutine[Any, Any, None]]) -> int:
    """Returns the exit status. A service never ends of its own accord, so that is never 0."""
    logs.configure(role)
    config = read_config()
    token, status = os.environ.pop(TOKEN_VARIABLE, ""), 1
    with suppress(ValueError, OSError):  # a descriptor for each connection
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    try:
        if not (token or is_loopback(config.service.host)):
            raise BadInput(f"a service on {config.service.host} needs {TOKEN_VARIABLE}")
        uvloop.run(serve(Front(config, _listen(config), token, take_tls())))
    except* MlschedError as errors:
        print(first := errors.exceptions[0], file=sys.stderr)
        status = getattr(first, "exit_status", 1)
    return status
