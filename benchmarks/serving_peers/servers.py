"""Starting each server, and wording requests for it."""

import base64
import json
import os
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import workloads
from harness import cli
from workloads import Workload

from mlsched import Client
from mlsched.local.waiting import wait_until
from mlsched.serving import protocol
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.tuning import generator
from mlsched.serving.tuning.live import LiveService
from mlsched.serving.tuning.traffic import LoadResult, Traffic

CORES = len(os.sched_getaffinity(0))
HERE = Path(__file__).absolute().parent
ROOT = HERE.parents[1]
_V2 = "/v2/models/model/infer"
PEERS = {"triton": _V2, "litserve": "/predict", "mosec": "/inference", "mlserver": _V2, "ray": "/"}
_Request = list[bytes | memoryview]


class Equipment(NamedTuple):
    """What a peer is given of mlsched's own ways to run a model."""

    #: An ONNX file, or empty for eager torch.
    graph: str = ""
    huge_pages: bool = False


class Server(NamedTuple):
    endpoint: Endpoint
    requests: list[_Request]
    #: A peer's, which are paused while another server is measured.
    processes: Sequence[psutil.Process] = ()

    @contextmanager
    def awake(self) -> Iterator[None]:
        _signal(self.processes, signal.SIGCONT)
        try:
            self.run(Traffic(None, list(range(2 * CORES)), CORES))
            yield
        finally:
            _signal(self.processes, signal.SIGSTOP)

    def run(self, traffic: Traffic) -> LoadResult:
        """The traffic's sizes are the numbers of the requests."""
        return generator.send(self.endpoint, traffic, ([*self.requests[n]] for n in traffic.sizes))


def _post(path: str, *parts: bytes | memoryview, kind: str = "octet-stream") -> _Request:
    """Of several parts, the first is the JSON of the Open Inference Protocol."""
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/{kind}\r\n"
    head += f"{protocol.LENGTH_HEADER.decode()}: {len(parts[0])}\r\n" if len(parts) > 1 else ""
    return [f"{head}content-length: {sum(map(len, parts))}\r\n\r\n".encode(), *parts]


def _request(peer: str, workload: Workload, body: bytes) -> _Request:
    given = {"name": "body", "datatype": "BYTES", "shape": [1, 1]}
    if peer == "mlserver":
        content = {"inputs": [given | {"data": [base64.b64encode(body).decode()]}]}
        return _post(_V2, json.dumps(content).encode(), kind="json")
    if peer != "triton":
        return _post(PEERS[peer], body)
    if workload.hub:
        body = struct.pack("<I", len(body)) + body
    else:
        given |= {"datatype": "UINT8", "shape": [1, len(body)]}
    inputs = [given | {"parameters": {"binary_data_size": len(body)}}]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    return _post(_V2, text.encode(), body)


def _warm_up(server: Server) -> bool:
    time.sleep(0.5)
    result = server.run(Traffic(None, list(range(8 * CORES)), 4 * CORES))
    return len(result.latencies) == result.sent


def _tree(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


@contextmanager
def peer(name: str, workload: Workload, equipment: Equipment, batch: int) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    given = {"MODEL": workload.name, "FOLDER": workload.folder, "GRAPH": equipment.graph}
    given |= {"PORT": str(port), "WORKERS": str(CORES), "BATCH": str(batch)}
    variables = os.environ | {f"PEER_{key}": value for key, value in given.items()}
    variables["THP_MEM_ALLOC_ENABLE"] = str(int(equipment.huge_pages))
    python = ROOT / (".venv-mlserver" if name == "mlserver" else ".venv-peers") / "bin/python"
    requests = [_request(name, workload, body) for body in workloads.bodies(workload)]
    server = Server(Endpoint(f"http://127.0.0.1:{port}"), requests)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        open(log := Path(folder, "log"), "wb") as output,
        subprocess.Popen(
            [python, HERE / f"{name}_peer.py"],
            cwd=folder,
            env=variables | {"PYTHONPATH": f"{HERE}:{ROOT}", "TMPDIR": folder},
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or _warm_up(server), 40)
            if not _warm_up(server):
                cause = server.run(Traffic(None, [0])).error
                raise TimeoutError(f"{name} does not answer: {cause}\n{log.read_text()[-3000:]}")
            _signal(processes := _tree(process.pid), signal.SIGSTOP)
            yield server._replace(processes=processes)
        finally:
            _signal(_tree(process.pid) if process.poll() is None else (), signal.SIGKILL)


@contextmanager
def mlsched(workload: Workload) -> Iterator[Server]:
    name, flags = "model", (f"--slo={workload.slo_seconds}s", f"--cpus={CORES}", "--json")
    job = json.loads(cli("serve", *workload.source, f"--name={name}", *flags))
    try:
        signature = LiveService(endpoint := Endpoint(job["url"], name)).status.signature
        parts = (protocol.format_request(signature, each) for each in workloads.queries(workload))
        server = Server(endpoint, [_post(_V2, *each) for each in parts])
        _warm_up(server)
        yield server
    finally:
        cli("cancel", job["id"])
        Client().job(job["id"]).wait(60)
