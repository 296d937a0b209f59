"""Triton, as PyTriton ships it: binary tensors, an instance for each core, and dynamic batching."""

import os
import sysconfig
from typing import Any

import numpy as np
import work
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def instance() -> Any:
    run = work.load()

    def infer(body: Any) -> dict[str, Any]:
        # Tensors travel as numbers, which Triton need not take apart as it does strings.
        bodies = [row[0] if row.dtype == object else row.tobytes() for row in body]
        return {"answer": np.stack([np.frombuffer(each, np.uint8) for each in run(bodies)])}

    return batch(infer)


if __name__ == "__main__":
    # Or its Python backend would load the system's libpython, which may be of another release.
    os.environ["LD_PRELOAD"] = os.path.join(*sysconfig.get_config_vars("LIBDIR", "INSTSONAME"))
    is_numeric = os.environ["PEER_MODEL"].startswith("dlrm")
    config = TritonConfig(
        http_address="127.0.0.1", http_port=work.PORT, allow_grpc=False, allow_metrics=False
    )
    batcher = DynamicBatcher(max_queue_delay_microseconds=1000 * work.WAIT_MS * (work.BATCH > 1))
    with Triton(config=config) as triton:
        triton.bind(
            "model",
            [instance() for _ in range(work.WORKERS)],
            [Tensor((-1,), np.uint8, "body") if is_numeric else Tensor((1,), np.bytes_, "body")],
            [Tensor((-1,), np.uint8, "answer")],
            config=ModelConfig(max_batch_size=work.BATCH, batcher=batcher),
        )
        triton.serve()
