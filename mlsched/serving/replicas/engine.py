"""One replica, or those of several models that are kin: loading, and answering the gateway."""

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
from mlsched.serving.catalogue import parse_source
from mlsched.serving.deployment import EngineSpec
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.engine import sources
from mlsched.serving.engine.answers import answer
from mlsched.serving.engine.failures import cause, describe
from mlsched.serving.merging.merger import Merged
from mlsched.serving.replicas import handshake
from mlsched.serving.service import read_config

log = structlog.get_logger()


def _load(order: EngineSpec, device: str, memory_percent: float) -> Merged:
    sources.check_device(device)
    if device != "cpu":
        torch.cuda.set_per_process_memory_fraction(memory_percent / 100, device)
    models = [sources.load(parse_source(each.source), None, device) for each in order.models]
    merged = Merged(models, [each.batch for each in order.models])
    if len(models) > 1:
        log.info(
            "merged",
            models=[each.name for each in order.models],
            weights_mib=round(merged.bytes_held / 2**20, 1),
            apart_mib=round(merged.bytes_apart / 2**20, 1),
            shared_operators=merged.joint.shared_operators if merged.joint else 0,
            speedup=merged.speedup and round(merged.speedup, 2),
            joined=f"no: {merged.why_not_joined}" if merged.why_not_joined else "yes",
        )
    return merged


def _enter(url: str, order: EngineSpec, merged: Merged) -> list[socket.socket]:
    """All are timed first, since the gateway sends work from the moment that one is in."""
    hellos = []
    for hosted, runner in zip(order.models, merged.runners, strict=True):
        loaded = wire.Loaded(runner.signature, runner.measure(hosted.batch, runner.own_clock))
        one = runner.signature.resized(runner.example, 1) if runner.signature.splits else None
        hellos.append((wire.Joining(hosted, loaded, os.getpid()), one or runner.example))
    gateway = Endpoint(url, certificate=read_config().service.certificate)
    return [handshake.enter(gateway, *hello) for hello in hellos]


def _serve(links: list[socket.socket], merged: Merged, hung_seconds: float) -> None:
    """Whatever batches are waiting run together. None waits for company."""
    while True:
        ready = select.select(links, [], [])[0]
        batches = {links.index(link): wire.receive(link)[1] for link in ready}
        signal.alarm(math.ceil(hung_seconds))  # which ends this process
        began, joined = time.process_time(), None
        if merged.joint and len(batches) > 1:
            with suppress(Exception):  # apart, a bad query fails alone
                joined = merged.run_joined(batches, merged.joint)
        for model, inputs in batches.items():
            if joined:
                spent = (time.process_time() - began) / len(batches)
                wire.send(links[model], wire.Done(spent), joined[model])
            else:
                answer(links[model], merged.runners[model], inputs, time.process_time())
        signal.alarm(0)


def run(
    serving: Executor, descriptor: str, url: str, device: str, memory_percent: str, given: str
) -> int:
    """It writes to `descriptor` once it is admitted, and from then on works in `serving`."""
    logs.configure("engine")
    torch.set_num_threads(1)
    order = msgspec.json.decode(given, type=EngineSpec)
    try:
        merged = _load(order, device, float(memory_percent))
    except Exception as error:
        names = ", ".join(hosted.name for hosted in order.models)
        print(f"cannot load {names}: {cause(error)}", file=sys.stderr)
        return BadInput.exit_status
    try:
        links = _enter(url, order, merged)
        with open(int(descriptor), "wb") as sign:
            sign.write(b"admitted")
        hung_seconds = max(hosted.hung_seconds for hosted in order.models)
        serving.submit(_serve, links, merged, hung_seconds).result()
    except OSError as error:
        log.warning("the gateway is away", url=url, cause=describe(error))
    return Unreachable.exit_status
