"""LitServe: raw bodies, a worker for each core, its ZeroMQ queue, and its dynamic batching."""

from typing import Annotated, Any

import fastapi
import litserve
import work

Body = Annotated[bytes, fastapi.Body(media_type="application/octet-stream")]


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.work = work.load()

    def decode_request(self, request: Body) -> bytes:
        return request

    def predict(self, data: Any) -> Any:
        return self.work(data) if work.BATCH > 1 else self.work([data])[0]

    def encode_response(self, output: bytes) -> fastapi.Response:
        return fastapi.Response(output)


if __name__ == "__main__":
    api = Api(max_batch_size=work.BATCH, batch_timeout=work.WAIT_MS / 1000 * (work.BATCH > 1))
    server = litserve.LitServer(api, "cpu", workers_per_device=work.WORKERS, fast_queue=True)
    server.run("127.0.0.1", work.PORT, 1, log_level="error", generate_client_file=False)
