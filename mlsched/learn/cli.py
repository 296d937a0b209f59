"""The `policy train` command."""

import shlex
import tempfile
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from mlsched.cli.admin.history import export
from mlsched.cli.extras import need
from mlsched.cli.files import check_suffix, replacing
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, progress_bar, say
from mlsched.errors import BadInput
from mlsched.learn import weights
from mlsched.local.config import parse_overrides
from mlsched.model import values, wording
from mlsched.registry import POLICIES, known_name

if TYPE_CHECKING:
    from mlsched.learn.candidate import Score
    from mlsched.learn.training import CurvePoint

ITERATIONS = 24
_MOST_JOBS = 100_000


def _read(parser: Parser) -> Namespace:
    add, duration = parser.add_argument, checked(values.seconds)
    add("name", metavar="NAME", help="the policy to train: auto, mlf-rl, mlfs or dl2")
    add("trace", nargs="?", type=Path, metavar="TRACE", help="learn from this file's jobs")
    add("--history", action="store_true", help="learn from the cluster's own past")
    workload = checked(values.choice("mlfs", "dl2"))
    iterations, seed = checked(values.whole(0, 10**5)), checked(values.whole(0, 2**53))
    text = "learn from generated jobs (default: as in the policy's paper)"
    add("--workload", type=workload, metavar="mlfs|dl2", help=text)
    text = "the simulated cluster (default: the trace's own, or a small one)"
    add("--cluster", metavar="NODESxGPUS|FILE", help=text)
    add("--jobs", type=checked(values.whole(2, _MOST_JOBS)), metavar="N", help="jobs per episode")
    add("--profiles", type=Path, metavar="DIR", help="a folder of measured speeds and curves")
    add("--round", type=duration, default=0.0, metavar="SECONDS", help="schedule only this often")
    text = "the time that each start of a job takes"
    add("--restart-cost", type=duration, default=0.0, metavar="SECONDS", help=text)
    add("--teacher", metavar="POLICY", help="imitate this policy first (default mlf-h or drf)")
    add("--model", type=Path, metavar="FILE", help="continue from these weights, without imitation")
    text = "iterations of reinforcement; 0 only imitates"
    add("--iterations", type=iterations, metavar="N", help=text)
    add("--seed", type=seed, default=0, metavar="N", help="the random seed (default 0)")
    add("--out", type=Path, metavar="FILE", help="the model to write (default: named after NAME)")
    text = "draw the learning curve here (default: beside the weights)"
    add("--plot", type=Path, metavar="FILE.png|svg", help=text)
    add("--resume", action="store_true", help="continue an interrupted run")
    parser.add_settings()
    arguments = parser.read()
    if sum(map(bool, (arguments.trace, arguments.history, arguments.workload))) > 1:
        parser.error("give only one of TRACE, --history and --workload")
    if arguments.history and arguments.resume:
        parser.error("--resume needs the same jobs; write them to a file with `history export`")
    if arguments.profiles and not arguments.profiles.exists():
        raise BadInput(f"--profiles {arguments.profiles}: no such folder")
    arguments.name = known_name(arguments.name, POLICIES, "policy")
    suffix = "toml" if arguments.name == "auto" else "safetensors"
    arguments.out = arguments.out or Path(f"{arguments.name}.{suffix}")
    if not arguments.out.name:
        raise BadInput(f"--out {arguments.out}: expected a file")
    if arguments.name != "auto":
        check_suffix(plot := arguments.plot or arguments.out.with_suffix(".png"))
        arguments.plot = plot
    files = [each.resolve() for each in (arguments.out, arguments.plot, arguments.trace) if each]
    if len(set(files)) < len(files):
        raise BadInput("the trace, --out and --plot need a file each")
    return arguments


