"""`serve`, and finding a service by its name."""

import os
import secrets
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mlsched.cli.extras import need
from mlsched.cli.parser import Parser, checked
from mlsched.cli.request import add_option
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


def add_gateway_options(parser: Parser, job_options: Iterable[str]) -> None:
    add, duration = parser.add_argument, checked(values.positive_seconds)
    listen = checked(listening.parse)
    add("--listen", type=listen, metavar="HOST:PORT", help="default: a free port on loopback")
    add("--cool-down", type=duration, default=60.0, help="before spare hardware goes (default 60s)")
    add("--timeout", type=duration, help="cancel it unless it answers within this time")
    for name in job_options:
        add_option(parser, name)


def _read(parser: Parser) -> Namespace:
    add, size = parser.add_argument, checked(values.whole(1, MAX_SIZE))
    add("model", metavar="MODEL", help=f"FILE.pt2, FILE.py:FUNCTION or {', '.join(BUILT_IN)}")
    add("--name", help="in the URL, and for `tune` and `load` (default: the model's)")
    add("--slo", required=True, type=checked(_target), metavar="DURATION", help="the p95 target")
    cpus = checked(values.span(1, 100_000))
    add("--cpus", type=cpus, default=(1, 1), metavar="N|MIN:MAX", help="engines, one on each core")
    add("--max-size", type=size, default=1024, metavar="N", help="items in a query (default 1024)")
    add("--batch-size", type=size, metavar="N", help="the most items that a core takes at once")
    add("--threshold", type=size, metavar="N", help="queries of this size or more go to a GPU")
    scale = checked(values.between(1e-6, 1))
    add("--scale", type=scale, help=f"of a built-in's tables (default {DEFAULT_SCALE})")
    add_gateway_options(parser, _JOB_OPTIONS)
    return parser.read()


def gateway_request(
    arguments: Namespace, name: str, service: Service, options: dict[str, Any], words: list[str]
) -> tuple[Request, str | None]:
    """With its token, if one had to be made up."""
    host, port = arguments.listen or (LOOPBACK, 0)
    token = given_token(arguments.env)
    made_up = None if token or is_loopback(host) else secrets.token_urlsafe(32)
    secret = [f"{TOKEN_VARIABLE}={token or made_up}"] if token or made_up else []
    options = options | {"env": [*(arguments.env or ()), *secret], "name": name}
    options |= {"urgency": 10, "retries": RESTARTS}
    options |= {"metric": "p95_ms", "mode": "min", "family": f"service:{name}"}
    request = prepare([sys.executable, "-P", "-m", "mlsched.serving.gateway", *words], options)
    service = replace(service, host=host, port=port, cool_down_seconds=arguments.cool_down)
    return request._replace(spec=replace(request.spec, service=service)), made_up


def _request(arguments: Namespace, source: Source) -> tuple[Request, str | None]:
    if arguments.scale and source.kind != "built-in":
        raise BadInput("--scale is for the built-in models")
    if arguments.threshold and not (arguments.gpus not in (None, "0") or arguments.gpu_mem):
        raise BadInput("--threshold sends queries to a GPU, so it needs --gpus")
    name = ids.check_name(arguments.name or ids.tidy_name(Path(source.name).stem), "service")
    options = {option: getattr(arguments, option) for option in _JOB_OPTIONS}
    service = Service(
        arguments.slo,
        arguments.cpus[1],
        max_size=arguments.max_size,
        scale=arguments.scale,
        tuning=Tuning(arguments.batch_size, arguments.threshold),
    )
    options["cpus"] = arguments.cpus[0]
    return gateway_request(arguments, name, service, options, [arguments.model])


def check_packages() -> None:
    """For a service that runs in the submitter's own environment."""
    need("serving", *_NEEDED)


@contextmanager
def cancelling(session: Session, job: Job, is_new: bool = True) -> Iterator[None]:
    """A new job is cancelled when the user or the time gives up on it."""
    try:
        yield
    except (KeyboardInterrupt, TimeoutError) as cause:
        if is_new:
            session.cancel(session.load(job.id))
        if isinstance(cause, KeyboardInterrupt):
            raise
        fate = "was cancelled" if is_new else "goes on trying"
        raise MlschedError(f"{job.id} did not answer in time, and {fate}") from None


def serve(parser: Parser) -> None:
    arguments = _read(parser)
    request, made_up = _request(arguments, source := parse_source(arguments.model))
    session, name = Session(arguments.url), request.spec.name
    if not request.options.get("node_env", session.overview().settings.node_env):
        check_packages()
        if source.kind != "built-in" and not Path(request.spec.cwd, source.name).is_file():
            raise BadInput(f"there is no file {Path(request.spec.cwd, source.name)}")
    if other := own_service(session, name):
        raise BadInput(f"{other.id} is called {name} already; cancel it, or give another --name")
    job = session.submit(request)[0]
    say(f"queued {job.id} ({name}); waiting for it to answer")
    with cancelling(session, job):
        job = await_answer(session, job, arguments.timeout)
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


def await_answer(session: Session, job: Job, timeout_seconds: float | None) -> Job:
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
    return [job for job in staying if _models(job) and not job.state.finished]


def own_service(session: Session, name: str) -> Job | None:
    own = (job for job in _services(session) if job.user == session.user)
    return next((job for job in own if job.spec.name == name), None)


def _models(job: Job) -> list[str]:
    """The names under which it answers."""
    if not (service := job.spec.service) or service.hosting:
        return []
    deployment = service.deployment
    return [demand.name for demand in deployment.problem.models] if deployment else [job.spec.name]


def find_service(session: Session, given: str) -> tuple[Job, str, str]:
    """By its name, among the user's own first, or by its id. With its URL and its model's name."""
    services = _services(session)
    job_id, _, name = given.rpartition("/")
    named = [] if job_id else [job for job in services if name in _models(job)]
    named = [job for job in named if job.user == session.user] or named
    if len(named) > 1:
        ways = (job.id if _models(job) == [name] else f"{job.id}/{name}" for job in named)
        raise BadInput(f"several are called {given}; name one of {', '.join(ways)}")
    try:
        job = named[0] if named else session.load(job_id or given)
    except UnknownJob:
        names = {name for job in services for name in _models(job)}
        hint = values.suggest(given, names) if names else "start one with `mlsched serve`"
        raise BadInput(f"no service {wording.excerpt(given)}; {hint}") from None
    if not (models := _models(job)):
        raise BadInput(f"{job.id} is not a service")
    if name not in models and (job_id or len(models) > 1):
        raise BadInput(f"name one of the models of {job.id}: {', '.join(models)}")
    if not (url := service_url(job, session.overview())):
        raise MlschedError(f"{job.id} does not answer: it is {job.state}")
    return job, url, name if name in models else models[0]
