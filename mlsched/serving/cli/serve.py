"""The `serve` command, which starts a service for one model."""

from argparse import Namespace
from pathlib import Path

from mlsched.api.request import Request
from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.cli.extras import need_serving
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, say
from mlsched.errors import BadInput
from mlsched.model import ids, values
from mlsched.serving.catalogue import BUILT_IN, DEFAULT_SCALE, Source, parse_source
from mlsched.serving.cli.gateways import (
    add_gateway_options,
    await_answer,
    cancelling,
    gateway_request,
    tell_secrets,
)
from mlsched.serving.lookup import own_service
from mlsched.serving.service import MAX_SIZE, Service, Tuning
from mlsched.serving.views import service_url

_JOB_OPTIONS = ("gpus", "gpu_mem", "mem", "env", "cwd", "require", "snapshot", "node_env")


def _target(value: object) -> float:
    if str(value).strip().replace(".", "").isdecimal():
        raise ValueError("expected a unit, as in 25ms")
    try:
        return values.between(1e-6, 3600)(values.seconds(value))
    except ValueError:
        raise ValueError("expected a duration such as 25ms, up to 1h") from None


def _read(parser: Parser) -> Namespace:
    add, size = parser.add_argument, checked(values.whole(1, MAX_SIZE))
    add("model", metavar="MODEL", help=f"FILE.pt2, FILE.py:FUNCTION or {', '.join(BUILT_IN)}")
    add("--name", help="the service's name, also in its URL (default: the model's)")
    text = "the p95 latency target"
    add("--slo", required=True, type=checked(_target), metavar="DURATION", help=text)
    cpus = checked(values.span(1, 100_000))
    add("--cpus", type=cpus, default=(1, 1), metavar="N|MIN:MAX", help="cores, with an engine each")
    add("--max-size", type=size, default=1024, metavar="N", help="the largest query (default 1024)")
    add("--batch-size", type=size, metavar="N", help="the most items that a core takes at once")
    add("--threshold", type=size, metavar="N", help="queries of this size or more go to a GPU")
    scale = checked(values.between(1e-6, 1))
    add("--scale", type=scale, help=f"scale a built-in model's tables (default {DEFAULT_SCALE})")
    add_gateway_options(parser, _JOB_OPTIONS)
    return parser.read()


def _request(session: Session, arguments: Namespace, source: Source) -> tuple[Request, str | None]:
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
    return gateway_request(session, arguments, name, service, options, [arguments.model])


def serve(parser: Parser) -> None:
    arguments = _read(parser)
    source, session = parse_source(arguments.model), Session(arguments.url)
    request, made_up = _request(session, arguments, source)
    name = request.spec.name
    if not request.options.get("node_env", session.overview().settings.node_env):
        need_serving()
        if source.kind != "built-in" and not Path(request.spec.cwd, source.name).is_file():
            raise BadInput(f"there is no file {Path(request.spec.cwd, source.name)}")
    if other := own_service(session, name):
        raise BadInput(f"{other.id} is called {name} already; cancel it, or give another --name")
    job = session.submit(request)[0]
    say(f"queued {job.id} ({name}); waiting for it to answer")
    with cancelling(session, job):
        job = await_answer(session, job, arguments.timeout)
    url = service_url(job, cluster := session.overview())
    tell_secrets(job, made_up)
    if arguments.json:
        print_json(job_view(job, cluster) | {"url": url, "token": made_up})
    else:
        say(f"{job.id} answers at /v2/models/{name}/infer, until `mlsched cancel {job.id}`")
        print(url)