def train(parser: Parser) -> None:
    arguments = _read(parser)
    if arguments.name == "auto":
        from mlsched.learn import auto_cli

        auto_cli.train(arguments)
        return
    if not (kind := POLICIES[arguments.name].model_kind):
        raise BadInput(f"{arguments.name} is not a learned policy; train auto, mlf-rl, mlfs or dl2")
    need("training", "torch", "matplotlib")
    from mlsched.learn.episodes import EpisodeSource
    from mlsched.learn.training import Training, usual_teacher

    teacher = known_name(arguments.teacher or usual_teacher(kind), POLICIES, "policy")
    if usual_teacher(kind, teacher) != teacher:
        able = ", ".join(name for name in POLICIES if usual_teacher(kind, name) == name)
        raise BadInput(f"{teacher} cannot teach {kind}; choose from {able}")
    start = arguments.model and weights.load(arguments.model, kind)
    iterations = ITERATIONS if arguments.iterations is None else arguments.iterations
    checkpoint = arguments.out.with_name(f"{arguments.out.name}.run")
    with ExitStack() as stack:
        out, picture = (stack.enter_context(replacing(p)) for p in (arguments.out, arguments.plot))
        trace = arguments.trace
        if arguments.history:
            trace = Path(stack.enter_context(tempfile.TemporaryDirectory()), "history")
            export(arguments.url, trace)
        source = EpisodeSource(
            None if trace else arguments.workload or ("dl2" if kind == "dl2" else "mlfs"),
            trace,
            *(arguments.cluster, arguments.jobs, arguments.profiles),
            *(arguments.round, arguments.restart_cost, parse_overrides(arguments.set)),
            arguments.seed,
        )
        run = Training(kind, source, teacher, iterations, start, checkpoint)
        stack.enter_context(closing(run))
        if arguments.resume:
            run.resume()
        origin = f"going on from {arguments.model}" if start else f"imitating {teacher}"
        origin = f"resuming after iteration {run.done}" if arguments.resume else origin
        say(f"training {kind}: {origin}, up to {wording.count(iterations, 'iteration')}")
        with progress_bar(kind, iterations or 1) as show:
            run.run(show)
        rivals = dict.fromkeys((teacher, "auto"))
        scores = {name: run.score("held-out", name) for name in rivals}
        scores["start" if start else "imitation"] = run.score("held-out", kind, run.first)
        scores[kind] = run.score("held-out", kind, run.best)
        out.buffer.write(weights.dump(run.best, _command(parser.arguments)))
        lines = {teacher: run.score("validation", teacher)}
        _draw(picture.buffer, arguments.plot.suffix[1:].lower(), kind, run.curve, lines)
    checkpoint.unlink(missing_ok=True)
    say(f"wrote {arguments.out} and {arguments.plot}")
    say(f"to run it: mlsched policy use {arguments.name} --model {shlex.quote(str(arguments.out))}")
    held_out = [
        {"policy": name, "avg_jct": score.avg_jct, "deadline_ratio": score.deadline_ratio}
        for name, score in scores.items()
    ]
    if arguments.json:
        curve = [point._asdict() for point in run.curve]
        files = {"file": str(arguments.out.absolute()), "plot": str(arguments.plot.absolute())}
        print_json({**files, "held_out": held_out, "curve": curve})
    else:
        print_table(("ON HELD-OUT JOBS", "MEAN JCT", "ON TIME"), map(_row, held_out))


def _draw(
    file: BinaryIO, form: str, kind: str, curve: list["CurvePoint"], others: dict[str, "Score"]
) -> None:
    """Plot the learning curve, with a level line for each of the other policies."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    unit, seconds = ("hours", 3600) if curve[0].avg_jct > 7200 else ("minutes", 60)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([p.iteration for p in curve], [p.avg_jct / seconds for p in curve], "o-", label=kind)
    for index, (name, score) in enumerate(others.items(), 1):
        axes.axhline(score.avg_jct / seconds, color=f"C{index}", linestyle="--", label=name)
    axes.set(xlabel="iteration (0 is before reinforcement)", ylabel=f"mean JCT, {unit}")
    axes.set_title("On the validation episodes, simulated")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, format=form, dpi=150)


def _row(score: dict[str, Any]) -> tuple[object, ...]:
    ratio = score["deadline_ratio"]
    return score["policy"], wording.duration(score["avg_jct"]), ratio and f"{ratio:.1%}"


def _command(arguments: list[str]) -> str:
    """The command line for the weights' metadata, without the URL, which may hold a password."""
    pairs = zip(["", *arguments], arguments, strict=False)
    kept = [word for before, word in pairs if before != "--url" and not word.startswith("--url")]
    return shlex.join(["mlsched", "policy", "train", *kept])
