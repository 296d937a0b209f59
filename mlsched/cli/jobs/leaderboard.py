"""`leaderboard`: ranking the jobs of a sweep by their metric."""

from mlsched.api import arrays
from mlsched.api.session import Session
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_csv, print_json, print_table, say, shorten
from mlsched.model import values, wording


def leaderboard(parser: Parser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="sweeps, arrays or jobs")
    parser.add_argument(
        "--top", type=checked(values.whole(1, 10**9)), metavar="N", help="show only the best N"
    )
    parser.add_csv()
    arguments = parser.read()
    session = Session(arguments.url)
    jobs = {j.id: j for given in arguments.ids for j in session.trials(session.load(given))}
    if len(goals := {(job.spec.metric, job.spec.mode) for job in jobs.values()}) > 1:
        parser.error("these jobs differ in their --metric or --mode, so they cannot be ranked")
    metric, mode = goals.pop()
    everyone = arrays.leaderboard(jobs.values(), session.overview().now)
    rows = everyone[: arguments.top]
    names = list(dict.fromkeys(name for row in rows for name in row["parameters"]))
    if arguments.json:
        print_json(rows)
    elif arguments.csv:
        columns = [column for column in rows[0] if column != "parameters"]
        print_csv(
            [*columns, *names],
            ([*map(row.get, columns), *map(row["parameters"].get, names)] for row in rows),
        )
    else:
        print_table(
            ("ID", *names, f"BEST {metric}", "LAST", "STEP", "STATE", "CORE TIME"),
            (
                (
                    row["id"],
                    *(shorten(row["parameters"].get(name, "-"), 30) for name in names),
                    *(row["best"], row["value"], row["step"], row["reason"] or row["state"]),
                    wording.duration(3600 * row["core_hours"]),
                )
                for row in rows
            ),
        )
    cores, gpus = (sum(row[kind] for row in everyone) for kind in ("core_hours", "gpu_hours"))
    cost = f"{cores:.3g} core-hours" + f" and {gpus:.3g} GPU-hours" * bool(gpus)
    say(
        f"{arrays.tally(jobs.values())}; {cost}; {'lower' if mode == 'min' else 'higher'} is better"
    )
    if everyone[0]["best"] is None and any(job.state.finished for job in jobs.values()):
        say(f"no job has reported {metric}; if they print another value, submit with --metric NAME")
