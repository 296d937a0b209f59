"""`hold`, `pause`, `release`, `update` and `rerun`."""

from argparse import Namespace
from collections.abc import Mapping

from mlsched.api import updates
from mlsched.api.reruns import RERUN_OPTIONS, Rerun
from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.cli.jobs.options import add_option
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import clock, print_json, say
from mlsched.model import wording
from mlsched.model.job import Job, State


def hold(parser: Parser) -> int:
    return _amend(_read(parser), {"held": True})


def pause(parser: Parser) -> int:
    arguments = _read(parser)
    session = Session(arguments.url)
    jobs = updates.pause(session, arguments.ids)
    if not _report(session, jobs, arguments.json):
        return 0
    problems = [updates.why_not_paused(each) for job in jobs for each in session.expand(job)]
    for job in jobs:
        if job.spec.expands or not job.holds_devices:
            say(f"{job.id} {_outcome(session, job, True)}")
    for problem in filter(None, problems):
        say(problem)
    return int(any(problems))


def release(parser: Parser) -> int:
    return _amend(_read(parser), {"held": False})


def update(parser: Parser) -> int:
    parser.add_argument("--urgency", metavar="1..10", help="the new urgency; 10 is the highest")
    parser.add_argument(
        "--deadline", metavar="WHEN", help="the new deadline: a duration, a time, or `none`"
    )
    parser.add_argument(
        "--time",
        metavar="DURATION",
        help="the new time limit; `+1h` extends it, and `none` lifts it",
    )
    arguments = _read(parser)
    return _amend(arguments, updates.changes(arguments.urgency, arguments.deadline, arguments.time))


def _read(parser: Parser) -> Namespace:
    parser.add_argument("ids", nargs="+", metavar="ID", help="jobs or arrays")
    return parser.read()


def _report(session: Session, jobs: list[Job], as_json: bool) -> bool:
    """Print the jobs if asked to, and return whether the change has been made."""
    cluster = session.overview()
    if as_json:
        print_json([job_view(each, cluster) for job in jobs for each in session.expand(job)])
    if not cluster.scheduler_running:
        say("the scheduler is not running; the change is stored, and waits for it")
    return cluster.scheduler_running


def _amend(arguments: Namespace, fields: Mapping[str, object]) -> int:
    session = Session(arguments.url)
    jobs = updates.amend(session, arguments.ids, fields)
    if not _report(session, jobs, arguments.json):
        return 0
    for job in jobs:
        say(f"{job.id} {_outcome(session, job, 'held' in fields)}")
    return int(bool(fields.get("held")) and any(not (j.held or j.spec.expands) for j in jobs))


def _outcome(session: Session, job: Job, is_about_holding: bool) -> str:
    jobs = [each for each in session.expand(job) if not each.state.finished] or [job]
    if not is_about_holding:
        spec = jobs[0].spec
        due = f"is due {clock(spec.deadline_at)}" if spec.deadline_at else "has no deadline"
        limit = (
            f"at most {wording.duration(spec.time_seconds)}" if spec.time_seconds else "any time"
        )
        return f"has urgency {spec.urgency}, {due}, and may run for {limit}"
    if job.spec.expands:
        return f"has {wording.count(sum(each.held for each in jobs), 'job')} held: {job.message}"
    if job.held and job.state.is_waiting:
        return f"is suspended until `mlsched release {job.id}`" if job.attempt else "is held"
    if job.state is State.SUSPENDED:
        return "will go on when its hardware is free"
    return f"is {job.state}, and not held"


def rerun(parser: Parser) -> None:
    parser.add_argument("--all", action="store_true", help="rerun an array's successful jobs too")
    parser.add_argument("--resume", action="store_true", help="resume from the job's checkpoints")
    for name in RERUN_OPTIONS:
        add_option(parser, name)
    arguments = _read(parser)
    session, new = Session(arguments.url), []
    options = {name: getattr(arguments, name) for name in RERUN_OPTIONS}
    plan = Rerun(session, options, everything=arguments.all, resume=arguments.resume, tell=say)
    earlier = [session.load(given) for given in arguments.ids]
    for job, again in plan.submit(earlier):
        new.append(again)
        part = f"{wording.count(again.spec.job_count, 'job')} of " if job.spec.expands else ""
        after = f", after {', '.join(again.spec.after[:10])}" if again.spec.after else ""
        verb = "resumes" if arguments.resume else "repeats"
        say(f"queued {again.id} ({again.spec.name}), which {verb} {part}{job.id}{after}")
        if not arguments.json:
            print(again.id, flush=True)
    if arguments.json:
        print_json([job_view(session.load(job.id), session.overview()) for job in new])
