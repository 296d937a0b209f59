"""The `serve` command, which starts a service for one model or for any HTTP server."""

from argparse import Namespace

from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, say
from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.serving.catalogue import BUILT_IN, DEFAULT_SCALE, HUB_TASKS, MAX_SIZE
from mlsched.serving.cli import serve_command, serve_model
from mlsched.serving.cli.gateways import JOB_OPTIONS, add_gateway_options, tell_secrets
from mlsched.serving.servers.settings import MOST_REPLICAS
from mlsched.serving.views import service_url

_OF_A_MODEL = (
    *("slo", "max_size", "batch_size", "threshold", "scale"),
    *("task", "trust_remote_code", "allow_pickle", "eager"),
)
_OF_A_COMMAND = ("health", "replicas", "concurrency")


def _target(value: object) -> float:
    if str(value).strip().replace(".", "").isdecimal():
        raise ValueError("expected a unit, as in 25ms")
    try:
        return values.between(1e-6, 3600)(values.seconds(value))
    except ValueError:
        raise ValueError("expected a duration such as 25ms, up to 1h") from None


def _path(value: object) -> str:
    path = "/" + str(value).lstrip("/")
    if "://" in path or not (path.isascii() and path.isprintable() and len(path) < 2000):
        raise ValueError("expected a path such as /health")
    return path


def _add_model_options(parser: Parser) -> None:
    add, size = parser.add_argument, checked(values.whole(1, MAX_SIZE))
    text = f"the p95 latency target (default {serve_model.SLO_SECONDS:g}s)"
    add("--slo", type=checked(_target), metavar="DURATION", help=text)
    text = f"the largest query (default 1024 items, or {MAX_SIZE} tokens)"
    add("--max-size", type=size, metavar="N", help=text)
    text = "the most items, or tokens, that a core takes at once"
    add("--batch-size", type=size, metavar="N", help=text)
    add("--threshold", type=size, metavar="N", help="queries of this size or more go to a GPU")
    scale = checked(values.between(1e-6, 1))
    add("--scale", type=scale, help=f"scale a built-in model's tables (default {DEFAULT_SCALE})")
    add("--task", choices=HUB_TASKS, help="what an hf: model is for (default: what it says)")
    add("--trust-remote-code", action="store_true", help="run the code that an hf: model brings")
    add("--allow-pickle", action="store_true", help="load an hf: model that has no safetensors")
    add("--eager", action="store_true", help="run it in eager torch, even if another way is faster")


def _add_command_options(parser: Parser) -> None:
    add = parser.add_argument
    text = "a path that answers once a COMMAND is ready (default: its port is open)"
    add("--health", type=checked(_path), metavar="PATH", help=text)
    replicas = checked(values.span(0, MOST_REPLICAS))
    add("--replicas", type=replicas, metavar="N|MIN:MAX", help="copies of a COMMAND (default 1)")
    text = "the open requests at which a replica is fully loaded (default 2)"
    add("--concurrency", type=checked(values.whole(1, 100_000)), metavar="N", help=text)


def _read(parser: Parser) -> tuple[Namespace, list[str]]:
    parser.usage = f"{parser.prog} [options] MODEL\n       {parser.prog} [options] -- COMMAND..."
    add, words = parser.add_argument, parser.arguments
    end = words.index("--") if "--" in words else len(words)
    parser.arguments, command = words[:end], words[end + 1 :]
    text = f"hf:ORG/MODEL, FILE.pt2, FILE.py:FUNCTION or {', '.join(BUILT_IN)}"
    add("model", nargs="?", metavar="MODEL", help=text)
    add("--name", help="the service's name (default: the model's or the command's)")
    cpus = checked(values.span(1, 100_000))
    text = "a model's cores, with an engine each; or those of each replica"
    add("--cpus", type=cpus, metavar="N|MIN:MAX", help=text)
    _add_model_options(parser)
    _add_command_options(parser)
    add_gateway_options(parser, JOB_OPTIONS)
    arguments = parser.read()
    if bool(arguments.model) == bool(command):
        parser.error("give either a MODEL, or a COMMAND after --")
    for name in _OF_A_MODEL if command else _OF_A_COMMAND:
        if getattr(arguments, name):
            kind = "a MODEL" if command else "a COMMAND after --"
            raise BadInput(f"--{name.replace('_', '-')} is for {kind}")
    return arguments, command


def serve(parser: Parser) -> None:
    arguments, command = _read(parser)
    if command:
        job, made_up = serve_command.start(session := Session(arguments.url), arguments, command)
    else:
        source = serve_model.read_source(arguments)
        job, made_up = serve_model.start(session := Session(arguments.url), arguments, source)
    url = service_url(job, cluster := session.overview())
    tell_secrets(job, made_up)
    if arguments.json:
        print_json(job_view(job, cluster) | {"url": url, "token": made_up})
    else:
        route = "" if command else f" at /v2/models/{job.spec.name}/infer"
        say(f"{job.id} answers{route}, until `mlsched cancel {job.id}`")
        print(url)
