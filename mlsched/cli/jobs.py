"""`status`, `wait` and `cancel`."""

from collections.abc import Sequence

from mlsched.cli.job_table import HEADER, job_rows
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.client.session import Session
from mlsched.client.views import job_view
from mlsched.model import values
from mlsched.model.job import Job, State
from mlsched.store import records
from mlsched.store.brief import Brief, whole


def _print_jobs(session: Session, jobs: Sequence[Job | Brief], as_json: bool) -> None:
    cluster = session.overview()
    if as_json:
        print_json([job_view(whole(job), cluster) for job in jobs])
    elif jobs:
        print_table(HEADER, job_rows(jobs, cluster))
    else:
        say("no jobs; queue one with: mlsched submit -- python train.py")
    if not cluster.scheduler_running:
        say("the scheduler is not running, so these states may be out of date")
    if cluster.policy_error:
        say(f"the policy failed: {cluster.policy_error}")


def status(parser: Parser) -> None:
    parser.add_argument("--all", action="store_true", help="the whole history too")
    arguments = parser.read()
    session = Session(arguments.url)
    read = records.read_jobs if arguments.json else records.list_jobs
    jobs = read(session.connection, session.user, arguments.all)
    _print_jobs(session, jobs, arguments.json)


def wait(parser: Parser) -> int:
    parser.add_argument("ids", nargs="+", metavar="ID")
    parser.add_argument(
        "--timeout",
        type=checked(values.seconds),
        metavar="DURATION",
        help="give up after this long",
    )
    arguments = parser.read()
    session = Session(arguments.url)
    jobs = session.wait(arguments.ids, arguments.timeout)
    _print_jobs(session, jobs, arguments.json)
    if unfinished := [job.id for job in jobs if not job.state.finished]:
        say(f"timed out waiting for {', '.join(unfinished[:20])}{', ...' * (len(unfinished) > 20)}")
    return int(any(job.state is not State.SUCCEEDED for job in jobs))


def cancel(parser: Parser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID")
    arguments = parser.read()
    session = Session(arguments.url)
    # One id that is unknown, or someone else's, cancels nothing.
    before = [session.require_own(session.load(given), "cancel it") for given in arguments.ids]
    # Queued ones first, or they would start in the place of the running ones.
    after = {
        job.id: session.cancel(job)
        for job in sorted(before, key=lambda job: job.state is not State.QUEUED)
    }
    for job in before:
        say(
            f"{job.id} had finished already: {job.state}"
            if job.state.finished
            else f"{job.id} {after[job.id].state}"
        )
    if arguments.json:
        cluster = session.overview()
        print_json(
            [job_view(each, cluster) for job in before for each in session.expand(after[job.id])]
        )
