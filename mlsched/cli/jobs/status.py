"""`status`, `wait` and `cancel`."""

from argparse import Namespace
from collections.abc import Callable, Sequence

from mlsched.api.session import Session
from mlsched.api.views import Listing, job_view
from mlsched.cli.jobs.table import HEADER, job_rows
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.model import values
from mlsched.model.job import Job, State


def _print_jobs(session: Session, jobs: Sequence[Job] | Listing, as_json: bool) -> None:
    cluster = session.overview()
    if as_json and not isinstance(jobs, Listing):
        print_json([job_view(job, cluster) for job in jobs])
    elif rows := list(job_rows(jobs, cluster)):
        print_table(HEADER, rows)
    else:
        say("no jobs; queue one with: mlsched submit -- python train.py")
    if not cluster.scheduler_running:
        say("the scheduler is not running, so these states may be out of date")
    if cluster.policy_error:
        say(f"the policy failed: {cluster.policy_error}")


def _states(value: object) -> list[str]:
    return [values.choice(*State)(word) for word in str(value).split(",")]


def _filter(arguments: Namespace) -> Callable[[Job], bool]:
    from fnmatch import fnmatchcase

    users = {user.strip() for given in arguments.user for user in given.split(",")}

    def is_wanted(job: Job) -> bool:
        name, patterns = job.spec.name, arguments.name
        return (
            (not arguments.state or job.state in arguments.state)
            and (not users or job.user in users)
            and (not patterns or any(name == each or fnmatchcase(name, each) for each in patterns))
        )

    return is_wanted


def status(parser: Parser) -> None:
    add, states = parser.add_argument, checked(_states)
    add("--all", action="store_true", help="list the whole history too")
    add("--state", action="extend", type=states, metavar="A,B", help="only jobs in these states")
    add("--user", action="append", default=[], metavar="A,B", help="only jobs of these users")
    add("--name", action="append", help="only jobs of this name, in which * stands for anything")
    arguments = parser.read()
    session = Session(arguments.url)
    if arguments.state or arguments.user or arguments.name:
        jobs = session.matching(arguments.all, _filter(arguments))
        if jobs or arguments.json:
            _print_jobs(session, jobs, arguments.json)
        else:
            say("no job matches" + "; --all searches the whole history" * (not arguments.all))
    elif arguments.json:
        _print_jobs(session, session.jobs(arguments.all), True)
    else:
        _print_jobs(session, session.summaries(arguments.all), False)


def wait(parser: Parser) -> int:
    parser.add_argument("ids", nargs="+", metavar="ID", help="jobs or arrays")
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
    parser.add_argument("ids", nargs="+", metavar="ID", help="jobs or arrays")
    arguments = parser.read()
    session = Session(arguments.url)
    pairs = session.cancel_all(arguments.ids)
    for before, after in pairs:
        had_finished = "had finished already: " * before.state.finished
        say(f"{before.id} {had_finished}{after.state}")
    if arguments.json:
        cluster = session.overview()
        print_json([job_view(each, cluster) for _, job in pairs for each in session.expand(job)])
