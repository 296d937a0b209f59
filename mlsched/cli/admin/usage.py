"""`usage` and `quota`."""

import time
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict, replace

from mlsched.api import admin
from mlsched.api.session import Session
from mlsched.api.usage import FIELDS, METERED, usage_views
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_csv, print_json, print_table, say
from mlsched.model import ids, values, wording
from mlsched.model.shares import Quota

_LIMITS = {"gpus": "GPUs", "cpus": "cores", "jobs": "running jobs"}


def _since(value: object) -> float:
    if isinstance(moment := values.moment(value), datetime):
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return time.time() - moment


def usage(parser: Parser) -> None:
    parser.add_argument(
        "--since",
        type=checked(_since),
        default=0.0,
        metavar="WHEN",
        help="count from the start of this UTC day: a date, or a duration back from now",
    )
    parser.add_csv()
    arguments = parser.read()
    session = Session(arguments.url)
    cluster, unfinished = session.overview(), session.unfinished_jobs()
    views = usage_views(session, cluster, unfinished, arguments.since)
    if arguments.json:
        print_json(views)
    elif arguments.csv:
        print_csv(FIELDS, ([view[field] for field in FIELDS] for view in views))
    elif views:
        print_table(
            (
                "USER",
                "GPU HOURS",
                "CORE HOURS",
                "RUNNING",
                "QUEUED",
                "GPUS",
                "CORES",
                "LEAD",
                "QUOTA",
            ),
            (
                (
                    view["user"],
                    *(f"{view[kind]:.3f}" for kind in ("gpu_hours", "core_hours")),
                    *map(view.get, ("running", "queued", "gpus", "cpus")),
                    "+-"[view["lead_seconds"] < 0] + wording.duration(abs(view["lead_seconds"])),
                    cluster.roster.quotas.get(view["user"], Quota()).describe() or None,
                )
                for view in views
            ),
        )
        _print_use(views)
        gpus, cores = (sum(v[f"saved_{kind}_hours"] for v in views) for kind in ("gpu", "core"))
        if cores:
            print(f"\nstop rules saved about {gpus:.3f} GPU hours and {cores:.3f} core hours")
    else:
        say("nobody has run a job yet")


def _print_use(views: list[dict[str, Any]]) -> None:
    rows = [
        (
            view["user"],
            *(None if (use := view[f"{kind}_use"]) is None else f"{use:.0%}" for kind in METERED),
            f"{view['idle_gpu_hours']:.3f}",
        )
        for view in views
        if view["cpu_use"] is not None
    ]
    if rows:
        print("\nused, of what was booked:")
        print_table(("USER", "GPUS", "GPU MEMORY", "CORES", "MEMORY", "IDLE GPU HOURS"), rows)


def _limit(value: object) -> int | str:
    if str(value).lower() == "none":
        return "none"
    try:
        return values.whole(0, 10**9)(value)
    except ValueError:
        raise ValueError("expected a whole number, or `none`") from None


def quota(parser: Parser) -> None:
    parser.add_argument("user", nargs="?", metavar="USER", help="whose quota (default: everyone's)")
    for name, noun in _LIMITS.items():
        parser.add_argument(
            f"--{name}", type=checked(_limit), metavar="N", help=f"the most {noun}, or `none`"
        )
    arguments = parser.read()
    given = {name: limit for name in _LIMITS if (limit := getattr(arguments, name)) is not None}
    if given and not arguments.user:
        parser.error("name the USER whose quota this is")
    session, user = Session(arguments.url), arguments.user
    roster = session.overview().roster
    quotas = {user: roster.quotas.get(user, Quota())} if user else roster.quotas
    if given:
        session.require_admin("mlsched quota")
        limits = {name: None if limit == "none" else limit for name, limit in given.items()}
        quotas[user] = new = replace(quotas[ids.check_name(user, "user")], **limits)
        admin.set_quota(session, user, new)
        if user not in (*roster.members, session.user):
            say(f"there is no user {user} yet; the quota waits for them")
    views = [{"user": name, **asdict(each)} for name, each in sorted(quotas.items())]
    if arguments.json:
        print_json(views)
    elif views:
        print_table(("USER", "GPUS", "CORES", "JOBS"), (list(view.values()) for view in views))
    else:
        say("no quotas; set one with: mlsched quota USER --gpus 4")
