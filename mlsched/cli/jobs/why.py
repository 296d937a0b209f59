"""`why`: explaining a job's wait and its priority."""

from typing import Any

from mlsched.api.display import printable
from mlsched.api.forecasts import forecast_text
from mlsched.api.session import Session
from mlsched.api.why import term_sources, why_view
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import clock, print_json, print_table
from mlsched.model import wording
from mlsched.model.job import State


def why(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="a job or an array")
    arguments = parser.read()
    session = Session(arguments.url)
    job, cluster = session.next_in_line(arguments.id), session.overview()
    view = why_view(job, cluster, session.family(job))
    if arguments.json:
        print_json(view)
        return
    stop = job.attempt and (job.attempt.stop or (job.attempt.is_frozen and "being suspended"))
    cause = view["waiting"] or job.message or stop or job.reason
    print(
        printable(f"{job.id} {job.state}" + (f": {cause}" if cause and cause != job.state else ""))
    )
    if view["expected_start"]:
        soon = wording.duration(view["expected_start"] - cluster.now)
        print(f"expected start: {clock(view['expected_start'])} (in {soon})")
    if view["restarts_from_zero"]:
        print("it lost its work when it was preempted, so it will not be restarted again")
    if view["gives_way_by"] == "suspension":
        print("nothing shows that it saves, so it gives way by being suspended in place")
    elif job.spec.preemptible and view["unsuspendable"] and not view["gives_way_by"]:
        print(
            printable(f"it does not give way, as it cannot be suspended: {view['unsuspendable']}")
        )
        print("  nor does it call should_stop or use a known trainer, so a restart would lose work")
    if (view["protected_until"] or 0) > cluster.now:
        left = wording.duration(view["protected_until"] - cluster.now)
        print(f"it cannot be preempted for another {left}")
    if view["stop_withheld"] or view["doubt"]:
        print(printable(view["stop_withheld"] or f"its curve is in doubt: {view['doubt']}"))
    if view["stop_withheld"] and not view["doubt"]:
        print(
            "  it does not call should_stop, handle SIGTERM or use a known trainer, and has "
            "written no checkpoint; --stop-unsaved would let the rule end it all the same"
        )
    if ahead := view["forecast"]:
        print(printable(f"{job.spec.metric} is in its {ahead['phase']} phase; forecast:"))
        print(*(f"  {printable(line)}" for line in forecast_text(job, ahead)), sep="\n")
    if size := view["size"]:
        print(_size(size))
    if view["gpu_speeds"]:
        print(printable(f"its speed: {', '.join(map(_speed_on, view['gpu_speeds']))}"))
    if view["model"]:
        print(
            f"{'decided by' if job.state is State.QUEUED else 'started by'} model {view['model']}"
        )
    if abs(lead := view["lead_seconds"]) >= 1 and view["policy"] in ("auto", "dl2"):
        print(
            f"fair share: {job.user} has had {wording.duration(abs(lead))} of the cluster "
            f"{'more' if lead > 0 else 'less'} than an equal share; the least goes first"
        )
    if view["terms"]:
        print(f"priority {view['priority']:.3f} under policy {view['policy']}:")
        sources = term_sources(view["factors"])
        print_table(
            None,
            (
                (f"  {name}", f"{term:.3f}", sources.get(name, ""))
                for name, term in view["terms"].items()
            ),
        )


def _size(size: dict[str, Any]) -> str:
    has = f"it has {wording.count(size['workers'], 'worker')}, of {size['least']} to {size['most']}"
    if not size["speedups"]:
        return f"{has}; its reports have not shown its speed yet"
    seen = ", ".join(f"{speedup:.1f}x with {n}" for n, speedup in size["speedups"].items())
    return f"{has}; its family's measured speed is {seen}"


def _speed_on(each: dict[str, Any]) -> str:
    return f"{each['speedup']:.1f}x on {each['gpu_type']}" + " (a guess)" * (not each["measured"])
