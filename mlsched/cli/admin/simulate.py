"""`simulate`: comparing policies on a trace or a generated workload."""

from argparse import Namespace
from collections.abc import Collection
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path

from mlsched.cli.extras import need
from mlsched.cli.files import replacing
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, progress_bar, say
from mlsched.errors import BadInput
from mlsched.local.config import parse_overrides
from mlsched.model import values, wording
from mlsched.registry import PLACEMENTS, POLICIES, known_name
from mlsched.scheduling.policies.base import make_policy
from mlsched.sim import comparison, engine
from mlsched.sim.machines import choose_machines
from mlsched.sim.readers import read_trace
from mlsched.sim.results import Result, write_jobs
from mlsched.sim.setup import POOL, describe_job, prepare
from mlsched.sim.trace import Machine, Trace, set_preemptible
from mlsched.sim.workloads import dl2, mlfs, uberun
from mlsched.spec.documents import read_model

MAX_JOBS = 1_000_000
_SHARES = {"all": 1.0, "none": 0.0}
_DL2_OPTIONS = ("arrivals", "lengths", "estimate_error")


def _share(given: object) -> float:
    word = str(given).strip().lower()
    with suppress(ValueError):
        number = float(word[:-1]) / 100 if word.endswith("%") else _SHARES.get(word, word)
        return values.between(0, 1)(number)
    raise ValueError("expected all, none, or a share such as 0.3")


def _read(parser: Parser) -> Namespace:
    add, duration = parser.add_argument, checked(values.seconds)
    add("trace", nargs="?", type=Path, metavar="TRACE", help="a trace file, in any known format")
    add(
        "--workload",
        type=checked(values.choice("mlfs", "dl2", "uberun")),
        metavar="mlfs|dl2|uberun",
        help="generate the jobs, instead of reading a trace",
    )
    add(
        "--jobs",
        type=checked(values.whole(1, MAX_JOBS)),
        metavar="N",
        help="how many jobs to generate, or to take from the start of the trace",
    )
    add(
        "--seed",
        type=checked(values.whole(0, 2**53)),
        default=0,
        metavar="N",
        help="the random seed of a workload (default 0)",
    )
    add(
        "--cluster",
        metavar="NODESxGPUS|FILE",
        help="the nodes to simulate (default: the trace's own; +2x4:a100 adds to those)",
    )
    add(
        "--policy",
        metavar="A,B,...",
        help=f"the policies to compare (default auto): {', '.join(POLICIES)}",
    )
    add(
        "--placement",
        metavar="A,B,...",
        help=f"the placements to compare (default: the policy's): {', '.join([*PLACEMENTS, POOL])}",
    )
    add("--profiles", type=Path, metavar="DIR", help="a folder of measured speeds and curves")
    add("--model", type=Path, metavar="FILE", help="a file that `policy train` wrote")
    add("--round", type=duration, metavar="SECONDS", help="schedule only this often")
    add(
        "--restart-cost",
        type=duration,
        default=0.0,
        metavar="SECONDS",
        help="the time that each start of a job takes (default 0)",
    )
    add(
        "--preemptible",
        type=checked(_share),
        metavar="all|none|SHARE",
        help="which jobs may give way, whatever the trace says",
    )
    add("--adapt-batch", action="store_true", help="let policies choose batch sizes")
    add("--cold", action="store_true", help="let no job learn from another job's history")
    add("--load-control", action="store_true", help="apply the stop rules that the jobs chose")
    add(
        "--arrivals",
        type=checked(values.choice(*dl2.ARRIVALS)),
        metavar="|".join(dl2.ARRIVALS),
        help="how the jobs of the dl2 workload arrive (default google)",
    )
    add(
        "--lengths",
        type=checked(values.choice(*dl2.LENGTHS)),
        metavar="|".join(dl2.LENGTHS),
        help="the distribution of job lengths in the dl2 workload (default fixed)",
    )
    add(
        "--estimate-error",
        type=checked(values.between(0, 0.9)),
        metavar="SHARE",
        help="the error in the dl2 workload's estimates of length and speed (default 0)",
    )
    add("--report", type=Path, metavar="FILE.html", help="write a page with plots")
    add("--per-job", type=Path, metavar="FILE.csv", help="write each job's result")
    parser.add_settings()
    arguments = parser.read(url=False)
    if (arguments.trace is None) == (arguments.workload is None):
        parser.error("give a TRACE or a --workload, and not both")
    if arguments.workload != "dl2" and any(getattr(arguments, o) is not None for o in _DL2_OPTIONS):
        parser.error("--arrivals, --lengths and --estimate-error go with --workload dl2")
    if arguments.report:
        need("--report", "matplotlib")
    for output in filter(None, (arguments.report, arguments.per_job)):
        if arguments.trace and output.resolve() == arguments.trace.resolve():
            raise BadInput(f"{output} is the trace itself; write to another file")
    if arguments.report and arguments.report == arguments.per_job:
        parser.error("--report and --per-job need a file each")
    return arguments


