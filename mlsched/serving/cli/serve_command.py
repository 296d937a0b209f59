"""`serve -- COMMAND`: starting any HTTP server as a service."""

import math
import os
import socket
import time
from argparse import Namespace

from msgspec.structs import asdict, replace

from mlsched.api.backoff import Backoff
from mlsched.api.output import last_lines
from mlsched.api.request import Request
from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.cli.extras import need
from mlsched.cli.terminal import say
from mlsched.errors import BadInput, MlschedError
from mlsched.model import ids
from mlsched.model.addresses import is_loopback
from mlsched.model.job import Job, State
from mlsched.model.node import Node
from mlsched.model.overview import Overview
from mlsched.model.spec import JobSpec
from mlsched.scheduling.resources.fit import mismatch
from mlsched.serving.cli.gateways import JOB_OPTIONS, await_answer, cancelling, gateway_request
from mlsched.serving.lookup import own_service
from mlsched.serving.replicas.hardware import usable_nodes
from mlsched.serving.servers.settings import (
    PROXY_MODULE,
    RECORDS,
    Demand,
    Health,
    Needs,
    Server,
    Staffing,
)
from mlsched.serving.service import Service, read_details, service_of, with_service

#: How long a replica may start in silence, before the user is told what it waits for.
_QUIET_SECONDS = 10.0


def _home(cluster: Overview, user: str, replica: JobSpec, is_local: bool) -> Node | None:
    """The proxy's node: this machine if possible. On loopback, its replicas are there too."""
    nodes = usable_nodes(cluster, user, {})
    able = [node for node in nodes if not (is_local and mismatch(replica, node.spec))]
    return max(able, key=lambda node: node.spec.host == socket.gethostname(), default=None)


def _request(
    session: Session, arguments: Namespace, command: list[str]
) -> tuple[Request, str | None]:
    least, most = arguments.replicas or (1, 1)
    if not most:
        raise BadInput("--replicas must allow at least one")
    if arguments.cpus and arguments.cpus[0] != arguments.cpus[1]:
        raise BadInput("a replica has a fixed number of --cpus; give a range to --replicas")
    name = ids.check_name(arguments.name or ids.tidy_name(os.path.basename(command[0])), "service")
    options = {option: getattr(arguments, option) for option in JOB_OPTIONS}
    options["cpus"] = arguments.cpus and arguments.cpus[0]
    request, made_up = gateway_request(
        session, arguments, name, Service(1, 1), options, command, PROXY_MODULE
    )
    spec, service = request.spec, service_of(request.spec)
    assert service
    is_local = is_loopback(service.host)
    if not (home := _home(session.check_feasible(spec), session.user, spec, is_local)):
        raise BadInput("no node that is up can run it; see `mlsched nodes`")
    at_home = {"node": home.spec.name}
    require = spec.require | at_home if is_local else spec.require
    needs = Needs(spec.cpus, spec.gpus, spec.gpu_mem_mib, spec.gpu_types, spec.mem_mib, require)
    server = Server(needs, least, most, arguments.concurrency or 2, arguments.health or "")
    proxy = replace(spec, books_nothing=True, **asdict(Needs(require=at_home)))
    return request._replace(spec=with_service(proxy, replace(service, server=server))), made_up


def _progress(session: Session, record: Staffing) -> str | None:
    for job in map(session.load, record.jobs[:1]):
        if job.state is State.QUEUED:
            waiting = job_view(job, session.overview(max_age_seconds=1))["waiting"]
            return waiting and f"{job.id} waits: {waiting}"
        if problem := read_details(job.details, Health).problem:
            return f"{job.id} is not ready: {problem}"
    return None


def _await_replica(session: Session, job: Job, give_up: float) -> Job:
    backoff, began, said, replica = Backoff(), time.monotonic(), None, None
    while not read_details(job.details, Demand).has_answered:
        if replica and replica.state is State.FAILED:
            cause = "; ".join(last_lines(session, replica)[-2:]) or replica.message
            raise MlschedError(f"{cause} (see `mlsched logs {replica.id}`)")
        if job.state.finished:
            raise MlschedError(f"{job.id} {job.state}: {job.message or job.reason}")
        if time.monotonic() > give_up:
            raise TimeoutError
        backoff.pause()
        with backoff:
            job, record = session.load(job.id), session.read_record(RECORDS, job.id, Staffing)
            if first := next(iter(record.jobs), record.failed or (replica and replica.id)):
                replica = session.load(first)
            news = time.monotonic() - began > _QUIET_SECONDS and _progress(session, record)
            if news and news != said:
                say(said := news)
    return job


def start(session: Session, arguments: Namespace, command: list[str]) -> tuple[Job, str | None]:
    """Returns the proxy's job once a replica is healthy, and its token if one was generated."""
    give_up = time.monotonic() + (arguments.timeout or math.inf)
    request, made_up = _request(session, arguments, command)
    if not request.options.get("node_env", session.overview().settings.node_env):
        need("serving", "aiohttp", "uvloop")
    if other := own_service(session, name := request.spec.name):
        raise BadInput(f"{other.id} is called {name} already; cancel it, or give another --name")
    job = session.submit(request)[0]
    say(f"queued {job.id} ({name}); waiting for it to answer")
    with cancelling(session, job):
        job = await_answer(session, job, arguments.timeout)
        return _await_replica(session, job, give_up), made_up
