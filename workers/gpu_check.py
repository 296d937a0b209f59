"""`doctor --gpu`: real jobs on idle GPUs, in a throw-away cluster."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import pynvml

import mlsched
from mlsched.api.client import Client
from mlsched.api.job import Job
from mlsched.errors import MlschedError
from mlsched.local.throw_away import throw_away_cluster
from mlsched.local.up_options import UpOptions
from mlsched.local.waiting import wait_until
from mlsched.model.node import Finding, GpuSlot

from .hardware.gpu_suspension import idle_gpu, run_trial
from .hardware.nvml import Nvml, visible

_PROBE = [sys.executable, "-P", "-m", "mlsched_workers.hardware.cuda_probe"]
_WAIT_SECONDS = 120
_TORCH = "import torch; print(torch.__version__, flush=True); torch.ones(1, device='cuda').item()"
_ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
total = torch.tensor([dist.get_rank() + 1.0], device="cuda")
dist.all_reduce(total)
assert total.item() == 3, total
dist.destroy_process_group()
"""


class _Failed(Exception):
    pass


class _Skipped(Exception):
    pass


def findings(say: Callable[[str], None]) -> Iterator[Finding]:
    nvml = Nvml()
    offered = visible(nvml.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
    about = f"mlsched {mlsched.__version__}, Python {platform.python_version()}"
    about += f", Linux {platform.release()}, {'not root' if os.geteuid() else 'root'}"
    with suppress(pynvml.NVMLError):
        about += f", driver {pynvml.nvmlSystemGetDriverVersion()}"
    yield Finding("versions", "ok", about)
    gpus = [gpu for gpu in offered if idle_gpu(nvml, [gpu])][:2]
    if not gpus:
        cause = "no whole GPU is idle" if offered else f"none found ({nvml.problem or 'hidden'})"
        yield Finding("GPUs", "problem", cause, "see what nvidia-smi shows")
        return
    yield Finding("GPUs", "ok", "; ".join(f"{gpu.index}: {gpu.name}" for gpu in gpus))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)
    with throw_away_cluster(UpOptions(("gpu-check",), cpus=2), say) as url, Client(url) as client:
        yield from _Checks(client, url, gpus).run(say)


def _ending(job: Job) -> str:
    last_line = job.logs().strip().rpartition("\n")[2][:300]
    return f"its job is {job.state}: {job.message or 'no message'}; it last printed: {last_line}"


def _await(job: Job, condition: Callable[[], object], what: str) -> None:
    if not wait_until(lambda: bool(job.refresh().finished_at or condition()), _WAIT_SECONDS):
        raise _Failed(f"after {_WAIT_SECONDS}s, still waiting for {what}")
    if job.finished_at and not condition():
        raise _Failed(_ending(job))


def _goes_on(job: Job) -> None:
    before = job.logs().count("intact")
    _await(job, lambda: job.logs().count("intact") > before + 1, "the job to use its GPU")


class _Checks:
    def __init__(self, client: Client, url: str, gpus: list[GpuSlot]) -> None:
        self._client, self._url, self._gpus = client, url, gpus
        self._torch_works = False

    def run(self, say: Callable[[str], None]) -> Iterator[Finding]:
        for name, check in (
            ("pinning", self._pinning),
            ("attribution", self._attribution),
            ("other GPUs", self._other_gpus),
            ("--gpu-mem", self._sharing),
            ("suspension", self._suspension),
            ("torch", self._torch),
            ("serving", self._serving),
            ("NCCL", self._nccl),
        ):
            say(f"checking {name}")
            try:
                yield Finding(name, "ok", check())
            except _Skipped as reason:
                yield Finding(name, "note", f"not tried: {reason}")
            except (_Failed, MlschedError) as failure:
                yield Finding(name, "problem", str(failure))
            for job in [job.cancel() for job in self._client.jobs() if not job.finished_at]:
                job.wait(_WAIT_SECONDS)

    def _submit(self, command: list[str], **options: Any) -> Job:
        return self._client.submit(command, cpus=1, cwd="/", grace=5, **options)

    def _holder(self, **options: Any) -> Job:
        _goes_on(job := self._submit([*_PROBE, "64"], gpus=1, **options))
        return job

    def _pinning(self) -> str:
        uuids = {gpu.index: gpu.uuid for gpu in self._gpus}
        for job in [self._holder() for _ in self._gpus]:
            (index,) = job.tasks[0]["gpus"]
            if f"sees 1, and uses {uuids[index]}\n" not in job.logs():
                raise _Failed(f"a job was given {uuids[index]}, but {job.logs().splitlines()[0]}")
        return "each job saw only the GPU that it was given"

    def _attribution(self) -> str:
        job = self._holder()

        def used_mib() -> int:
            return int((job.tasks[0]["usage"] or {}).get("gpu_mem_mib", 0))

        _await(job, lambda: used_mib() >= 64, "its GPU memory to be counted")
        return f"a job that allocated 64M is shown with {used_mib()}M, with its context"

    def _other_gpus(self) -> str:
        job = self._submit(["env", f"CUDA_VISIBLE_DEVICES={self._gpus[0].uuid}", *_PROBE, "64"])
        _await(job, lambda: job.finished_at, "the end of a job on a GPU that it was not given")
        if job.reason == "wrong_gpu":
            return "a job that used a GPU without asking was ended"
        if "cuInit failed" in job.logs():
            return "a job that had not asked for a GPU could not open one"
        raise _Failed(_ending(job))

    def _sharing(self) -> str:
        modest, greedy = self._holder(gpu_mem="2G"), self._submit([*_PROBE, "1200"], gpu_mem="1G")
        _await(greedy, lambda: greedy.reason == "out_of_memory", "the end of a job over its share")
        _goes_on(modest)
        return "of two jobs on one GPU, only the one over its share was ended"

    def _suspension(self) -> str:
        if not self._client.nodes()[0]["suspends_gpus"]:
            problem = run_trial(self._gpus[0].uuid).get("problem") or "the node's trial failed"
            raise (_Skipped if "or later" in problem else _Failed)(problem)
        job = self._holder().pause()
        _await(job, lambda: job.state == "suspended", "the job to be suspended")
        _goes_on(job.release())
        return "a job left its GPU, and came back with its memory intact"

    def _torch(self) -> str:
        if not find_spec("torch"):
            raise _Skipped("it is not installed")
        job = self._submit([sys.executable, "-c", _TORCH], gpus=1)
        _await(job, lambda: job.state == "succeeded", "torch")
        self._torch_works = True
        return f"{job.logs().splitlines()[-1]} computes on the GPU"

    def _mlsched(self, command: str) -> None:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "mlsched", *command.split()],
            env=os.environ | {"MLSCHED_URL": self._url},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise _Failed(f"`{command}`: {' '.join(done.stderr.splitlines()[-3:])[:600]}")

    def _serving(self) -> str:
        if not (self._torch_works and find_spec("uvicorn")):
            raise _Skipped("it needs the extra `all`, with a torch that uses the GPU")
        self._mlsched("serve ncf --cpus 1 --gpus 1 --threshold 1 --slo 10s --timeout 120s --cwd /")
        self._mlsched("load ncf --duration 2s")
        return "a model answered queries from the GPU"

    def _nccl(self) -> str:
        if not self._torch_works or len(self._gpus) < 2:
            raise _Skipped("it needs torch and two idle GPUs")
        job = self._submit([sys.executable, "-c", _ALL_REDUCE], gpus=1, workers=2)
        _await(job, lambda: job.state == "succeeded", "an all-reduce")
        return "two workers summed a tensor"
