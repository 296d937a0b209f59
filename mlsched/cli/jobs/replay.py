"""`replay`: trying the metric parser and stop rules on old logs."""

from importlib import import_module
from pathlib import Path

from mlsched.cli.jobs.options import add_option
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.errors import BadInput
from mlsched.model.arrays import Array
from mlsched.spec.building import build_spec
from mlsched.spec.options import parse_options

_OPTIONS = ("metric", "mode", "metric_regex", "steps", "stop", "target", "min_steps")


def replay(parser: Parser) -> None:
    parser.add_argument("logs", nargs="+", metavar="LOG", help="runs of one script, oldest first")
    for name in _OPTIONS:
        add_option(parser, name)
    arguments = parser.read(url=False)
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    sweep = Array(tuple(range(len(arguments.logs))), None) if arguments.stop == "halving" else None
    spec = build_spec(["replay"], parse_options(options), "/", 0.0, expands=sweep)
    replay_logs = import_module("mlsched_workers.replay").replay_logs
    try:
        rows = replay_logs(list(map(Path, arguments.logs)), spec, say)
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None
    header = ("FILE", "METRIC", "POINTS", "LAST STEP", "BEST", "STOPPED AT", "REASON")
    columns = ("file", "name", "points", "step", "best", "stopped_at", "reason")
    if arguments.json:
        print_json(rows)
    else:
        print_table(header, ([row[name] for name in columns] for row in rows))
    for row in rows:
        if row["doubt"]:
            say(f"{row['file']}: in doubt, so no stop rule acts: {row['doubt']}")
        elif not row["points"]:
            say(f"{row['file']}: no {spec.metric} was found; try --metric or --metric-regex")
