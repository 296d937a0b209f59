"""The `load` command, which sends generated queries to a service and reports their latency."""

import math
from argparse import Namespace

from mlsched.api.session import Session
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.errors import BadInput
from mlsched.model import values, wording
from mlsched.model.job import Job
from mlsched.serving.cli.gateways import given_token
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.lookup import find_service
from mlsched.serving.service import service_of
from mlsched.serving.tuning import traffic
from mlsched.serving.tuning.live import LiveService
from mlsched.serving.tuning.search import MISSES
from mlsched.serving.tuning.sizes import FORMS

MAX_QUERIES = 10_000_000


def add_service_and_sizes(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help="a service's name or id")
    parser.add_argument("--sizes", help=f"items in a query: {FORMS} (default: as in real queries)")


def connect(session: Session, arguments: Namespace) -> tuple[Job, LiveService]:
    job, url, name = find_service(session, arguments.name)
    certificate = service.certificate if (service := service_of(job.spec)) else None
    return job, LiveService(Endpoint(url, name, given_token(), certificate))


def load(parser: Parser) -> int:
    add_service_and_sizes(parser)
    add = parser.add_argument
    rate, seconds = checked(values.between(0.01, 1e6)), checked(values.positive_seconds)
    add("--rate", type=rate, default=10.0, help="queries a second (default 10)")
    add("--duration", type=seconds, default=10.0, help="how long to send queries (default 10s)")
    text = "the random seed (default 0)"
    add("--seed", type=checked(values.whole(0, 2**32)), default=0, help=text)
    arguments = parser.read()
    if arguments.rate * arguments.duration > MAX_QUERIES:
        raise BadInput(f"--rate times --duration is above the limit of {MAX_QUERIES:,} queries")
    service = connect(Session(arguments.url), arguments)[1]
    sizes, origin = service.sizes(arguments.sizes)
    say(f"{arguments.rate:g} a second for {wording.duration(arguments.duration)}; sizes: {origin}")
    queries = traffic.poisson(arguments.rate, arguments.duration, sizes, arguments.seed)
    result, slo_seconds = service.generator.run(queries), service.status.slo_seconds
    ranks = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
    view = {
        "sent": result.sent,
        "answered": len(result.latencies),
        "shed": result.shed,
        "failed": result.failed,
        "throughput": len(result.latencies) / max(arguments.duration, result.seconds),
        **{f"{name}_ms": 1000 * result.percentile(rank) for name, rank in ranks.items()},
        "slo_ms": 1000 * slo_seconds,
        "holds": result.missed(slo_seconds) <= MISSES,
        "lag_ms": 1000 * result.lag_seconds,
    }
    if result.lag_seconds > max(0.005, slo_seconds / 4):
        say("this generator fell behind its schedule, which counts in the latencies")
    if result.failed:
        say(f"{result.failed} failed; the first with: {result.error}")
    if arguments.json:
        print_json(view)
    else:
        print_table(None, [(name, None if v == math.inf else v) for name, v in view.items()])
    return 1 if result.failed else 0
