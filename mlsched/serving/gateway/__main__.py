"""`python -m mlsched.serving.gateway MODEL`: the command of a service's job."""

import asyncio
import gc
import os
import resource
import socket
import sys
from contextlib import suppress

import msgspec
import uvicorn
import uvloop

from mlsched.daemon import logs
from mlsched.errors import BadInput, MlschedError
from mlsched.local.listening import bind
from mlsched.model.addresses import is_loopback
from mlsched.model.service import ORDERS_VARIABLE, TOKEN_VARIABLE, Orders
from mlsched.serving.catalogue import parse_source
from mlsched.serving.gateway.app import App
from mlsched.serving.gateway.pool import Pool, start_host
from mlsched.serving.gateway.steering import Steering

#: Set to `cpu`, a process on the cores stands in for each GPU. For machines without one.
STAND_IN_VARIABLE = "MLSCHED_ACCELERATOR"
_KEEP_ALIVE_SECONDS = 75
#: For the queries under way when it is cancelled, which comes with 5 s of grace.
_DRAIN_SECONDS = 3


def _listen(orders: Orders) -> socket.socket:
    try:
        return bind((orders.service.host, orders.port))
    except BadInput:
        if orders.service.port:
            raise
        return bind((orders.service.host, 0))


def _devices() -> list[str]:
    if stand_in := os.environ.get(STAND_IN_VARIABLE):
        return [stand_in]
    visible = filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return [f"cuda:{index}" for index, _ in enumerate(visible)]


async def _serve(model: str, orders: Orders, token: str) -> None:
    listener = _listen(orders)
    host = await start_host(model, orders.service)
    async with asyncio.TaskGroup() as tasks:
        pool = Pool(model, orders.service, host, tasks)
        await asyncio.gather(*map(pool.add_accelerator, _devices()))
        is_built_in = parse_source(model).kind == "built-in"
        app = App(orders, pool.dispatcher, host.example, token, is_built_in)
        config = uvicorn.Config(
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
        tasks.create_task(Steering(orders, listener.getsockname()[1], pool, app).run())
        gc.freeze()
        # After a signal this finishes what is under way, and then ends the process by that signal.
        await uvicorn.Server(config).serve([listener])


def main(model: str) -> int:
    logs.configure("gateway")
    orders = msgspec.json.decode(os.environ[ORDERS_VARIABLE], type=Orders)
    token, status = os.environ.pop(TOKEN_VARIABLE, ""), 1
    with suppress(ValueError, OSError):  # a descriptor for each connection
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    try:
        if not (token or is_loopback(orders.service.host)):
            raise BadInput(f"a service on {orders.service.host} needs {TOKEN_VARIABLE}")
        uvloop.run(_serve(model, orders, token))
    except* MlschedError as errors:
        print(first := errors.exceptions[0], file=sys.stderr)
        status = getattr(first, "exit_status", 1)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
