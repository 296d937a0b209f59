"""`demo`: real training on a throw-away cluster."""

import sys
import time
from importlib import resources
from typing import Any, NamedTuple

from mlsched.api import output
from mlsched.api.request import prepare
from mlsched.api.session import Session
from mlsched.cli.extras import need, need_linux
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.errors import MlschedError
from mlsched.local.throw_away import throw_away_cluster
from mlsched.local.up_options import UpOptions
from mlsched.model.job import Job, State


class _Training(NamedTuple):
    name: str
    epochs: int
    arguments: list[str]
    options: dict[str, object]


_JOBS = [
    _Training("svm", 500, ["--lr", "0.05"], {"preemptible": True}),
    _Training("mlp", 300, [], {"stop": "converged"}),
    _Training("resnet", 40, [], {"stop": "target", "target": 0.05}),
    _Training("lstm", 200, [], {"stop": "converged"}),
    _Training("alexnet", 30, [], {}),
]
#: These jobs last seconds, so the minimum run before a preemption is cut to match.
_OPTIONS = UpOptions(
    ("node-1", "node-2"), cpus=1, gpus=0, overrides=("min_run=3s", "min_run_startups=1")
)
_GIVE_UP_SECONDS = 900


def demo(parser: Parser) -> int:
    arguments = parser.read(url=False)
    need_linux()
    need("the demo", "torch", "sklearn", "rich")
    began = time.monotonic()
    say(f"starting two nodes of one core each, to train {len(_JOBS)} models on handwritten digits")
    with throw_away_cluster(_OPTIONS, say) as url:
        results = _train(Session(url))
    _summarise(results, time.monotonic() - began, arguments.json)
    return int(any(result["state"] != State.SUCCEEDED for result in results))


def _train(session: Session) -> list[dict[str, Any]]:
    from mlsched.cli.cluster.demo_view import LiveView

    examples = str(resources.files("mlsched_examples"))
    for name, epochs, arguments, options in _JOBS:
        command = [sys.executable, f"{name}.py", "--epochs", str(epochs), *arguments]
        common = {"name": name, "steps": epochs, "cwd": examples}
        session.submit(prepare(command, common | options))
    give_up = time.monotonic() + _GIVE_UP_SECONDS
    with LiveView() as view:
        while time.monotonic() < give_up:
            jobs = session.jobs(everything=True)
            view.show(jobs)
            if all(job.state.finished for job in jobs):
                return [_result(session, job) for job in jobs]
            time.sleep(0.25)
    raise MlschedError(f"the demo's jobs did not finish within {_GIVE_UP_SECONDS}s")


def _result(session: Session, job: Job) -> dict[str, Any]:
    if job.state is State.FAILED:
        for line in (
            f"{job.spec.name} failed: {job.message}",
            *output.last_lines(session, job),
        ):
            say(line)
    points = output.read_metrics(session, job, say)
    return {
        "name": job.spec.name,
        "state": job.state.value,
        "reason": job.reason and job.reason.value,
        "accuracy": points[-1].get("val_acc") if points else None,
        "epochs": int(job.progress.step or 0),
        "epochs_planned": job.spec.steps,
        "preemptions": max(0, len(job.attempts) - 1),
    }


def _summarise(results: list[dict[str, Any]], seconds: float, as_json: bool) -> None:
    early = [
        result for result in results if result["state"] == State.SUCCEEDED and result["reason"]
    ]
    totals = {
        "preemptions": sum(result["preemptions"] for result in results),
        "early_stops": len(early),
        "epochs_saved": sum(result["epochs_planned"] - result["epochs"] for result in early),
        "epochs_planned": sum(result["epochs_planned"] for result in results),
        "seconds": round(seconds),
    }
    if as_json:
        print_json({"jobs": results, **totals})
        return
    rows = (
        (
            result["name"],
            result["state"],
            result["accuracy"] and f"{result['accuracy']:.1%}",
            f"{result['epochs']} of {result['epochs_planned']}",
            result["reason"],
            result["preemptions"],
        )
        for result in results
    )
    print()
    print_table(("MODEL", "STATE", "ACCURACY", "EPOCHS", "EARLY STOP", "PREEMPTIONS"), rows)
    print(
        "\nEarly stops: {early_stops}. Epochs saved: {epochs_saved} of {epochs_planned}. "
        "Preemptions: {preemptions}. Time: {seconds}s.".format(**totals)
    )
