"""A built-in model behind FastAPI, set up with care: uvloop, httptools, no access log, tensors in
binary, and never more threads at work than there are cores.
"""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from fastapi import FastAPI, Request, Response

from mlsched.serving import models, protocol
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.engine.model import Model
from mlsched.serving.engine.runner import Runner


class Layout(NamedTuple):
    processes: int
    #: In each process, queries that run at once.
    queries: int
    #: torch's, for each query.
    threads: int


def layouts(cores: int) -> list[Layout]:
    return [Layout(cores, 1, 1), Layout(1, cores, 1), Layout(1, 1, cores)]


def make_app() -> FastAPI:
    name, scale, queries = os.environ["BASELINE"].split()
    module, example = models.build(name, float(scale))
    signature = Runner(Model(module, example, {})).signature
    app, pool = FastAPI(), ThreadPoolExecutor(int(queries))

    def answer(request: protocol.InferRequest) -> list[bytes | memoryview]:
        with torch.inference_mode():
            scores = module(*map(torch.from_numpy, request.inputs))
        return protocol.format_response(name, signature, request, [scores.numpy()])

    @app.post(f"/v2/models/{name}/infer")
    async def infer(http: Request) -> Response:
        length = int(http.headers[protocol.LENGTH_HEADER.decode()])
        request = protocol.parse_request(await http.body(), length, signature, 1024)
        if queries == "1":
            return Response(b"".join(answer(request)))
        return Response(b"".join(await asyncio.wrap_future(pool.submit(answer, request))))

    print("ready", flush=True)
    return app


@contextmanager
def started(name: str, scale: float, layout: Layout) -> Iterator[Endpoint]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(
            sys.executable,
            "-W",
            "ignore",
            "-m",
            "uvicorn",
            "fastapi_baseline:make_app",
            "--factory",
        ),
        *(f"--app-dir={Path(__file__).parent}", f"--port={port}", f"--workers={layout.processes}"),
        *("--loop=uvloop", "--http=httptools", "--no-access-log", "--log-level=warning"),
        *("--timeout-keep-alive=75", "--timeout-worker-healthcheck=600"),
    ]
    variables = {
        "BASELINE": f"{name} {scale} {layout.queries}",
        "OMP_NUM_THREADS": str(layout.threads),
    }
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            for _ in range(layout.processes):
                server.stdout.readline()
            yield Endpoint(f"http://127.0.0.1:{port}", name)
        finally:
            server.terminate()
