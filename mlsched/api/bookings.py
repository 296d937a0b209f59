"""Booking nodes for a user or for maintenance."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model import events, values, wording
from mlsched.model.job import Job
from mlsched.model.node import Booking
from mlsched.model.overview import Overview
from mlsched.scheduling.predict.remaining import limit_seconds

_MOST_ON_A_NODE = 100


def new_booking(
    cluster: Overview,
    nodes: Sequence[str],
    span: tuple[float, float],
    user: str | None,
    reason: str,
) -> events.NodesBooked:
    booking = Booking(os.urandom(3).hex(), *span, user, reason)
    if not max(booking.start_at, cluster.now) < booking.end_at < 1e11:
        raise BadInput("a booking must end after it begins, and after now")
    for name in nodes:
        if name not in cluster.nodes:
            hint = values.suggest(name, cluster.nodes) if cluster.nodes else "none has joined"
            raise BadInput(f"no node {wording.excerpt(name)}; {hint}")
        if len(others := cluster.nodes[name].bookings) >= _MOST_ON_A_NODE:
            raise BadInput(f"{name} has {_MOST_ON_A_NODE} bookings, which is the limit")
        for other in others:
            if other.start_at < booking.end_at and booking.start_at < other.end_at:
                raise BadInput(f"{name} is booked for part of that time already, as {other.id}")
    return events.NodesBooked(booking, tuple(dict.fromkeys(nodes)))


def _is_in_the_way(job: Job, booking: Booking, nodes: Sequence[str], now: float) -> bool:
    if not (job.attempt and job.user != booking.user):
        return False
    left = limit_seconds(job, now)
    is_there = any(task.allocation.node in nodes for task in job.attempt.tasks)
    return is_there and (left is None or now + left > booking.start_at)


def booking_views(session: Session) -> list[dict[str, Any]]:
    cluster, nodes_of = session.overview(), dict[Booking, list[str]]()
    for name, node in cluster.nodes.items():
        for booking in node.bookings:
            nodes_of.setdefault(booking, []).append(name)
    jobs = session.unfinished_jobs() if nodes_of else []
    return [
        {
            **asdict(booking),
            "nodes": nodes,
            "jobs": [job.id for job in jobs if _is_in_the_way(job, booking, nodes, cluster.now)],
        }
        for booking, nodes in sorted(nodes_of.items(), key=lambda entry: entry[0].start_at)
    ]
