"""`book`: keeping nodes for a user or for maintenance."""

from argparse import Namespace

from mlsched.api import admin
from mlsched.api.bookings import booking_views, new_booking
from mlsched.api.session import Session
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import UNANSWERED, clock, print_json, print_table, say, shorten
from mlsched.errors import BadInput
from mlsched.model import events, ids, values, wording
from mlsched.spec import moments


def book(parser: Parser) -> None:
    add, when = parser.add_argument, checked(moments.upcoming)
    add("nodes", nargs="*", metavar="NODE", help="the nodes to book; with none, list the bookings")
    add("--begin", type=when, default=0.0, metavar="WHEN", help="its start (default: now)")
    add("--until", type=when, metavar="WHEN", help="its end, or its length")
    add("--user", help="who may use the nodes (default: nobody, as for maintenance)")
    add("--reason", type=checked(values.text(200)), help="a note for the list")
    add("--cancel", metavar="ID", help="cancel this booking")
    arguments = parser.read()
    if bool(arguments.nodes) != (arguments.until is not None):
        parser.error("a booking needs a NODE and --until")
    if arguments.nodes and arguments.cancel:
        parser.error("--cancel takes a booking's id, and no nodes")
    session = Session(arguments.url)
    if arguments.nodes or arguments.cancel:
        session.require_admin(parser.prog)
        if not admin.send(session, _event(session, arguments)):
            say(UNANSWERED)
    views = booking_views(session)
    if arguments.json:
        print_json(views)
    elif views:
        print_table(
            ("ID", "NODES", "FROM", "UNTIL", "FOR", "REASON", "MAY STILL RUN THEN"),
            (
                (
                    view["id"],
                    ",".join(view["nodes"]),
                    *(clock(view[name]) for name in ("start_at", "end_at")),
                    view["user"] or "maintenance",
                    view["reason"] or None,
                    shorten(" ".join(view["jobs"]), 60) or None,
                )
                for view in views
            ),
        )
    else:
        say("no bookings; make one with: mlsched book NODE --begin 'mon 9am' --until 2h")


def _event(session: Session, arguments: Namespace) -> events.AdminEvent:
    cluster = session.overview()
    if arguments.cancel:
        if not any(b.id == arguments.cancel for n in cluster.nodes.values() for b in n.bookings):
            raise BadInput(f"no booking {wording.excerpt(arguments.cancel)}; `book` lists them")
        return events.BookingCancelled(arguments.cancel)
    user = arguments.user and ids.check_name(arguments.user, "user")
    if user and user not in (*cluster.roster.members, session.user):
        say(f"there is no user {user} yet; the booking waits for them")
    start_at = max(cluster.now, moments.timestamp(arguments.begin, cluster.now))
    span = (start_at, moments.timestamp(arguments.until, start_at))
    return new_booking(cluster, arguments.nodes, span, user, arguments.reason or "")
