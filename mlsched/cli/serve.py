"""`serve`, and finding a service by its name."""

import os
import secrets
import sys
import time
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mlsched.cli.parser import Parser, checked
from mlsched.cli.submit import add_option
from mlsched.cli.terminal import print_json, say
from mlsched.client.output import last_lines
from mlsched.client.patience import Patience
from mlsched.client.session import Request, Session, prepare
from mlsched.client.views import job_view, service_url
from mlsched.errors import BadInput, MlschedError, UnknownJob
from mlsched.local import listening
from mlsched.model import ids, values, wording
from mlsched.model.addresses import LOOPBACK, is_loopback
from mlsched.model.job import Job, Reason, State
from mlsched.model.service import MAX_SIZE, RESTARTS, TOKEN_VARIABLE, Service, Tuning
from mlsched.serving.catalogue import BUILT_IN, DEFAULT_SCALE, Source, parse_source

_JOB_OPTIONS = ("gpus", "gpu_mem", "mem", "env", "cwd", "require", "snapshot", "node_env")
_NEEDED = ("torch", "uvicorn", "uvloop", "httptools")


def _target(value: object) -> float:
    if str(value).strip().replace(".", "").isdecimal():
        raise ValueError("expected a unit, as in 25ms")
    try:
        return values.between(1e-6, 3600)(values.seconds(value))
    except ValueError:
        raise ValueError("expected a duration such as 25ms, up to 1h") from None


def _read(parser: Parser) -> Namespace:
    add, size = parser.add_argument, checked(values.whole(1, MAX_SIZE))
    duration = checked(values.positive_seconds)
    add("model", metavar="MODEL", help=f"FILE.pt2, FILE.py:FUNCTION or {', '.join(BUILT_IN)}")
    add("--name", help="in the URL, and for `tune` and `load` (default: the model's)")
    add("--slo", required=True, type=checked(_target), metavar="DURATION", help="the p95 target")
    cpus = checked(values.span(1, 100_000))
    add("--cpus", type=cpus, default=(1, 1), metavar="N|MIN:MAX", help="engines, one on each core")
    listen = checked(listening.parse)
    add("--listen", type=listen, metavar="HOST:PORT", help="default: a free port on loopback")
    add("--max-size", type=size, default=1024, metavar="N", help="items in a query (default 1024)")
    add("--batch-size", type=size, metavar="N", help="the most items that a core takes at once")
    add("--threshold", type=size, metavar="N", help="queries of this size or more go to a GPU")
    scale = checked(values.between(1e-6, 1))
    add("--scale", type=scale, help=f"of a built-in's tables (default {DEFAULT_SCALE})")
    add("--cool-down", type=duration, default=60.0, help="before a spare core goes (default 60s)")
    add("--timeout", type=duration, help="cancel it unless it answers within this time")
    for name in _JOB_OPTIONS:
        add_option(parser, name)
    return parser.read()


def _request(arguments: Namespace, source: Source, token: str) -> Request:
    if arguments.scale and source.kind != "built-in":
        raise BadInput("--scale is for the built-in models")
    if arguments.threshold and not (arguments.gpus not in (None, "0") or arguments.gpu_mem):
        raise BadInput("--threshold sends queries to a GPU, so it needs --gpus")
    name = ids.check_name(arguments.name or ids.tidy_name(Path(source.name).stem), "service")
    options: dict[str, Any] = {option: getattr(arguments, option) for option in _JOB_OPTIONS}
    options["env"] = [*(arguments.env or ()), *([f"{TOKEN_VARIABLE}={token}"] if token else ())]
    options |= {"name": name, "cpus": arguments.cpus[0], "urgency": 10, "retries": RESTARTS}
    options |= {"metric": "p95_ms", "mode": "min", "family": f"service:{name}"}
    command = [sys.executable, "-P", "-m", "mlsched.serving.gateway", arguments.model]
    request = prepare(command, options)
    host, port = arguments.listen or (LOOPBACK, 0)
    tuning = Tuning(arguments.batch_size, arguments.threshold)
    service = Service(
        arguments.slo,
        arguments.cpus[1],
        host,
        port,
        arguments.max_size,
        arguments.scale,
        arguments.cool_down,
        tuning,
    )
    return request._replace(spec=replace(request.spec, service=service))


