"""The job that retrains a cluster's policy. It runs in a folder with the history and any model.

python -m mlsched.learn.retrain POLICY INCUMBENT ITERATIONS
"""

import sys
from contextlib import closing
from pathlib import Path

import msgspec

import mlsched
from mlsched.errors import MlschedError
from mlsched.learn import weights
from mlsched.learn.auto_search import AutoSearch
from mlsched.learn.candidate import HISTORY, MARK, MODEL, Candidate
from mlsched.learn.episodes import EpisodeSource
from mlsched.registry import POLICIES
from mlsched.scheduling.policies import tuning
from mlsched.sim.machines import choose_machines
from mlsched.sim.readers import read_trace


def tune_auto(incumbent: str) -> Candidate:
    own, trace = Path(MODEL), read_trace(Path(HISTORY), None)
    current = tuning.parse(own.read_bytes(), MODEL) if incumbent == "auto" and own.exists() else {}
    search = AutoSearch(trace, choose_machines(trace, None), current)
    return search.run(incumbent, lambda step, best: mlsched.report(step=step, jct=best.avg_jct))


def retrain(policy: str, incumbent: str, iterations: int) -> Candidate:
    if policy == "auto":
        return tune_auto(incumbent)
    from mlsched.learn.training import Training, usual_teacher  # it needs torch

    kind, current = POLICIES[policy].model_kind or "", POLICIES[incumbent].model_kind
    model = None
    if current:
        own = Path(MODEL)
        model = weights.load(own, current) if own.exists() else weights.shipped(current)
    teacher = usual_teacher(kind, incumbent)
    start = model if current == kind else None
    with closing(
        Training(kind, EpisodeSource(trace=Path(HISTORY)), teacher, iterations, start)
    ) as run:
        run.run(lambda done: mlsched.report(step=done, jct=run.curve[-1].avg_jct))
        new, old = run.score("held-out", policy, run.best), run.score("held-out", incumbent, model)
    command = f"retrained on the cluster's history, from {incumbent}"
    return Candidate(policy, weights.dump(run.best, command), new, old)


if __name__ == "__main__":
    try:
        found = retrain(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    except MlschedError as error:
        sys.exit(f"mlsched: {error}")
    print(found.verdict, MARK + msgspec.json.encode(found).decode(), sep="\n")
