"""`submit` and `run`."""

import signal
import sys
from contextlib import nullcontext, suppress

from mlsched.cli import pty
from mlsched.cli.logs import print_log
from mlsched.cli.parser import Parser
from mlsched.cli.request import read_request
from mlsched.cli.terminal import clock, discard_output, print_json, say
from mlsched.client.session import Request, Session
from mlsched.client.views import job_view
from mlsched.core.reasons import describe_request
from mlsched.errors import Unreachable
from mlsched.model import metrics, wording
from mlsched.model.job import Job, State
from mlsched.model.node import NodeState


def submit(parser: Parser) -> None:
    arguments, session, request = read_request(parser)
    job = _submit(session, request)
    if arguments.json:
        print_json(job_view(session.load(job.id), session.overview()))
    else:
        print(job.id)


def run(parser: Parser) -> int:
    parser.add_argument(
        "--pty", action="store_true", help="give it this terminal, for a shell or a debugger"
    )
    arguments, session, request = read_request(parser)
    # Nobody could type into it again, so a job with a terminal ends with that.
    endings = {signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * arguments.pty}
    for number in endings - {signal.SIGINT}:
        signal.signal(number, signal.default_int_handler)
    # Held back until the job has an id, so that Ctrl-C never leaves one behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    job = _submit(session, request)
    stream = sys.stderr if arguments.json else sys.stdout
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, endings)
        with pty.attached(session, job.id) if arguments.pty else nullcontext():
            raw = arguments.pty or not stream.isatty()
            print_log(session, job.id, stream, follow=True, raw=raw)
    except (KeyboardInterrupt, OSError) as interruption:
        has_hung_up = arguments.pty and not isinstance(interruption, Unreachable)
        if not (has_hung_up or isinstance(interruption, KeyboardInterrupt | BrokenPipeError)):
            raise
        session.cancel(session.load(job.id))
        with suppress(OSError):
            say(f"cancelling {job.id}")
        session.wait([job.id], 30 if session.overview().scheduler_running else 0)
        if not isinstance(interruption, BrokenPipeError):
            raise
        discard_output()
        return 128 + signal.SIGPIPE
    job = session.load(job.id)
    if job.reason or job.spec.expands:
        say(f"{job.id} {job.state}: {job.message or job.reason}")
    if arguments.json:
        print_json(job_view(job, session.overview()))
    return 0 if job.state is State.SUCCEEDED else job.exit_code or 1


def _submit(session: Session, request: Request) -> Job:
    job, is_new = session.submit(request)
    if not is_new:
        say(f"{job.id} has this key already, and is {job.state}; nothing new was queued")
        return job
    spec, cluster = job.spec, session.overview(max_age_seconds=10)
    rules = {
        "converged": f"stops when {spec.metric} has converged",
        "target": f"stops at {spec.metric} {'<=' if spec.mode == 'min' else '>='} {spec.target}",
        "halving": f"stops at a rung unless its {spec.metric} is in the best third",
    }
    array = spec.expands
    asked = [
        array and f"{wording.count(spec.job_count, 'job')}, each with {describe_request(spec)}",
        not array and describe_request(spec),
        array and array.limit and f"at most {array.limit} at once",
        spec.hold and "held",
        spec.time_seconds and f"at most {wording.duration(spec.time_seconds)}",
        spec.deadline_at and f"due {clock(spec.deadline_at)}",
        spec.urgency != 5 and f"urgency {spec.urgency}",
        spec.batch_range and "batches of {} to {}".format(*spec.batch_range),
        spec.after and f"after {', '.join(spec.after[:10])}",
        spec.launcher and f"launched by {spec.launcher}",
        spec.preemptible and "preemptible",
        spec.retries and f"up to {spec.retries + 1} attempts",
        rules.get(spec.stop),
        spec.under_load and f"under overload {rules[spec.under_load]}",
    ]
    say(f"queued {job.id} ({spec.name}): {', '.join(str(part) for part in asked if part)}")
    if array and array.names:
        say(f"compare them with: mlsched leaderboard {job.id}")
    if spec.tree:
        say(f"outputs land in its snapshot on the node: see `workdir` in `mlsched show {job.id}`")
    if "mode" not in request.options and not metrics.natural_mode(spec.metric):
        say(f"a lower {spec.metric} is taken to be better; if not, submit with --mode max")
    if spec.target is not None and "target" not in (spec.stop, spec.under_load):
        say("--target stops the job only together with --stop target or --under-load target")
    if spec.tolerance and cluster.settings.placement != "sns":
        say("--tolerance has no effect, as the cluster's placement is not sns")
    if not any(node.state is NodeState.UP for node in cluster.nodes.values()):
        say("no node is up yet; the job waits for one")
    if not cluster.scheduler_running:
        say("the scheduler is not running; the job is stored, and waits for it")
    return job
