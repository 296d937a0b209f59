"""The `tune` command, which finds a service's best backend, batch size and GPU threshold."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mlsched.api.session import Session
from mlsched.cli.files import Panel, check_plot, replacing, save_lines
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.errors import BadInput
from mlsched.local.waiting import wait_until
from mlsched.model import values
from mlsched.model.job import Job
from mlsched.serving.batcher import NEVER, Setting
from mlsched.serving.cli import tune_backend
from mlsched.serving.cli.load import add_service_and_sizes, connect
from mlsched.serving.service import Tuning, as_config, service_of
from mlsched.serving.tuning.live import LiveService
from mlsched.serving.tuning.search import Rig, Search, Worth
from mlsched.serving.tuning.simulation import FREE, SimulatedServer, read_profile
from mlsched.serving.tuning.sizes import Sizes

_BAR = 30
_APPLY_SECONDS = 10.0


def _read(parser: Parser) -> Namespace:
    add_service_and_sizes(parser)
    add, seconds = parser.add_argument, checked(values.positive_seconds)
    add("--duration", type=seconds, default=6.0, help="how long to try each setting (default 6s)")
    add("--plot", type=Path, metavar="FILE.png|svg", help="draw throughput against each setting")
    add("--dry-run", action="store_true", help="leave the service's setting as it is")
    text = "allow int8, if it changes outputs by at most this share of the largest"
    add("--tolerance", type=checked(values.between(1e-6, 1)), metavar="SHARE", help=text)
    add("--simulate", action="store_true", help="measure its costs, and tune a simulation")
    add("--cpus", type=checked(values.whole(1, 1024)), metavar="N", help="cores to simulate")
    text = "a GPU to simulate, as a table of size and latency_ms"
    add("--accelerator", type=Path, metavar="FILE", help=text)
    arguments = parser.read()
    if (arguments.cpus or arguments.accelerator) and not arguments.simulate:
        raise BadInput("--cpus and --accelerator describe a simulated machine, so add --simulate")
    if arguments.tolerance and (arguments.dry_run or arguments.simulate):
        raise BadInput("--tolerance changes the service, which --dry-run and --simulate do not")
    if not 0.1 <= arguments.duration <= 3600:
        raise BadInput("--duration is the time for each setting, from 100ms to 1h")
    if arguments.plot:
        check_plot(arguments.plot)
    return arguments


def _simulated(service: LiveService, sizes: Sizes, arguments: Namespace) -> Rig:
    status = service.status
    given = read_profile(arguments.accelerator) if arguments.accelerator else None
    say("measuring what queries of each size cost")
    costs = service.measure_costs(sizes)._replace(
        generator=FREE, accelerator=given or status.accelerator
    )
    cores, accelerators = arguments.cpus or status.cores, 1 if given else status.accelerators
    machine = SimulatedServer(
        costs, status.slo_seconds, cores, accelerators, status.signature.splits
    )
    return machine.rig(sizes, status.max_size)


def tune(parser: Parser) -> int:
    arguments = _read(parser)
    session = Session(arguments.url)
    job, service = connect(session, arguments)
    if (asked := service_of(job.spec)) and asked.deployment:
        raise BadInput(f"{job.id} is a plan, which chooses its models' batch sizes itself")
    applies = not (arguments.dry_run or arguments.simulate)
    session.require_own(job, "tune it")
    sizes, origin = service.sizes(arguments.sizes)
    with ExitStack() as stack:
        plot = arguments.plot and stack.enter_context(replacing(arguments.plot))
        target = _ms(service.status.slo_seconds)
        say(f"tuning {job.spec.name} for a p95 within {target}; sizes: {origin}")
        if applies:
            tune_backend.choose(session, job, service, int(np.median(sizes)), arguments.tolerance)
        if arguments.simulate:
            rig = _simulated(service, sizes, arguments)
        else:
            rig = service.rig(sizes, arguments.duration)
        search = Search(rig, _say)
        best = search.best(service.status.setting)
        view = _view(rig, search, best, arguments.simulate, service.status.backend)
        if applies and view["reachable"]:
            view["applied"] = _apply(session, job, service, best)
        if plot:
            save_lines(plot.buffer, arguments.plot, _panels(search.measured, best), log_x=True)
    if arguments.json:
        print_json(view)
    else:
        _print(view)
    say(_verdict(view))
    return 0 if view["reachable"] else 1


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def _fields(setting: Setting) -> dict[str, Any]:
    threshold = None if setting.threshold == NEVER else setting.threshold
    return {"batch_size": setting.batch, "threshold": threshold}


def _words(fields: dict[str, Any]) -> str:
    threshold = f", threshold {fields['threshold']}" if fields["threshold"] else ""
    return f"batch size {fields['batch_size']}{threshold}"


def _say(setting: Setting, worth: Worth) -> None:
    found = f"{worth.rate:.0f} a second" if worth.rate else "misses the target at any rate"
    say(f"  {_words(_fields(setting))}: {found}")


def _view(rig: Rig, search: Search, best: Setting, simulated: bool, backend: str) -> dict[str, Any]:
    rate, result = search.confirm(best) or (0.0, None)
    return _fields(best) | {
        "backend": backend,
        "reachable": result is not None,
        "rate": rate,
        "p95_ms": result and 1000 * result.percentile(95),
        "slo_ms": 1000 * rig.slo_seconds,
        "nearest_slo_ms": 1000 * min(worth.alone_seconds for worth in search.measured.values()),
        "cores": rig.cores,
        "throughput": search.measured[best].rate,
        "static_batch_size": rig.static.batch,
        "static_throughput": search.measured[rig.static].rate,
        "settings": [
            _fields(setting) | {"throughput": worth.rate}
            for setting, worth in sorted(search.measured.items(), key=lambda pair: pair[0][::-1])
        ],
        "simulated": simulated,
        "applied": False,
    }


def _apply(session: Session, job: Job, service: LiveService, best: Setting) -> bool:
    """Store the setting in the job, so it outlasts restarts. Returns whether it took effect."""
    threshold = best.threshold if service.status.accelerators else None
    session.configure(job.id, as_config(tuning=Tuning(best.batch, threshold)))
    if not (arrived := wait_until(lambda: service.read_status().setting == best, _APPLY_SECONDS)):
        say("the setting is stored, and takes effect once the scheduler passes it on")
    return arrived


def _verdict(view: dict[str, Any]) -> str:
    target, nearest = _ms(view["slo_ms"] / 1000), _ms(view["nearest_slo_ms"] / 1000)
    if not view["reachable"] and view["nearest_slo_ms"] <= view["slo_ms"]:
        return (
            f"the target of {target} cannot be met steadily: queries one at a time had a p95 of "
            f"{nearest}, but no longer run held it. Other work may be taking the cores. "
            "The batch size stays"
        )
    if not view["reachable"]:
        return (
            f"the target of {target} cannot be met: no setting held it at any rate, and with "
            f"queries one at a time the best p95 was {nearest}. The batch size stays"
        )
    state = "simulated" if view["simulated"] else "applied" if view["applied"] else "not applied"
    return (
        f"{_words(view)} ({state}) on {view['backend']} holds {target} at {view['rate']:.0f} "
        f"queries a second, with a p95 of {_ms(view['p95_ms'] / 1000)}"
    )


def _print(view: dict[str, Any]) -> None:
    top = max(each["throughput"] for each in view["settings"]) or 1
    notes = {(view["static_batch_size"], None): "static"}
    notes |= {(view["batch_size"], view["threshold"]): "best"} if view["reachable"] else {}
    rows = (
        (
            batch,
            threshold,
            round(rate),
            "#" * round(_BAR * rate / top),
            notes.get((batch, threshold), ""),
        )
        for batch, threshold, rate in (each.values() for each in view["settings"])
    )
    print_table(("BATCH SIZE", "THRESHOLD", "QUERIES/S", "", ""), rows)


def _panels(measured: dict[Setting, Worth], best: Setting) -> list[Panel]:
    label, ordered = "queries a second within the target", sorted(measured.items())
    by_batch = {
        "on cores alone" if threshold == NEVER else f"threshold {threshold}": [
            (each.batch, worth.rate) for each, worth in ordered if each.threshold == threshold
        ]
        for threshold in (NEVER, best.threshold)
    }
    by_threshold: dict[str, list[tuple[float, float]]] = {}
    for each, worth in ordered:
        if each.threshold != NEVER:
            line = by_threshold.setdefault(f"batch size {each.batch}", [])
            line.append((each.threshold, worth.rate))
    lines = {name: points for name, points in by_threshold.items() if len(points) > 1}
    return [("batch size", label, by_batch), *([("threshold", label, lines)] if lines else [])]
