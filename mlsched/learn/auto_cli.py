"""`policy train auto`."""

import shlex
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from mlsched.api import admin
from mlsched.api.session import Session
from mlsched.cli.files import replacing
from mlsched.cli.terminal import UNANSWERED, print_json, print_table, progress_bar, say
from mlsched.errors import BadInput
from mlsched.learn.auto_search import STEPS, AutoSearch
from mlsched.learn.candidate import FEWEST_JOBS, Candidate
from mlsched.learn.controller import past_jobs
from mlsched.local.config import parse_overrides
from mlsched.model import events, wording
from mlsched.scheduling.policies import tuning
from mlsched.sim.export import write_history
from mlsched.sim.machines import choose_machines
from mlsched.sim.readers import read_trace
from mlsched.sim.trace import Trace
from mlsched.sim.workloads import dl2, mlfs
from mlsched.spec.documents import read_model


def _history(session: Session) -> Trace:
    cluster, jobs = session.overview(), past_jobs(session)
    if len(jobs) < FEWEST_JOBS:
        raise BadInput(f"{len(jobs)} jobs have finished, and training needs {FEWEST_JOBS}")
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "history")).open("w", encoding="utf-8", newline="") as file:
            nodes = (node.spec for node in cluster.nodes.values())
            write_history(file, jobs, nodes, cluster.settings, session.family)
        return read_trace(path, None)


def _trace(arguments: Namespace) -> Trace:
    if arguments.workload == "dl2":
        return dl2.generate(arguments.jobs, arguments.seed, arguments.profiles)
    if arguments.workload:
        return mlfs.generate(arguments.jobs, arguments.seed, arguments.profiles)
    return read_trace(arguments.trace, arguments.profiles, arguments.cluster)


def train(arguments: Namespace) -> None:
    """Without a trace or a workload, learn from the cluster's past, and adopt what wins."""
    if arguments.teacher or arguments.resume or arguments.plot or arguments.iterations is not None:
        raise BadInput("--teacher, --iterations, --plot and --resume are for learned policies")
    session = None if arguments.trace or arguments.workload else Session(arguments.url)
    model, choices, in_use = read_model(arguments.model) if arguments.model else b"", 0, None
    if session:
        session.require_admin("mlsched policy train auto")
        choices, in_use = admin.policy_choices(session), session.overview().settings.policy
        model = model or (admin.chosen_weights(session) if in_use == "auto" else b"")
    trace = _history(session) if session else _trace(arguments)
    trace.jobs = sorted(trace.jobs, key=lambda job: job.submitted_at)[-(arguments.jobs or 0) :]
    search = AutoSearch(
        trace,
        choose_machines(trace, arguments.cluster),
        tuning.parse(model or b"", str(arguments.model)),
        parse_overrides(arguments.set),
        arguments.round,
        arguments.restart_cost,
    )
    say(f"tuning auto on {wording.count(len(trace.jobs), 'job')}; the last third is held out")
    with ExitStack() as stack:
        out = stack.enter_context(replacing(arguments.out))
        show = stack.enter_context(progress_bar("auto", STEPS))
        candidate = search.run(progress=lambda step, best: show(step))
        out.buffer.write(candidate.weights if candidate.wins else tuning.dump(search.current))
    # A result for other hardware or settings says nothing about this cluster.
    adopts = candidate.wins and in_use == "auto" and not (arguments.cluster or arguments.set)
    if session and adopts:
        if not admin.send(session, events.PolicyChosen("auto", candidate.weights, choices)):
            say(UNANSWERED)
        adopts = admin.chosen_weights(session) == candidate.weights
    _report(candidate, search.current, adopts, arguments)


def _report(
    candidate: Candidate, current: tuning.Tuning, is_adopted: bool, arguments: Namespace
) -> None:
    found = tuning.parse(candidate.weights, "the candidate")
    scores = {"current": candidate.incumbent_score, "tuned": candidate.score}
    if found == current:
        say("no other settings did better on the earlier jobs, so nothing changes")
    else:
        say(f"with {tuning.describe(found)}, {candidate.verdict}")
    if is_adopted:
        say("the cluster now uses these settings; `mlsched policy use auto` goes back")
    elif candidate.wins:
        say(f"to use them: mlsched policy use auto --model {shlex.quote(str(arguments.out))}")
    if arguments.json:
        held_out = [{"policy": name, **score._asdict()} for name, score in scores.items()]
        outcome = {"settings": found, "won": candidate.wins, "adopted": is_adopted}
        print_json({"file": str(arguments.out.absolute()), "held_out": held_out, **outcome})
    else:
        rows = (
            (name, wording.duration(s.avg_jct), wording.duration(s.max_wait))
            for name, s in scores.items()
        )
        print_table(("ON HELD-OUT JOBS", "MEAN JCT", "LONGEST WAIT"), rows)
