"""`submit`: queuing a job, and saying what was understood."""

from mlsched.api.request import Request
from mlsched.api.session import Session
from mlsched.cli.jobs.options import read_request
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import clock, print_json, say
from mlsched.model import metrics, wording
from mlsched.model.job import Job
from mlsched.registry import PROFILERS
from mlsched.scheduling.reasons import describe_request


def submit(parser: Parser) -> None:
    arguments, session, request = read_request(parser)
    job, _ = submit_and_say(session, request)
    if arguments.json:
        from mlsched.api.views import job_view

        print_json(job_view(session.load(job.id), session.overview()))
    else:
        print(job.id)


def submit_and_say(session: Session, request: Request) -> tuple[Job, bool]:
    job, is_new = session.submit(request)
    if not is_new:
        say(f"{job.id} has this key already, and is {job.state}; nothing new was queued")
        return job, False
    spec, cluster = job.spec, session.sample(max_age_seconds=10)
    rules = {
        "converged": f"stops when {spec.metric} has converged",
        "target": f"stops at {spec.metric} {'<=' if spec.mode == 'min' else '>='} {spec.target}",
        "halving": f"stops once its {spec.metric} is very unlikely to become the best",
    }
    array = spec.expands
    asked = [
        array and f"{wording.count(spec.job_count, 'job')}, each with {describe_request(spec)}",
        not array and describe_request(spec),
        array and array.limit and f"at most {array.limit} at once",
        spec.hold and "held",
        spec.time_seconds and f"at most {wording.duration(spec.time_seconds)}",
        spec.begin_at and f"not before {clock(spec.begin_at)}",
        spec.idle_timeout_seconds
        and f"gives way after {wording.duration(spec.idle_timeout_seconds)} idle",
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
    if spec.tolerance and cluster.settings.placement not in PROFILERS:
        say("--tolerance has no effect, as the cluster's placement is not sns")
    if not (cluster.any_node_up or session.overview(max_age_seconds=10).any_node_up):
        say("no node is up yet; the job waits for one")
    if not cluster.scheduler_running:
        say("the scheduler is not running; the job is stored, and waits for it")
    return job, True
