"""The `plan` command, which packs models onto devices."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from mlsched.cli.extras import need_estimator
from mlsched.cli.files import check_plot, replacing
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, say
from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.serving.cli import plan_view
from mlsched.serving.cli.gateways import add_gateway_options
from mlsched.serving.packing import PackingPlan, Problem
from mlsched.serving.planning.file import PlanFile, read_plan_file
from mlsched.serving.planning.planner import plan_and_baselines

_JOB_OPTIONS = ("env", "require", "snapshot", "node_env")


def _read(parser: Parser) -> Namespace:
    add, goal = parser.add_argument, checked(values.choice("cost", "goodput"))
    add("file", type=Path, metavar="FILE", help="devices and models, in TOML or YAML")
    text = "what to optimise (default: cost)"
    add("--goal", type=goal, default="cost", metavar="cost|goodput", help=text)
    add("--plot", type=Path, metavar="FILE", help="draw the plan, as .png, .svg or .pdf")
    add("--apply", action="store_true", help="deploy the plan, or update its deployment")
    add("--status", action="store_true", help="show the plan that is in force")
    add("--name", help="the deployment's name (default: the file's)")
    add_gateway_options(parser, _JOB_OPTIONS)
    arguments = parser.read()
    if arguments.apply and arguments.status:
        raise BadInput("give --apply or --status, not both")
    return arguments


def _problem(file: PlanFile, arguments: Namespace, to_deploy: bool) -> tuple[Problem, list[str]]:
    models, rooflines = file.models, list[str]()
    if to_deploy or not all(demand.profile for demand in models):
        need_estimator("a model's source")
        from mlsched.serving.cli.plan_models import examine

        models, rooflines = examine(file, arguments.file.parent, to_deploy)
    for name in rooflines:
        say(f"{name} was never calibrated, so its figures are rooflines; see `mlsched calibrate`")
    return Problem(file.devices, models, arguments.goal), rooflines


def _find(arguments: Namespace) -> tuple[PackingPlan, dict[str, Any]]:
    """The plan, and the further fields to print with it."""
    if arguments.status or arguments.apply:
        from mlsched.serving.cli.plan_apply import PlanTarget

        target = PlanTarget(arguments, _JOB_OPTIONS)
        if arguments.status:
            return target.status()
        target.check(file := read_plan_file(arguments.file))
        return target.apply(_problem(file, arguments, target.runs_as_here)[0])
    problem, rooflines = _problem(read_plan_file(arguments.file), arguments, False)
    found, others = plan_and_baselines(problem)
    baselines = {name: {"cost": p.cost, "goodput": p.goodput} for name, p in others.items()}
    return found, {"baselines": baselines, "rooflines": rooflines}


def plan(parser: Parser) -> int:
    arguments = _read(parser)
    if arguments.plot:
        check_plot(arguments.plot)
    with replacing(arguments.plot) if arguments.plot else nullcontext() as picture:
        found, about = _find(arguments)
        if picture:
            plan_view.draw(picture.buffer, arguments.plot, found)
    for short in found.unserved:
        say(plan_view.describe(short))
    if arguments.json:
        print_json(msgspec.to_builtins(found) | about)
    else:
        plan_view.show(found, about)
    is_failed = any(arguments.goal == "cost" or not s.is_servable for s in found.unserved)
    return int(is_failed and not arguments.status)
