"""Nodes that an admin has booked for a time: for one user, or for maintenance.

`fit.py` keeps other jobs off them. Those that are there when a booking begins give way if they are
preemptible, and otherwise run on.
"""

from mlsched.model import events
from mlsched.model.job import Reason
from mlsched.model.node import Booking
from mlsched.scheduling.lifecycle import eviction, suspension, transitions
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.state import ClusterState


def add(state: ClusterState, event: events.NodesBooked) -> None:
    cancel(state, event.booking.id)  # the event may be a repeat
    for node_info in filter(None, map(state.node_infos.get, event.nodes)):
        _store(state, node_info, [*node_info.node.bookings, event.booking])


def cancel(state: ClusterState, booking: str) -> None:
    for node_info in [state.node_infos[name] for name in state.booked]:
        _store(state, node_info, [each for each in node_info.node.bookings if each.id != booking])


def _store(state: ClusterState, node_info: NodeInfo, bookings: list[Booking]) -> None:
    node_info.node.bookings = tuple(sorted(bookings, key=lambda each: each.start_at))
    state.touch_node(node_info)
    state.forget_capacity()


def review(state: ClusterState, now: float) -> None:
    """Drop the bookings that are over, and clear the nodes of those that have begun."""
    for name in list(state.booked):
        node_info = state.node_infos[name]
        node_info.now = now
        left = [each for each in node_info.node.bookings if each.end_at > now]
        if len(left) < len(node_info.node.bookings):
            _store(state, node_info, left)
        for key in list(node_info.allocations) if left and left[0].start_at <= now else ():
            if (found := state.live_task(key, name)) and (job := found[0]).user != left[0].user:
                if eviction.may_preempt(job, state.settings, state.node_infos, now):
                    suspension.preempt(state, job, now)
                elif eviction.may_resize(job, state.settings, now):
                    transitions.request_stop(state, job, Reason.RESIZED)
