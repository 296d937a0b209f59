"""`serve MODEL`: starting a model's service, or giving a running one a new version."""

import os
import shutil
from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from mlsched.api.request import Request
from mlsched.api.session import Session
from mlsched.cli.extras import need, need_serving
from mlsched.cli.terminal import say
from mlsched.errors import BadInput
from mlsched.model import ids
from mlsched.model.job import Job
from mlsched.serving.catalogue import HUB_PREFIX, Source, parse_source
from mlsched.serving.cli.gateways import JOB_OPTIONS, await_answer, cancelling, gateway_request
from mlsched.serving.cli.updates import in_force, update
from mlsched.serving.lookup import own_service
from mlsched.serving.service import (
    Release,
    Service,
    Tuning,
    service_of,
)

SLO_SECONDS = 5.0


def read_source(arguments: Namespace) -> Source:
    if Path(arguments.cwd or "", arguments.model, "config.json").is_file():
        arguments.model = HUB_PREFIX + arguments.model
    source = parse_source(arguments.model)
    if arguments.scale and source.kind != "built-in":
        raise BadInput("--scale is for the built-in models")
    of_the_hub = arguments.task or arguments.trust_remote_code or arguments.allow_pickle
    if of_the_hub and source.kind != "hub":
        raise BadInput("--task, --trust-remote-code and --allow-pickle are for hf: models")
    if arguments.threshold and not (arguments.gpus not in (None, "0") or arguments.gpu_mem):
        raise BadInput("--threshold sends queries to a GPU, so it needs --gpus")
    return source


def _name(arguments: Namespace, source: Source) -> str:
    path = Path(os.path.abspath(source.name.partition("@")[0]))
    own = ids.tidy_name(path.name if source.kind == "hub" else Path(source.name).stem)
    return ids.check_name(arguments.name or own, "service")


def _loading(arguments: Namespace, source: Source, uses_node_env: bool) -> Service:
    """The settings that belong to one version of the model."""
    python = "python" if uses_node_env else shutil.which("python") or shutil.which("python3")
    return Service(
        arguments.slo or SLO_SECONDS,
        arguments.cpus[1] if arguments.cpus else 1,
        max_size=arguments.max_size,
        scale=arguments.scale,
        python=python if python and source.kind in ("python", "export") else "",
        task=arguments.task or "",
        allows_code=arguments.trust_remote_code,
        allows_pickles=arguments.allow_pickle,
        is_eager=arguments.eager,
        tuning=Tuning(arguments.batch_size, arguments.threshold),
    )


def _check_here(source: Source, cwd: str) -> None:
    need_serving()
    if source.kind == "hub":
        need("a Hugging Face model", "transformers", "sentence_transformers", "PIL")
    elif source.kind != "built-in" and not Path(cwd, source.name).is_file():
        raise BadInput(f"there is no file {Path(cwd, source.name)}")


def start(session: Session, arguments: Namespace, source: Source) -> tuple[Job, str | None]:
    """Returns the job once it answers, and its token if one was generated."""
    name, uses_node_env = _name(arguments, source), arguments.node_env
    uses_node_env = session.overview().settings.node_env if uses_node_env is None else uses_node_env
    options = {option: getattr(arguments, option) for option in JOB_OPTIONS}
    options["cpus"] = arguments.cpus[0] if arguments.cpus else 1
    loading = _loading(arguments, source, uses_node_env)
    request, made_up = gateway_request(
        session, arguments, name, loading, options, [arguments.model]
    )
    if not uses_node_env:
        _check_here(source, request.spec.cwd)
    if running := own_service(session, name):
        return _update(session, arguments, running, request, loading), None
    job = session.submit(request)[0]
    say(f"queued {job.id} ({name}); waiting for it to answer")
    with cancelling(session, job):
        return await_answer(session, job, arguments.timeout), made_up


def _check_updatable(arguments: Namespace, job: Job, service: Service, request: Request) -> None:
    old, new = job.spec, request.spec
    advice = "cancel it, or give another --name"
    if service.deployment or service.server or not job.port or old.tree or new.tree:
        raise BadInput(f"{job.id} is called {old.name} already, and takes no update; {advice}")
    same = {
        "cpus": arguments.cpus == (old.cpus, service.max_cpus),
        "gpus": new.gpus == old.gpus,
        "gpu_mem": new.gpu_mem_mib == old.gpu_mem_mib,
        "gpu_type": new.gpu_types == old.gpu_types,
        "mem": new.mem_mib == old.mem_mib,
        "require": new.require == old.require,
        "listen": arguments.listen in ((service.host, service.port), (service.host, job.port)),
    }
    for name, is_same in same.items():
        if getattr(arguments, name) and not is_same:
            flag = f"--{name.replace('_', '-')}"
            raise BadInput(f"{job.id} is called {old.name} already, with another {flag}; {advice}")
    if arguments.env or arguments.tls_cert:
        say(f"{job.id} keeps the variables, token and certificate that it started with")


def _update(
    session: Session, arguments: Namespace, job: Job, request: Request, loading: Service
) -> Job:
    service, old = service_of(job.spec), in_force(job).service
    assert service
    _check_updatable(arguments, job, service, request)
    loading = replace(
        loading,
        slo_seconds=arguments.slo or old.slo_seconds,
        max_size=arguments.max_size or old.max_size,
    )
    also = {"tuning": loading.tuning} if arguments.batch_size or arguments.threshold else {}
    say(f"{job.id} is loading {arguments.model}, and answers with its old version meanwhile")
    release = Release(0, arguments.model, loading, request.spec.cwd)
    return update(session, job, release, arguments.timeout, **also)
