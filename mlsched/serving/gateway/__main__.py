"""`python -m mlsched.serving.gateway [MODEL]`: the command of a service's job, or of a plan's."""

import asyncio
import gc
import os
import sys
from functools import partial

import uvicorn

from mlsched.local.listening import bind
from mlsched.serving.gateway import startup
from mlsched.serving.gateway.app import App
from mlsched.serving.gateway.fleet import Fleet
from mlsched.serving.gateway.pool import Pool
from mlsched.serving.gateway.startup import Front
from mlsched.serving.gateway.steering import Steering
from mlsched.serving.gateway.versions import Versions
from mlsched.serving.service import Release


async def _one_model(model: str, front: Front, tasks: asyncio.TaskGroup) -> App:
    config = front.config
    release = config.releases.in_force or Release(0, model, config.service)
    versions = Versions(config, await Pool.start(release, tasks, gives_way=False), tasks)
    tasks.create_task(Steering(config, front.port, versions).run())
    return App({config.name: versions.served}, front.token)


def _plan(front: Front, tasks: asyncio.TaskGroup) -> App:
    fleet, engine_port = Fleet(service := front.config.service), bind((service.host, 0))
    tasks.create_task(fleet.run(front.port, engine_port, front.tls))
    return App(fleet.models, front.token, engine_port.getsockname()[1])


async def _serve(model: str, front: Front) -> None:
    async with asyncio.TaskGroup() as tasks:
        options = uvicorn.Config(
            await _one_model(model, front, tasks) if model else _plan(front, tasks),
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=startup.KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=startup.DRAIN_SECONDS,
        )
        options.load()
        options.ssl = front.tls
        gc.freeze()
        # After a signal this finishes what is under way, and then ends the process by that signal.
        await uvicorn.Server(options).serve([front.listener])


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each engine has one core
    sys.exit(startup.run("gateway", partial(_serve, "".join(sys.argv[1:]))))
