"""`python -m mlsched.serving.gateway [MODEL]`: the command of a service's job, or of a plan's."""

import asyncio
import gc
import os
import resource
import socket
import sys
from contextlib import suppress
from ssl import SSLContext

import uvicorn
import uvloop

from mlsched.daemon import logs
from mlsched.errors import BadInput, MlschedError
from mlsched.local import certificates
from mlsched.local.listening import bind
from mlsched.model.addresses import is_loopback
from mlsched.serving.catalogue import parse_source
from mlsched.serving.gateway.app import App
from mlsched.serving.gateway.fleet import Fleet
from mlsched.serving.gateway.pool import Pool, start_host
from mlsched.serving.gateway.served import Served
from mlsched.serving.gateway.steering import Steering
from mlsched.serving.service import (
    ACCELERATOR_VARIABLE,
    TLS_VARIABLE,
    TOKEN_VARIABLE,
    ServiceConfig,
    read_config,
)

_KEEP_ALIVE_SECONDS = 75
#: How long running queries may finish after a cancel, which allows 5 s of grace.
_DRAIN_SECONDS = 3


def _listen(config: ServiceConfig) -> socket.socket:
    try:
        return bind((config.service.host, config.port))
    except BadInput:
        if config.service.port:
            raise
        return bind((config.service.host, 0))


def _devices() -> list[str]:
    if device := os.environ.get(ACCELERATOR_VARIABLE):
        return [device]
    visible = filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return [f"cuda:{index}" for index, _ in enumerate(visible)]


async def _one_model(
    model: str, config: ServiceConfig, port: int, token: str, tasks: asyncio.TaskGroup
) -> App:
    host = await start_host(model, config.service)
    pool = Pool(model, config.service, host, tasks)
    await asyncio.gather(*map(pool.add_accelerator, _devices()))
    is_built_in = parse_source(model).kind == "built-in"
    served = Served(config.name, config.service, pool.dispatcher, host.example, is_built_in)
    tasks.create_task(Steering(config, port, pool, served).run())
    return App({config.name: served}, token)


async def _serve(
    model: str | None, config: ServiceConfig, token: str, tls: SSLContext | None
) -> None:
    listener = _listen(config)
    port = listener.getsockname()[1]
    async with asyncio.TaskGroup() as tasks:
        if model:
            app = await _one_model(model, config, port, token, tasks)
        else:
            fleet, engine_port = Fleet(config.service), bind((config.service.host, 0))
            tasks.create_task(fleet.run(port, engine_port, tls))
            app = App(fleet.models, token, engine_port.getsockname()[1])
        options = uvicorn.Config(
            app,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        options.load()
        options.ssl = tls
        gc.freeze()
        # After a signal this finishes what is under way, and then ends the process by that signal.
        await uvicorn.Server(options).serve([listener])


def main(model: str | None = None) -> int:
    logs.configure("gateway")
    config = read_config()
    token, status = os.environ.pop(TOKEN_VARIABLE, ""), 1
    with suppress(ValueError, OSError):  # a descriptor for each connection
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    try:
        if not (token or is_loopback(config.service.host)):
            raise BadInput(f"a service on {config.service.host} needs {TOKEN_VARIABLE}")
        pem = os.environ.pop(TLS_VARIABLE, "")
        uvloop.run(_serve(model, config, token, certificates.server_context(pem) if pem else None))
    except* MlschedError as errors:
        print(first := errors.exceptions[0], file=sys.stderr)
        status = getattr(first, "exit_status", 1)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
