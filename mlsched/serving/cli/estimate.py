"""The `estimate` and `calibrate` commands."""

import re
import sys
from contextlib import redirect_stdout
from typing import Any

import msgspec

from mlsched.cli.extras import need_estimator
from mlsched.cli.files import replacing
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, progress_bar, say
from mlsched.errors import BadInput
from mlsched.local.home import Home
from mlsched.model import values, wording
from mlsched.serving.catalogue import BUILT_IN, MAX_SIZE, parse_source
from mlsched.serving.engine.order import Order
from mlsched.serving.estimating import devices
from mlsched.serving.estimating.estimator import Estimate
from mlsched.serving.latency import doublings
from mlsched.serving.packing import is_core

_MOST_BATCH_SIZES = 100


def _batches(value: object) -> list[int]:
    sizes = set(map(values.whole(1, MAX_SIZE), re.split(r"[,;\s]+", str(value).strip())))
    if len(sizes) > _MOST_BATCH_SIZES:
        raise ValueError(f"expected at most {_MOST_BATCH_SIZES} sizes")
    return sorted(sizes)


def _row(batch: int, found: Estimate) -> dict[str, Any]:
    return {
        "batch": batch,
        "latency_ms": 1000 * found.latency_seconds(),
        "error": found.error,
        "critical_path_ms": 1000 * found.critical_path_seconds,
        "compute": found.compute,
        "peak_memory_mib": found.peak_bytes / 2**20,
    }


def estimate(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help=f"hf:ORG/MODEL, FILE.pt2, FILE.py:FUNCTION or {', '.join(BUILT_IN)}",
    )
    add("--device", default="cpu", metavar="NAME", help="the device (default: cpu, one core)")
    text = "batch sizes (default: 1, 2, 4 up to 128)"
    add("--batch", type=checked(_batches), metavar="N,N,...", help=text)
    arguments = parser.read(url=False)
    parse_source(arguments.model)  # before the slow imports
    device = devices.find(arguments.device, {})
    need_estimator("estimating")
    from mlsched.serving.engine import sources
    from mlsched.serving.estimating.subject import Subject

    with redirect_stdout(sys.stderr):
        subject = Subject(sources.load(Order(arguments.model)))
        found = {b: subject.estimate(b, device) for b in arguments.batch or doublings(128)}
    rows, first = [_row(*each) for each in found.items()], next(iter(found.values()))
    method = "calibrated" if device.regressors else "roofline"
    if not device.regressors:
        say(f"{device.name} was never calibrated, so this is a roofline; see `mlsched calibrate`")
    if first.unknown:
        say(f"unknown operators, which widen the error: {', '.join(first.unknown)}")
    if size := subject.fixed_items:
        say(f"it was exported for just {wording.count(size, 'item')}, and is served in such calls")
    if arguments.json:
        about = {"model": arguments.model, "device": device.name, "method": method}
        weights = {"weights_mib": first.weight_bytes / 2**20, "unknown_operators": first.unknown}
        print_json(about | weights | {"estimates": rows})
        return
    header = "BATCH", "LATENCY_MS", "ERROR", "CRITICAL_PATH_MS", "COMPUTE", "PEAK_MEMORY_MIB"
    percents = (
        {"error": f"{row['error']:.0%}", "compute": f"{row['compute']:.0f}%"} for row in rows
    )
    table = ([*(row | shown).values(), method] for row, shown in zip(rows, percents, strict=True))
    print_table([*header, "METHOD"], table)


def _device(value: object) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", word := str(value).strip().lower()):
        raise ValueError("expected cpu, cuda or cuda:N")
    return word


def calibrate(parser: Parser) -> None:
    add, duration = parser.add_argument, checked(values.positive_seconds)
    add("--device", type=checked(_device), default="cpu", help="cpu (default), cuda or cuda:N")
    text = "its name in plan files (default: cpu, or the GPU's)"
    add("--name", type=checked(values.text(64)), help=text)
    add("--duration", type=duration, default=60.0, help="how long to measure (default 60s)")
    arguments = parser.read(url=False)
    need_estimator("calibrating")
    from mlsched.serving.engine.sources import check_device
    from mlsched.serving.estimating import calibration

    check_device(arguments.device)
    name = arguments.name or calibration.name_of(arguments.device)
    if is_core(name) != (arguments.device == "cpu"):
        raise BadInput("--name has the word cpu or core in it for a CPU, and not for a GPU")
    Home.find().create()
    devices.folder().mkdir(exist_ok=True)
    say(f"timing operators on {name} for {wording.duration(arguments.duration)}; keep it quiet")
    with replacing(path := devices.path_of(name)) as file, progress_bar(name, 100) as show:
        device = calibration.calibrate(
            arguments.device, name, arguments.duration, lambda done: show(int(100 * done))
        )
        file.write(msgspec.json.encode(device).decode())
    operators = [
        {"family": family, "samples": len(regressor.weights), "error": regressor.error}
        for family, regressor in device.regressors.items()
    ]
    say(f"saved as {path}")
    if arguments.json:
        print_json({"device": name, "file": str(path), "operators": operators})
    else:
        rows = ((o["family"], o["samples"], f"{o['error']:.0%}") for o in operators)
        print_table(("OPERATORS", "SAMPLES", "ERROR"), rows)
