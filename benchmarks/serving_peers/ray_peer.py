"""Ray Serve: raw bodies, a replica for each core, HAProxy, its throughput mode and batching."""

import os
import signal
from typing import Any

os.environ.update(
    RAY_SERVE_THROUGHPUT_OPTIMIZED="1", RAY_SERVE_ENABLE_HA_PROXY="1", RAY_USAGE_STATS_ENABLED="0"
)

import ray
import work
from ray import serve
from starlette.responses import Response


class Model:
    def __init__(self) -> None:
        self.work = work.load()

    @serve.batch(max_batch_size=work.BATCH, batch_wait_timeout_s=work.WAIT_MS / 1000)
    async def batched(self, bodies: list[bytes]) -> list[bytes]:
        return self.work(bodies)

    async def __call__(self, request: Any) -> Response:
        body = await request.body()
        return Response(await self.batched(body) if work.BATCH > 1 else self.work([body])[0])


if __name__ == "__main__":
    ray.init(num_cpus=work.WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1")
    serve.start(http_options={"host": "127.0.0.1", "port": work.PORT})
    deployment = serve.deployment(
        num_replicas=work.WORKERS,
        max_ongoing_requests=max(5, 2 * work.BATCH),
        logging_config={"enable_access_log": False},
    )
    serve.run(deployment(Model).bind())
    signal.pause()
