"""Submitting a gateway and waiting for it to answer, for `serve` and `plan --apply`."""

import os
import secrets
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from mlsched.api.backoff import Backoff
from mlsched.api.output import last_lines
from mlsched.api.request import Request, prepare
from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.cli.jobs.options import add_option
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import say
from mlsched.cli.tls_options import add_tls_options, choose_certificate
from mlsched.errors import BadInput, MlschedError
from mlsched.local import certificates, listening
from mlsched.local.home import Home
from mlsched.model import values
from mlsched.model.addresses import LOOPBACK, is_loopback
from mlsched.model.job import Job, Reason, State
from mlsched.serving.service import (
    RESTARTS,
    TLS_VARIABLE,
    TOKEN_VARIABLE,
    Service,
    service_of,
    with_service,
)

#: The options of a job that `serve` takes.
JOB_OPTIONS = (
    *("gpus", "gpu_mem", "gpu_type", "mem", "env", "cwd", "require", "snapshot", "node_env"),
)


def add_gateway_options(parser: Parser, job_options: Iterable[str]) -> None:
    add, duration = parser.add_argument, checked(values.positive_seconds)
    listen = checked(listening.parse)
    text = "the address to serve on (default: a free port on loopback)"
    add("--listen", type=listen, metavar="HOST:PORT", help=text)
    text = "how long spare hardware is kept (default 60s)"
    add("--cool-down", type=duration, default=60.0, help=text)
    add("--timeout", type=duration, help="give up if it does not answer within this time")
    add_tls_options(parser)
    for name in job_options:
        add_option(parser, name)


def gateway_request(
    session: Session,
    arguments: Namespace,
    name: str,
    service: Service,
    options: dict[str, Any],
    words: list[str],
    module: str = "mlsched.serving.gateway",
) -> tuple[Request, str | None]:
    """Build the request for a gateway's job. Also returns the token, if one was generated."""
    host, port = arguments.listen or (LOOPBACK, 0)
    token = given_token(arguments.env)
    made_up = None if token or is_loopback(host) else secrets.token_urlsafe(32)
    secret = [f"{TOKEN_VARIABLE}={token or made_up}"] if token or made_up else []
    specs = [node.spec for node in session.overview().nodes.values()]
    hosts = [host, *(spec.host for spec in specs), *(spec.address for spec in specs)]
    if pem := choose_certificate(arguments, host, lambda: certificates.generate(hosts)):
        secret.append(f"{TLS_VARIABLE}={pem}")
        service = replace(service, certificate=certificates.public_part(pem))
    options = options | {"env": [*(arguments.env or ()), *secret], "name": name}
    options |= {"urgency": 10, "retries": RESTARTS}
    options |= {"metric": "p95_ms", "mode": "min", "family": f"service:{name}"}
    request = prepare([sys.executable, "-P", "-m", module, *words], options)
    service = replace(service, host=host, port=port, cool_down_seconds=arguments.cool_down)
    return request._replace(spec=with_service(request.spec, service)), made_up


def tell_secrets(job: Job, made_up_token: str | None) -> None:
    """Tell the user the token and the certificate that the service's clients need."""
    if made_up_token:
        say(f"its token, shown only now: {made_up_token}")
    if (service := service_of(job.spec)) and service.certificate:
        (home := Home.find()).create()
        (path := home.path / f"{job.spec.name}.crt").write_text(service.certificate)
        say(f"its certificate, as for `curl --cacert`: {path}")


@contextmanager
def cancelling(session: Session, job: Job, is_new: bool = True) -> Iterator[None]:
    """Cancel a newly submitted job if the block is interrupted or times out."""
    try:
        yield
    except (KeyboardInterrupt, TimeoutError) as cause:
        if is_new:
            session.cancel(session.load(job.id))
        if isinstance(cause, KeyboardInterrupt):
            raise
        fate = "was cancelled" if is_new else "goes on trying"
        raise MlschedError(f"{job.id} did not answer in time, and {fate}") from None


def given_token(variables: list[str] | None = None) -> str:
    given = dict(pair.partition("=")[::2] for pair in variables or ())
    token = given.get(TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE, "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise BadInput(f"{TOKEN_VARIABLE} must be printable ASCII")
    return token


def await_answer(session: Session, job: Job, timeout_seconds: float | None) -> Job:
    backoff, began, said = Backoff(), time.monotonic(), None
    while not (job.attempt and job.attempt.wanted_cores):
        waited = time.monotonic() - began
        if job.state.finished:
            raise _failure(session, job)
        if timeout_seconds and waited > timeout_seconds:
            raise TimeoutError
        backoff.pause()
        with backoff:
            job = session.load(job.id)
            if job.state is State.QUEUED and waited > 1 and not said:
                said = job_view(job, session.overview(max_age_seconds=1))["waiting"]
                if said:
                    say(f"{job.id} waits: {said}")
    return job


def _failure(session: Session, job: Job) -> MlschedError:
    if job.reason is not Reason.EXIT_CODE:
        return MlschedError(f"{job.id} {job.state}: {job.message or job.reason}")
    cause = (last_lines(session, job) or [str(job.message)])[-1]
    kind = BadInput if job.exit_code == BadInput.exit_status else MlschedError
    return kind(f"{cause} (see `mlsched logs {job.id}`)")
