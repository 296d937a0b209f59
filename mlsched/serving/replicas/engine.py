"""A plan's engine: it loads one replica, or several that share weights, and answers the gateway."""

import math
import os
import select
import signal
import socket
import sys
import time
from concurrent.futures import Executor
from contextlib import suppress

import msgspec
import structlog
import torch

from mlsched.daemon import logs
from mlsched.errors import BadInput, Unreachable
from mlsched.serving import wire
from mlsched.serving.deployment import EngineSpec
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.engine import sources
from mlsched.serving.engine.order import Order
from mlsched.serving.engine.sources import cause, describe
from mlsched.serving.merging.merger import Merged
from mlsched.serving.replicas import handshake
from mlsched.serving.service import read_config

log = structlog.get_logger()


def _load(spec: EngineSpec, device: str, memory_percent: float) -> Merged:
    sources.check_device(device)
    models = (sources.load(Order(each.source, device)) for each in spec.models)
    merged = Merged(models, [each.batch for each in spec.models])
    if device != "cpu":  # only now, as the share counts common weights once
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(memory_percent / 100, device)
    if len(spec.models) > 1:
        log.info(
            "merged",
            models=[each.name for each in spec.models],
            weights_mib=round(merged.bytes_held / 2**20, 1),
            apart_mib=round(merged.bytes_apart / 2**20, 1),
            shared_operators=merged.joint.shared_operators if merged.joint else 0,
            speedup=merged.speedup and round(merged.speedup, 2),
            joined=f"no: {merged.why_not_joined}" if merged.why_not_joined else "yes",
        )
    return merged


def _enter(url: str, spec: EngineSpec, merged: Merged) -> list[socket.socket]:
    """Connect each model. All are timed first, as the gateway sends work once one is admitted."""
    hellos = []
    for hosted, runner in zip(spec.models, merged.runners, strict=True):
        loaded = runner.loaded(hosted.batch * runner.signature.item_size)
        one = runner.signature.resized(runner.example, 1) if runner.signature.splits else None
        hello = wire.Joining(msgspec.to_builtins(hosted), loaded, os.getpid())
        hellos.append((hello, one or runner.example))
    gateway = Endpoint(url, certificate=read_config().service.certificate)
    return [handshake.enter(gateway, *hello) for hello in hellos]


def _serve(links: list[socket.socket], merged: Merged, hung_seconds: float) -> None:
    """Answer batches forever. Those that are ready together run joined; none waits for others."""
    while True:
        ready = select.select(links, [], [])[0]
        batches = {links.index(link): wire.receive(link) for link in ready}
        signal.alarm(math.ceil(hung_seconds))  # which ends this process
        began, joined = time.process_time(), None
        if merged.joint and len(batches) > 1:
            with suppress(Exception):  # on an error each runs alone, so only a bad query fails
                joined = merged.run_joined(batches, merged.joint)
        for model, inputs in batches.items():
            if joined:
                spent = (time.process_time() - began) / len(batches)
                wire.send(links[model], wire.Done(spent), joined[model])
            else:
                merged.runners[model].answer(links[model], inputs, time.process_time())
        signal.alarm(0)


def run(
    serving: Executor, descriptor: str, url: str, device: str, memory_percent: str, given: str
) -> int:
    """Load and serve. Once admitted, it writes to `descriptor` and works in `serving`'s thread."""
    logs.configure("engine")
    torch.set_num_threads(1)
    spec = msgspec.json.decode(given, type=EngineSpec)
    try:
        merged = _load(spec, device, float(memory_percent))
    except Exception as error:
        names = ", ".join(hosted.name for hosted in spec.models)
        print(f"cannot load {names}: {cause(error)}", file=sys.stderr)
        return BadInput.exit_status
    try:
        links = _enter(url, spec, merged)
        with open(int(descriptor), "wb") as sign:
            sign.write(b"admitted")
        hung_seconds = max(hosted.hung_seconds for hosted in spec.models)
        serving.submit(_serve, links, merged, hung_seconds).result()
    except OSError as error:
        log.warning("the gateway is away", url=url, cause=describe(error))
    return Unreachable.exit_status
