"""`logs` and `metrics`."""

import sys
from typing import TextIO

from mlsched.api import output
from mlsched.api.display import Display
from mlsched.api.job import Job
from mlsched.api.session import Session
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import clock, print_json, print_table, say
from mlsched.errors import BadInput
from mlsched.model import job as model
from mlsched.model import values, wording


def print_log(
    session: Session, job_id: str, stream: TextIO, *, follow: bool, raw: bool, task: int = 0
) -> None:
    display = Display(redraw=follow and stream.isatty())
    for item in output.stream_logs(session, job_id, task, follow):
        if isinstance(item, output.Note):
            print(display.finish(), end="", file=stream, flush=True)
            say(f"[mlsched: {item.text}]")
        elif raw:
            stream.buffer.write(item)
        else:
            stream.write(display.feed(item))
        stream.flush()
    stream.write(display.finish())


def _rank(job: model.Job, given: str) -> int:
    names = [task.name for task in job.spec.graph]
    if given.isdecimal() and len(given) < 10:
        return int(given)
    if given in names:
        return names.index(given)
    hint = values.suggest(given, names) if names else "expected a rank, counted from 0"
    raise BadInput(f"--task {wording.excerpt(given)}: {hint}")


def logs(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="a job or an array")
    parser.add_argument("-f", "--follow", action="store_true", help="follow until the job ends")
    parser.add_argument(
        "--task", default="0", metavar="N", help="a task's rank or name (default 0)"
    )
    parser.add_argument("--raw", action="store_true", help="print the exact bytes, unfiltered")
    arguments = parser.read()
    session = Session(arguments.url)
    record = session.load_for_output(arguments.id)
    task = _rank(record, arguments.task)
    if arguments.json:
        job = Job(session, record)
        text = "".join(job.follow(task=task)) if arguments.follow else job.logs(task=task)
        print_json({"id": record.id, "task": task, "text": text})
        return
    if not record.attempts:
        say(f"{record.id} is {record.state}, and has no output")
    print_log(session, record.id, sys.stdout, follow=arguments.follow, raw=arguments.raw, task=task)
    if arguments.follow:
        record = session.load(record.id)
    if record.state == "failed":
        say(f"{record.id} failed: {record.message or record.reason}")
        last = record.attempts[-1] if record.attempts else None
        if last and last.culprit and (rank := last.tasks.index(last.culprit)) != task:
            say(f"for that rank's output: mlsched logs {record.id} --task {rank}")


def metrics(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="a job")
    arguments = parser.read()
    session = Session(arguments.url)
    job = session.load_for_output(arguments.id)
    points = output.read_metrics(session, job, say)
    if arguments.json:
        print_json(points)
    elif points:
        names = list(dict.fromkeys(name for point in points for name in point))
        shown = (
            {n: "nan" if v is None else v for n, v in p.items()} | {"time": clock(p["time"])}
            for p in points
        )
        print_table(names, ([point.get(name) for name in names] for point in shown))
    else:
        say(f"{job.id} reported nothing; if it prints its metric, try --metric or --metric-regex")
