"""`submit` and `run`."""

import argparse
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from mlsched.cli.logs import print_log
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import clock, discard_output, print_json, say, shorten
from mlsched.client.session import Request, Session, prepare
from mlsched.client.views import job_view
from mlsched.core.reasons import describe_request
from mlsched.errors import BadInput
from mlsched.model import metrics, values, wording
from mlsched.model.job import Job, State
from mlsched.model.node import NodeState
from mlsched.model.options import OPTIONS, flag

_REPEATED = ("env", "require", "after")


def submit(parser: Parser) -> None:
    arguments, request = _read_request(parser)
    session = Session(arguments.url)
    job = _submit(session, request)
    if arguments.json:
        print_json(job_view(session.load(job.id), session.overview()))
    else:
        print(job.id)


def run(parser: Parser) -> int:
    arguments, request = _read_request(parser)
    session = Session(arguments.url)
    # Held back until the job has an id, so that Ctrl-C never leaves one behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    job = _submit(session, request)
    stream = sys.stderr if arguments.json else sys.stdout
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
        print_log(session, job.id, stream, follow=True, raw=not stream.isatty())
    except (KeyboardInterrupt, BrokenPipeError) as interruption:
        session.cancel(session.load(job.id))
        say(f"cancelling {job.id}")
        session.wait([job.id], 30 if session.overview().scheduler_running else 0)
        if isinstance(interruption, KeyboardInterrupt):
            raise
        discard_output()
        return 128 + signal.SIGPIPE
    job = session.load(job.id)
    if job.reason:
        say(f"{job.id} {job.state}: {job.message or job.reason}")
    if arguments.json:
        print_json(job_view(job, session.overview()))
    return 0 if job.state is State.SUCCEEDED else job.exit_code or 1


def add_option(parser: Parser, name: str) -> None:
    option = OPTIONS[name]
    if option.metavar is None:
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=option.help)
    else:
        action = "append" if name in _REPEATED else "store"
        parser.add_argument(flag(name), action=action, metavar=option.metavar, help=option.help)


def _read_request(parser: Parser) -> tuple[argparse.Namespace, Request]:
    parser.usage = f"{parser.prog} [options] -- COMMAND...\n       {parser.prog} [options] FILE"
    parser.add_argument("words", nargs="*", metavar="FILE", help="a job file in TOML or YAML")
    for name in OPTIONS:
        add_option(parser, name)
    command: object = None
    if "--" in parser.arguments:
        split = parser.arguments.index("--")
        parser.arguments, command = parser.arguments[:split], parser.arguments[split + 1 :]
    try:
        arguments = parser.read()
    except BadInput as error:
        if command is None and str(error).startswith("unknown option"):
            raise BadInput(f"{error} (a command goes after --)") from None
        raise
    options = {name: given for name in OPTIONS if (given := getattr(arguments, name)) is not None}
    if arguments.words:
        from_file, file_options = _read_file(parser, arguments.words)
        command, options = command or from_file, _merge(file_options, options)
        if not command and "tasks" not in options:
            raise BadInput(f"{arguments.words[0]}: no `command` to run")
    return arguments, prepare(command, options)


def _read_file(parser: Parser, words: list[str]) -> tuple[object, dict[str, Any]]:
    from mlsched.client.jobfile import SUFFIXES, read_job_file

    if len(words) > 1 or not words[0].lower().endswith(SUFFIXES):
        raise BadInput(
            f"a job file ends in .toml or .yaml, and a command goes after --, as in: "
            f"{parser.prog} -- {shorten(shlex.join(words), 80)}"
        )
    return read_job_file(Path(words[0]))


def _merge(from_file: dict[str, Any], from_flags: dict[str, Any]) -> dict[str, Any]:
    """Flags win. Variables and labels from both sources are kept."""
    merged = from_file | from_flags
    for name in ("env", "require"):
        if name in from_file and name in from_flags:
            earlier = [f"{key}={value}" for key, value in values.pairs(from_file[name]).items()]
            merged[name] = earlier + from_flags[name]
    return merged


def _submit(session: Session, request: Request) -> Job:
    job, is_new = session.submit(request)
    if not is_new:
        say(f"{job.id} has this key already, and is {job.state}; nothing new was queued")
        return job
    spec, cluster = job.spec, session.overview(max_age_seconds=10)
    rules = {
        "converged": f"stops when {spec.metric} has converged",
        "target": f"stops at {spec.metric} {'<=' if spec.mode == 'min' else '>='} {spec.target}",
    }
    asked = [
        describe_request(spec),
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
