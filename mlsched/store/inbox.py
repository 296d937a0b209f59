"""Reading the streams for the scheduler. A commit trims what was read, so reads start at zero."""

from dataclasses import dataclass, field

from mlsched.model import events
from mlsched.store import keys, streams
from mlsched.store.connection import Connection

#: Per stream and read. Reports have streams of their own, so a flood cannot delay a completion.
BATCH = 200


@dataclass
class Batch:
    envelopes: list[events.Envelope] = field(default_factory=list)
    #: Each stream's last entry that was read.
    positions: dict[str, bytes] = field(default_factory=dict)
    #: What could not be used, in words.
    set_aside: list[str] = field(default_factory=list)


def _order(envelope: events.Envelope) -> int:
    """Starts, then reports, then the rest: a task's last reports count before its end does."""
    event = envelope.event
    return (
        0
        if isinstance(event, events.TaskStarted)
        else 1
        if isinstance(event, events.Reported)
        else 2
    )


class Inbox:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._streams: list[str] = []

    def read(self, wait_ms: int) -> Batch:
        if not self._streams:
            known = self._connection.call("SMEMBERS", keys.STREAMS)
            self._streams = [
                keys.ADMIN_EVENTS,
                keys.JOIN_EVENTS,
                *(name.decode() for name in known),
            ]
        starts = ["0"] * len(self._streams)
        reply = self._connection.call(
            "XREAD", "COUNT", BATCH, "BLOCK", wait_ms, "STREAMS", *self._streams, *starts
        )
        batch = Batch()
        for raw_name, entries in reply or ():
            name = raw_name.decode()
            batch.positions[name] = entries[-1][0]
            for entry_id, fields in entries:
                try:
                    if envelope := streams.decode(name, entry_id, fields):
                        batch.envelopes.append(envelope)
                    else:
                        self._streams = []
                except ValueError as error:
                    batch.set_aside.append(f"{name} {entry_id.decode()}: {error}"[:500])
        batch.envelopes.sort(key=_order)
        return batch
