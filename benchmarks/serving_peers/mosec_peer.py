"""mosec: raw bodies, a process for each core, and its dynamic batching."""

import sys
from typing import Any

import mosec
import work


class Worker(mosec.Worker):
    resp_mime_type = "application/octet-stream"

    def __init__(self) -> None:
        super().__init__()
        self.work = work.load()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        return self.work(data) if work.BATCH > 1 else self.work([data])[0]


if __name__ == "__main__":
    sys.argv[1:] = (
        "--address=127.0.0.1",
        f"--port={work.PORT}",
        "--timeout=30000",
        "--log-level=error",
    )
    server = mosec.Server()
    server.append_worker(Worker, work.WORKERS, work.BATCH, work.WAIT_MS)
    server.run()
