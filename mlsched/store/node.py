"""What a node reads and writes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from mlsched.model import events, ids
from mlsched.model.assignment import Assignment
from mlsched.model.job import Reason
from mlsched.model.stats import ReportIntervals
from mlsched.store import keys, output, streams
from mlsched.store.connection import Command, Connection, NoAnswer, as_dict, check_format
from mlsched.store.migrations import upgrade_record

_ASSIGNMENT = msgspec.json.Decoder(Assignment)
_NOT_URGENT = (events.NodeMeasured, events.TaskStarted)
CLAIM_SECONDS = 15
#: With this many events unread no scheduler is listening, and measurements would only pile up.
_BACKLOG = 50

_CLAIM = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
return 1
"""


class LaunchFiles(NamedTuple):
    cancelled: bool
    environment: bytes | None
    snapshot: bytes | None


class DesiredState(NamedTuple):
    cluster: str
    wanted: dict[str, Assignment]
    #: Whether the scheduler has read all that this node has said, so that `wanted` reflects it.
    up_to_date: bool


class NodeStore:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name = name
        self.intervals = ReportIntervals()

    def tail_bytes(self, kind: events.OutputKind) -> int:
        return int(output.TAIL_BYTES[kind] * self.intervals.tail_share)

    def claim_name(self, identity: str) -> bool:
        """Claim the node's name. Two machines under one name would run each other's jobs."""
        key = keys.node_claim(self.name)
        return bool(self.connection.script(_CLAIM, [key], identity, CLAIM_SECONDS))

    def register(self) -> str:
        """Have the scheduler read this node's streams, and return the cluster's id."""
        streams.register(self.connection, keys.node_events(self.name), keys.node_reports(self.name))
        return streams.cluster_id(self.connection)

    def desired_state(self, tasks: Sequence[str] | None = None) -> DesiredState:
        """Read the assignments of these tasks, or all of the node's assignments."""
        assigned = keys.assigned(self.name)
        (stored_format, cluster, restored, intervals), found, unread = self.connection.atomically(
            [
                ("HMGET", keys.CLUSTER, "format", "id", "restored", "pace"),
                ("HMGET", assigned, *tasks) if tasks else ("HGETALL", assigned),
                ("XLEN", keys.node_events(self.name)),
            ]
        )
        check_format(stored_format)
        self.intervals = msgspec.json.decode(intervals or b"{}", type=ReportIntervals)
        stored = dict(zip(tasks, found, strict=True)) if tasks else as_dict(found)
        wanted = {k: _ASSIGNMENT.decode(upgrade_record(raw)) for k, raw in stored.items() if raw}
        return DesiredState((cluster or b"").decode(), wanted, up_to_date=not (unread or restored))

    def is_replicated(self) -> bool:
        """Whether a replica has everything read so far, so that a failover would keep it."""
        try:
            if self.connection.can_fail_over:
                self.connection.durably([("PUBLISH", keys.NOTIFY, keys.node_events(self.name))])
        except NoAnswer:
            return False
        return True

    def launch_files(self, assignment: Assignment) -> LaunchFiles:
        job = ids.split_task_key(assignment.key)[0]
        user, spec = ids.owner(job), assignment.spec
        cancelled, array_cancelled, blobs = self.connection.atomically(
            [
                ("SISMEMBER", keys.cancels(user), job),
                ("SISMEMBER", keys.cancels(user), ids.array_of(job)),
                ("MGET", *(keys.blob(user, digest) for digest in spec.blobs)),
            ]
        )
        snapshot = blobs[1] if len(blobs) > 1 else None
        return LaunchFiles(bool(cancelled or array_cancelled), blobs[0], snapshot)

    def backlog_and_membership(self) -> tuple[bool, bool]:
        """Whether the scheduler is far behind, and whether it has a record of this node."""
        unread, known = self.connection.atomically(
            [("XLEN", keys.node_events(self.name)), ("HEXISTS", keys.NODES, self.name)]
        )
        return unread >= _BACKLOG, bool(known)

    def shipped_bytes(self, task: str, kind: events.OutputKind) -> int:
        return output.tail_end(self.connection, self.name, task, kind)

    def publish(
        self,
        happened: Sequence[events.NodeEvent],
        task: str = "",
        pieces: Mapping[events.OutputKind, output.Piece] | None = None,
    ) -> None:
        """Write a task's new output and the events that go with it, in one step."""
        commands: list[Command] = [
            output.append_tail(self.name, task, kind, piece, self.tail_bytes(kind))
            for kind, piece in (pieces or {}).items()
        ]
        reports = [event for event in happened if isinstance(event, events.Reported)]
        others = [event for event in happened if not isinstance(event, events.Reported)]
        commands += streams.append(keys.node_reports(self.name), *reports)
        # Either notification makes the scheduler read both streams; that for reports is not urgent.
        can_wait = all(isinstance(event, _NOT_URGENT) for event in others)
        notify = keys.node_reports(self.name) if can_wait else None
        commands += streams.append(keys.node_events(self.name), *others, notify=notify)
        for event in others:
            if isinstance(event, events.TaskEnded) and event.outcome.reason is Reason.NODE_LOST:
                tails = (keys.output(self.name, event.task, kind) for kind in output.TAIL_BYTES)
                commands += [("EXPIRE", key, output.STALE_TAIL_SECONDS) for key in tails]
        self.connection.atomically(commands)

    def leave(self) -> None:
        left = streams.append(keys.node_events(self.name), events.NodeLeft())
        self.connection.atomically([*left, ("DEL", keys.node_claim(self.name))])
