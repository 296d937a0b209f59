"""`jupyter`: JupyterLab as a job, reached through a port of this machine."""

import os
import shlex
import socket
import threading
import time
from argparse import Namespace
from contextlib import suppress

from mlsched.api import commands
from mlsched.api.backoff import Backoff
from mlsched.api.output import last_lines
from mlsched.api.request import prepare
from mlsched.api.session import Session
from mlsched.api.tunnel import Tunnel
from mlsched.attach import channel
from mlsched.cli.jobs.options import add_option
from mlsched.cli.jobs.submit import submit_and_say
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, say
from mlsched.errors import BadInput, MlschedError
from mlsched.model import values
from mlsched.model.addresses import LOOPBACK
from mlsched.model.job import Job
from mlsched.spec.options import flag, merge_options

JOB_OPTIONS = (
    *("name", "cpus", "gpus", "gpu_mem", "gpu_type", "mem", "time", "idle_timeout", "env", "cwd"),
    *("require", "image", "mount", "webhook", "node_env", "urgency"),
)
_FAMILY, _PORT = "jupyter lab", 8888
#: Only the job's account can open it, and no port on the node is needed.
_SOCKET = "$TMPDIR/jupyter-$MLSCHED_JOB_ID.sock"
_SERVER = f'exec jupyter lab --no-browser --allow-root --sock="{_SOCKET}" "$@"'
_AWAIT_TOKEN = f'until [ -S "{_SOCKET}" ]; do sleep 0.1; done; printf %s "$JUPYTER_TOKEN"'
_PONG_BYTES = 16


def _shows_presence(data: bytes) -> bool:
    """An open tab polls, and answers pings, whether or not anyone sits in front of it."""
    return len(data) > _PONG_BYTES and not data.startswith((b"GET /api", b"GET /lab/api"))


def _read(parser: Parser) -> tuple[Namespace, list[str]]:
    parser.usage = f"{parser.prog} [options] [-- JUPYTER'S OPTIONS...]\n       {parser.prog} ID"
    words = parser.arguments
    end = words.index("--") if "--" in words else len(words)
    parser.arguments, more = words[:end], words[end + 1 :]
    parser.add_argument("id", nargs="?", metavar="ID", help="connect again to this job")
    text = f"the local port (default {_PORT}, or a free one)"
    parser.add_argument("--port", type=checked(values.whole(1, 65535)), help=text)
    for name in JOB_OPTIONS:
        add_option(parser, name)
    arguments = parser.read()
    given = [flag(name) for name in JOB_OPTIONS if getattr(arguments, name) is not None] + more
    if arguments.id and given:
        raise BadInput(f"{shlex.quote(given[0])} is for a new job, and cannot go with an ID")
    return arguments, more


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port or _PORT))
    except OSError as error:
        if port:
            raise BadInput(
                f"cannot listen on port {port}: {os.strerror(error.errno or 0)}"
            ) from None
        return socket.create_server((LOOPBACK, 0))


def _submit(session: Session, arguments: Namespace, more: list[str]) -> Job:
    given = {name: value for name in JOB_OPTIONS if (value := getattr(arguments, name)) is not None}
    own = {"family": _FAMILY, "env": {"JUPYTER_TOKEN": os.urandom(24).hex()}}
    fixed = {"name": "jupyter", "preemptible": False, "snapshot": False}
    options = merge_options(own | fixed, given)
    return submit_and_say(session, prepare(["/bin/sh", "-c", _SERVER, "jupyter", *more], options))[
        0
    ]


def _await_token(session: Session, job: Job) -> str:
    with suppress(EOFError):
        try:
            task = commands.await_task(session, job.id, 0, say)
        except BadInput:
            if not session.load(job.id).state.finished:
                raise
        else:
            kind, token = commands.start(session, task, ["/bin/sh", "-c", _AWAIT_TOKEN]).receive()
            if kind == channel.OUTPUT:
                return token.decode(errors="replace")
    (job,) = session.wait([job.id], 10)
    cause = "; ".join(last_lines(session, job)[-1:]) or job.message or job.state
    raise MlschedError(f"JupyterLab is not running: {cause} (see `mlsched logs {job.id}`)")


def _connect(session: Session, job: Job, listener: socket.socket, as_json: bool) -> None:
    token, port = _await_token(session, job), listener.getsockname()[1]
    tunnel = Tunnel(session, job.id, _SOCKET, _shows_presence, say)
    threading.Thread(target=tunnel.serve, args=(listener,), daemon=True).start()
    url = f"http://{LOOPBACK}:{port}/lab?token={token}"
    print_json({"id": job.id, "url": url}) if as_json else print(url)
    print(end="", flush=True)
    backoff = Backoff()
    while not job.state.finished:
        time.sleep(1)
        with backoff:
            job = session.load(job.id)
    say(f"{job.id} {job.state}" + (f": {job.message}" if job.message else ""))


def jupyter(parser: Parser) -> None:
    arguments, more = _read(parser)
    session, listener = Session(arguments.url), _listen(arguments.port)
    if arguments.id:
        if (job := session.load(arguments.id)).spec.family != _FAMILY:
            raise BadInput(f"{job.id} was not started by `mlsched jupyter`")
        _connect(session, job, listener, arguments.json)
        return
    job = _submit(session, arguments, more)
    say(f"Ctrl-C ends it. If this terminal closes, connect again with: mlsched jupyter {job.id}")
    try:
        _connect(session, job, listener, arguments.json)
    except KeyboardInterrupt:
        session.cancel(session.load(job.id))
        say(f"cancelling {job.id}")
        raise
