"""`run`: submitting a job and following its output."""

import signal
import sys
from contextlib import nullcontext, suppress

from msgspec.structs import replace

from mlsched.api.views import job_view
from mlsched.cli.jobs import stdin
from mlsched.cli.jobs.logs import print_log
from mlsched.cli.jobs.options import read_request
from mlsched.cli.jobs.submit import submit_and_say
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import discard_output, print_json, say
from mlsched.errors import Unreachable
from mlsched.model.job import State


def run(parser: Parser) -> int:
    parser.add_argument(
        "--pty", action="store_true", help="give the job this terminal, for a shell or a debugger"
    )
    arguments, session, request = read_request(parser)
    if stdin.has_data() and not (arguments.pty or request.spec.expands):
        request = request._replace(spec=replace(request.spec, takes_input=True))
    # A job with a terminal is cancelled on hangup, since nobody could attach to it again.
    endings = {signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * arguments.pty}
    for number in endings - {signal.SIGINT}:
        signal.signal(number, signal.default_int_handler)
    # Blocked until the job has an id, so that Ctrl-C never leaves a job behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    job, is_new = submit_and_say(session, request)
    stream = sys.stderr if arguments.json else sys.stdout
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, endings)
        if is_new and job.spec.takes_input:
            stdin.feed(session, job)
        with stdin.terminal(session, job.id) if arguments.pty else nullcontext():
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