def _check_here(request: Request, source: Source) -> None:
    """For a service that runs in the submitter's own environment."""
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise BadInput(f"serving needs {missing[0]}, which comes with: pip install '.[all]'")
    if source.kind != "built-in" and not Path(request.spec.cwd, source.name).is_file():
        raise BadInput(f"there is no file {Path(request.spec.cwd, source.name)}")


def serve(parser: Parser) -> None:
    arguments = _read(parser)
    source, token = parse_source(arguments.model), given_token(arguments.env)
    is_exposed = arguments.listen and not is_loopback(arguments.listen[0])
    made_up = secrets.token_urlsafe(32) if is_exposed and not token else None
    request = _request(arguments, source, made_up or token)
    session = Session(arguments.url)
    if not request.options.get("node_env", session.overview().settings.node_env):
        _check_here(request, source)
    name = request.spec.name
    for other in _services(session):
        if (other.spec.name, other.user) == (name, session.user):
            raise BadInput(
                f"{other.id} is called {name} already; cancel it, or give another --name"
            )
    job = session.submit(request)[0]
    say(f"queued {job.id} ({name}); waiting for it to answer")
    try:
        job = _await_answer(session, job, arguments.timeout)
    except (KeyboardInterrupt, TimeoutError) as cause:
        session.cancel(session.load(job.id))
        if isinstance(cause, KeyboardInterrupt):
            raise
        raise MlschedError(f"{job.id} did not answer in time, and was cancelled") from None
    url = service_url(job, cluster := session.overview())
    if made_up:
        say(f"its token, shown only now: {made_up}")
    if arguments.json:
        print_json(job_view(job, cluster) | {"url": url, "token": made_up})
    else:
        say(f"{job.id} answers at /v2/models/{name}/infer, until `mlsched cancel {job.id}`")
        print(url)


def given_token(variables: list[str] | None = None) -> str:
    given = dict(pair.partition("=")[::2] for pair in variables or ())
    token = given.get(TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE, "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise BadInput(f"{TOKEN_VARIABLE} must be printable ASCII")
    return token


def _await_answer(session: Session, job: Job, timeout_seconds: float | None) -> Job:
    patience, began, said = Patience(), time.monotonic(), None
    while not (job.attempt and job.attempt.wants):
        waited = time.monotonic() - began
        if job.state.finished:
            raise _failure(session, job)
        if timeout_seconds and waited > timeout_seconds:
            raise TimeoutError
        patience.pause()
        with patience:
            job = session.load(job.id)
            if job.state is State.QUEUED and waited > 1 and not said:
                said = job_view(job, session.overview(max_age_seconds=1))["waiting"]
                if said:
                    say(f"{job.id} waits: {said}")
    return job


def _failure(session: Session, job: Job) -> MlschedError:
    if job.reason is not Reason.EXIT_CODE:
        return MlschedError(f"{job.id} {job.state}: {job.message or job.reason}")
    cause = (last_lines(session.connection, job) or [str(job.message)])[-1]
    kind = BadInput if job.exit_code == BadInput.exit_status else MlschedError
    return kind(f"{cause} (see `mlsched logs {job.id}`)")


def _services(session: Session) -> list[Job]:
    staying = (job for job in session.jobs(False) if job.state is not State.STOPPING)
    return [job for job in staying if job.spec.service and not job.state.finished]


def find_service(session: Session, given: str) -> tuple[Job, str]:
    """By its name, among the user's own first, or by its id. With its URL."""
    services = _services(session)
    named = [job for job in services if job.spec.name == given]
    named = [job for job in named if job.user == session.user] or named
    if len(named) > 1:
        raise BadInput(f"several are called {given}; name one of {', '.join(j.id for j in named)}")
    try:
        job = named[0] if named else session.load(given)
    except UnknownJob:
        names = {job.spec.name for job in services}
        hint = values.suggest(given, names) if names else "start one with `mlsched serve`"
        raise BadInput(f"no service {wording.excerpt(given)}; {hint}") from None
    if not job.spec.service:
        raise BadInput(f"{job.id} is not a service")
    if not (url := service_url(job, session.overview())):
        raise MlschedError(f"{job.id} does not answer: it is {job.state}")
    return job, url
