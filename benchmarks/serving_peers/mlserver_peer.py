"""MLServer: parallel workers and adaptive batching. Over HTTP it takes only JSON, so base64."""

import base64
import json
import os
import sys
from pathlib import Path
from typing import Any

import mlserver
import work
from mlserver.types import InferenceResponse, ResponseOutput


class Model(mlserver.MLModel):
    async def load(self) -> bool:
        self.work = work.load()
        return True

    async def predict(self, payload: Any) -> Any:
        answers = self.work([base64.b64decode(each) for each in payload.inputs[0].data])
        data = [base64.b64encode(each).decode() for each in answers]
        output = ResponseOutput(name="answer", shape=[len(data)], datatype="BYTES", data=data)
        return InferenceResponse(model_name=self.name, outputs=[output])


if __name__ == "__main__":
    server = {"host": "127.0.0.1", "http_port": work.PORT, "grpc_port": 0, "debug": False}
    server |= {"parallel_workers": work.WORKERS, "metrics_endpoint": None, "gzip_enabled": False}
    model = {"name": "model", "implementation": "mlserver_peer.Model"}
    batching = {"max_batch_size": work.BATCH, "max_batch_time": work.WAIT_MS / 1000}
    Path("settings.json").write_text(json.dumps(server))
    Path("model-settings.json").write_text(json.dumps(model | (batching if work.BATCH > 1 else {})))
    os.execl(program := Path(sys.executable).with_name("mlserver"), program, "start", ".")
