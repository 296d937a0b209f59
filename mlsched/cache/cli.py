"""The `profile` command, which prints and plots programs' cache profiles."""

from pathlib import Path
from typing import Any

from mlsched.api.display import printable
from mlsched.api.session import Session
from mlsched.cache import needs
from mlsched.cli.files import check_plot, replacing, save_lines
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import clock, print_json, print_table, say
from mlsched.errors import BadInput, UnknownJob
from mlsched.model import values, wording
from mlsched.model.cache import CacheProfile
from mlsched.model.family import Family
from mlsched.model.settings import Settings

_BAR = 30


def profile(parser: Parser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="ID|PROGRAM", help="a job or a program (default: all programs)")
    add("--plot", type=Path, metavar="FILE.png|svg", help="plot speed against cache size")
    arguments = parser.read()
    if arguments.plot:
        check_plot(arguments.plot)
    session = Session(arguments.url)
    cluster = session.overview()
    views = [
        _view(name, profile, family, cluster.settings, cluster.now)
        for name, family in _chosen(session, arguments.name).items()
        for profile in sorted(family.profiles, key=lambda profile: (profile.size, profile.spread))
    ]
    if arguments.plot and (drawn := [view for view in views if view["points"]]):
        with replacing(arguments.plot) as file:
            save_lines(file.buffer, arguments.plot, _panels(drawn))
    if arguments.json:
        print_json(views)
        return
    if not views:
        hint = "" if cluster.settings.placement == "sns" else ", which this cluster does not use"
        say(f"no profile yet; programs are profiled as they run under placement sns{hint}")
    for view in views:
        _print(view)


def _chosen(session: Session, given: str | None) -> dict[str, Family]:
    known = {n: f for n, f in sorted(session.families().items()) if f.profiles}
    if given is None:
        return known
    if found := {n: f for n, f in known.items() if n == given or n.endswith(f"/{given}")}:
        return found
    try:
        job = session.load(given)
    except UnknownJob:
        hint = values.suggest(given, known) if known else "none has a profile yet"
        raise BadInput(f"no job or profiled program {wording.excerpt(given)}; {hint}") from None
    return {job.family: session.family(job)}


def _view(
    name: str, profile: CacheProfile, family: Family, settings: Settings, now: float
) -> dict[str, Any]:
    alike = {each.spread: each for each in family.profiles if each.size == profile.size}
    compact = alike.get(1, profile)
    best = (compact if compact.points and compact.measure == profile.measure else profile).points[
        -1:
    ]
    need = needs.needs(alike, None).get(profile.spread)
    return {
        "program": name,
        "tasks": profile.size[0],
        "cpus": profile.size[1],
        "spread": profile.spread,
        "measured_at": profile.at,
        "stale": needs.is_stale(profile, settings, now),
        "measure": profile.measure,
        "method": profile.method,
        "noise": profile.noise,
        "takes_mib": profile.takes_mib,
        "needs_mib": need and need.mib,
        "points": [
            {"mib": p.mib, "speed": p.speed / best[0].speed, "bandwidth_gb_s": p.bandwidth / 1000}
            for p in profile.points
        ],
    }


def _title(view: dict[str, Any]) -> str:
    size = f"{wording.count(view['tasks'], 'task')} of {wording.count(view['cpus'], 'core')}"
    return printable(f"{view['program']}: {size}, spread {view['spread']}")


def _print(view: dict[str, Any]) -> None:
    print(f"{_title(view)}, {clock(view['measured_at'])}{' (stale)' * view['stale']}")
    if not view["points"]:
        print("it showed no speed; without performance counters, a job has to report steps\n")
        return
    how = "held by resctrl" if view["method"] == "resctrl" else "beside a load"
    needs = "is too slow" if (mib := view["needs_mib"]) is None else f"books {mib:.1f}M a core"
    print(
        f"by {view['measure']}, {how}, with {view['noise']:.1%} noise; at tolerance 0.9 it {needs}"
    )
    top = max(1.0, view["points"][-1]["speed"])
    rows = (
        (f"{mib:.1f}M", f"{rate:.1f}", f"{speed:.0%}", "#" * round(_BAR * speed / top))
        for mib, speed, rate in (point.values() for point in view["points"])
    )
    print_table(("CACHE A CORE", "GB/S A CORE", "SPEED", ""), rows)
    print()


def _panels(views: list[dict[str, Any]]) -> list[tuple[str, str, dict[str, Any]]]:
    labels = {"speed": "speed, over compact and alone", "bandwidth_gb_s": "GB/s for each core"}
    return [
        (
            "cache for each core, MiB",
            label,
            {_title(view): [(p["mib"], p[key]) for p in view["points"]] for view in views},
        )
        for key, label in labels.items()
    ]