def _names(given: str, known: Collection[str], kind: str) -> list[str]:
    parts = [part for part in given.split(",") if part.strip()] or [given]
    return list(dict.fromkeys(known_name(part, known, kind) for part in parts))


def _load(arguments: Namespace) -> Trace:
    if arguments.profiles and not arguments.profiles.exists():
        raise BadInput(f"--profiles {arguments.profiles}: no such folder")
    if arguments.workload == "mlfs":
        return mlfs.generate(arguments.jobs, arguments.seed, arguments.profiles)
    if arguments.workload == "uberun":
        return uberun.generate(arguments.jobs, arguments.seed)
    if arguments.workload == "dl2":
        options = {name: value for name in _DL2_OPTIONS if (value := getattr(arguments, name))}
        return dl2.generate(arguments.jobs, arguments.seed, arguments.profiles, **options)
    trace = read_trace(arguments.trace, arguments.profiles, arguments.cluster)
    trace.jobs = sorted(trace.jobs, key=lambda job: job.submitted_at)[: arguments.jobs]
    return trace


def simulate(parser: Parser) -> None:
    arguments = _read(parser)
    settings = parse_overrides(arguments.set)
    policies = _names(arguments.policy or settings.get("policy", "auto"), POLICIES, "policy")
    placements: list[str | None] = [None]
    if given := arguments.placement or settings.get("placement"):
        placements = [*_names(given, [*PLACEMENTS, POOL], "placement")]
    learned = [policy for policy in policies if POLICIES[policy].model_kind]
    if arguments.model and not (learned := learned or [p for p in policies if p == "auto"]):
        raise BadInput("--model goes with a policy that is trained: auto, mlf-rl, mlfs or dl2")
    weights = read_model(arguments.model) if arguments.model else b""
    arguments.learned = {name: make_policy(name, weights, str(arguments.model)) for name in learned}
    trace = _load(arguments)
    if arguments.preemptible is not None:
        set_preemptible(trace, arguments.preemptible, arguments.seed)
    machines = choose_machines(trace, arguments.cluster)
    if arguments.load_control and not any(j.spec.has_rule for j in trace.jobs):
        trace.notes.append(
            "--load-control changes nothing: these jobs replay their recorded lengths"
        )
    if arguments.adapt_batch and not any(job.work.adaptive for job in trace.jobs):
        trace.notes.append(
            "--adapt-batch changes nothing: only Pollux's and Sia's jobs have noise scales"
        )
    say(_describe(trace, machines))
    for note in trace.notes:
        say(note)
    with ExitStack() as stack:
        report, per_job = (
            path and stack.enter_context(replacing(path))
            for path in (arguments.report, arguments.per_job)
        )
        results = [
            _run(trace, machines, policy, placement, settings, arguments)
            for policy, placement in product(policies, placements)
        ]
        if per_job:
            write_jobs(per_job, results)
        if report:
            from mlsched.sim.report import render

            title = (
                arguments.trace.name if arguments.trace else f"{trace.kind}, seed {arguments.seed}"
            )
            notes = [_describe(trace, machines), *trace.notes]
            report.write(render(title, parser.arguments, notes, results))
    summaries = [result.summary() for result in results]
    if arguments.json:
        print_json(summaries)
    else:
        print_table(*comparison.table(summaries))


def _describe(trace: Trace, machines: list[Machine]) -> str:
    jobs, nodes = wording.count(len(trace.jobs), "job"), wording.count(len(machines), "node")
    gpus, cores = sum(m.gpus for m in machines), sum(m.cpus for m in machines)
    devices = wording.count(gpus, "GPU") if gpus else wording.count(cores, "core")
    return f"simulating {jobs} ({trace.kind}) on {nodes} with {devices}"


def _run(
    trace: Trace,
    machines: list[Machine],
    policy: str,
    placement: str | None,
    settings: dict[str, object],
    arguments: Namespace,
) -> Result:
    setup = prepare(
        trace,
        machines,
        policy,
        placement,
        settings=settings,
        round_seconds=arguments.round,
        restart_seconds=arguments.restart_cost,
        load_control=arguments.load_control,
        adapt_batch=arguments.adapt_batch,
        is_cold=arguments.cold,
        instance=arguments.learned.get(policy),
    )
    if setup.left_out:
        note = (
            f"left out {wording.count(len(setup.left_out), 'job')} too large for the cluster: "
            + describe_job(setup.left_out[0])
        )
        if note not in trace.notes:
            trace.notes.append(note)
            say(note)
    with progress_bar(f"{policy}, {setup.placement}", len(setup.jobs)) as show:
        return engine.simulate(setup, show)
