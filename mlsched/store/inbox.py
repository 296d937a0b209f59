"""Reading the streams for the scheduler. A commit trims what was read, so reads start at zero.

Blocking on all streams would cost every event a scan of all nodes. So a sender publishes a
notification that names its stream. One can be lost, so all streams are also polled in rotation.
"""

import select
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import compress, islice

from mlsched.model import events
from mlsched.store import keys, streams
from mlsched.store.connection import Connection, as_dict

#: Per stream and read.
BATCH = 200
#: Streams per read. Reports have streams of their own, so a flood cannot delay a completion.
_EVENT_STREAMS, _REPORT_STREAMS = 16, 4
#: Reports wait up to this long for others to share their commit.
_GATHERING_SECONDS = 0.02
#: While events keep coming, only one read in this many includes reports.
_READS_FOR_ONE_OF_REPORTS = 8
#: Once they have waited this long, every read takes this many, as nodes' readings are among them.
_OVERDUE_SECONDS, _OVERDUE_STREAMS = 2.0, 16
#: The poll for lost notifications checks this many streams, this often.
_SILENT_STREAMS, _SILENT_SECONDS = 100, 1.0


@dataclass
class Batch:
    envelopes: list[events.Envelope] = field(default_factory=list)
    #: Each stream's last entry that was read.
    positions: dict[str, bytes] = field(default_factory=dict)
    #: A description of each entry that could not be used.
    set_aside: list[str] = field(default_factory=list)
    #: The replies to what tasks have asked, by node and token.
    answers: dict[tuple[str, str], events.Answer] = field(default_factory=dict)

    @property
    def is_calm(self) -> bool:
        return all(isinstance(each.event, events.CALM_EVENTS) for each in self.envelopes)


def _order(envelope: events.Envelope) -> int:
    """Starts, then reports, then the rest: a task's last reports count before its end does."""
    return {events.TaskStarted: 0, events.Reported: 1}.get(type(envelope.event), 2)


def _waited_seconds(notified: OrderedDict[str, float]) -> float:
    return time.monotonic() - next(iter(notified.values())) if notified else 0.0


class Inbox:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._notifications = connection.subscribe(keys.NOTIFY)
        #: All known streams. Each of a node's two streams maps to the other.
        self._known: dict[str, str | None] = {}
        self._turns: deque[str] = deque()
        self._turn_at = self._reports_read_at = 0.0
        self._reads = 0
        #: The streams that may have entries, each with the time of its notification, oldest first.
        self._events: OrderedDict[str, float] = OrderedDict()
        self._reports: OrderedDict[str, float] = OrderedDict()
        stored = [name.decode() for name in connection.call("SMEMBERS", keys.STREAMS)]
        stored.sort(key=lambda name: keys.twin(name) is not None)  # users first, who are waiting
        for name in (keys.ADMIN_EVENTS, keys.JOIN_EVENTS, *stored):
            self._learn(name)

    def close(self) -> None:
        self._notifications.close()

    def wait(self, seconds: float, also: int) -> None:
        """Block until there may be entries to read, or the descriptor `also` is readable."""
        if self._reports:
            seconds = min(seconds, self._reports_due_in())
        if not self._events:
            select.select([self._notifications.fileno(), also], [], [], max(0.0, seconds))

    def has_events(self) -> bool:
        """Whether events may be waiting. Reports and readings do not count, as they can wait."""
        for name in self._notifications.messages():
            self._notified(name.decode(errors="replace"))
        return bool(self._events)

    @property
    def lag_seconds(self) -> float:
        """How long the oldest notification has waited for its stream to be read."""
        return max(_waited_seconds(self._events), _waited_seconds(self._reports))

    def read(self) -> Batch:
        names = self._next_streams()
        batch = Batch()
        if not names:
            return batch
        reply = self._connection.call("XREAD", "COUNT", BATCH, "STREAMS", *names, *"0" * len(names))
        for raw_name, entries in reply or ():
            name = raw_name.decode()
            batch.positions[name] = entries[-1][0]
            if len(entries) == BATCH:
                self._notified(name)
            for entry_id, fields in entries:
                try:
                    if envelope := streams.decode(name, entry_id, fields):
                        batch.envelopes.append(envelope)
                    else:
                        self._learn(as_dict(fields)["stream"].decode())
                except ValueError as error:
                    batch.set_aside.append(f"{name} {entry_id.decode()}: {error}"[:500])
        batch.envelopes.sort(key=_order)
        return batch

    def _next_streams(self) -> list[str]:
        self._reads += 1
        names = list(islice(self._events, _EVENT_STREAMS)) if self.has_events() else []
        has_turn = not names or not self._reads % _READS_FOR_ONE_OF_REPORTS
        if _waited_seconds(self._reports) > _OVERDUE_SECONDS:
            names += islice(self._reports, _OVERDUE_STREAMS)
        elif has_turn and self._reports and self._reports_due_in() <= 0:
            names += islice(self._reports, _REPORT_STREAMS)
            self._reports_read_at = time.monotonic()
        if time.monotonic() >= self._turn_at:
            silent = list(islice(self._turns, _SILENT_STREAMS))
            lengths = self._connection.atomically([("XLEN", name) for name in silent])
            for name in compress(silent, lengths):
                self._notified(name)
            self._turns.rotate(-_SILENT_STREAMS)
            self._turn_at = time.monotonic() + _SILENT_SECONDS
        # A node's two streams are read together, for the sake of their order.
        names = list(dict.fromkeys(names + [other for n in names if (other := self._known[n])]))
        for name in names:
            self._events.pop(name, None)
            self._reports.pop(name, None)
        return names

    def _reports_due_in(self) -> float:
        if len(self._reports) >= _REPORT_STREAMS:
            return 0.0
        return self._reports_read_at + _GATHERING_SECONDS - time.monotonic()

    def _notified(self, name: str) -> None:
        if name in self._known:
            waiting = self._reports if keys.holds_reports(name) else self._events
            waiting.setdefault(name, time.monotonic())

    def _learn(self, name: str) -> None:
        """Start to read a stream, and with one of a node's the other."""
        for each in filter(None, (name, keys.twin(name))):
            if each not in self._known:
                self._known[each] = keys.twin(each)
                self._turns.append(each)
                self._notified(each)
