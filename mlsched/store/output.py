"""A task's log and metrics. The node has them whole; Redis has a tail, and chunks on request.

A tail is a stream whose entry ids are byte offsets: each entry is named after the offset at which
its data ends. So a repeated write is refused, trimming is by size, and a reader sees any gap.
"""

import struct
import time
from collections.abc import Sequence
from contextlib import closing

from mlsched.errors import MlschedError
from mlsched.model import ids
from mlsched.model.events import OutputKind, OutputRequested
from mlsched.store import keys, streams
from mlsched.store.connection import Command, Connection

TAIL_BYTES: dict[OutputKind, int] = {"log": 256 * 1024, "metrics": 1024 * 1024}
#: How long to keep the tails of a task that ends after the scheduler has abandoned it.
STALE_TAIL_SECONDS = 86400
CHUNK_BYTES = 2 * 1024 * 1024
_FETCH_SECONDS = 10.0
_OFFSET = struct.Struct("!Q")

Piece = tuple[int, bytes]


class OutputUnavailable(MlschedError):
    pass


def append_tail(node: str, task: str, kind: OutputKind, piece: Piece, kept_bytes: int) -> Command:
    start, data = piece
    end = start + len(data)
    if len(data) > kept_bytes:  # a crowded cluster ships rarely, and has little room for each task
        data = data[data.rfind(b"\n", 0, len(data) - max(1, kept_bytes)) + 1 :]
    oldest = max(0, end - kept_bytes + 1)
    return ("XADD", keys.output(node, task, kind), "MINID", oldest, f"{end}-0", "data", data)


def tail_end(connection: Connection, node: str, task: str, kind: OutputKind) -> int:
    last = connection.call("XREVRANGE", keys.output(node, task, kind), "+", "-", "COUNT", 1)
    return _end(last[0][0]) if last else 0


def read_tail(
    connection: Connection, node: str, task: str, kind: OutputKind, offset: int, wait_ms: int = 0
) -> list[Piece]:
    """The pieces of the tail that end after `offset`."""
    block: Sequence[str | int] = ("BLOCK", wait_ms) if wait_ms else ()
    key = keys.output(node, task, kind)
    reply = connection.call("XREAD", *block, "STREAMS", key, f"{offset}-0")
    entries = reply[0][1] if reply else []
    return [(_end(entry_id) - len(fields[1]), fields[1]) for entry_id, fields in entries]


def put_chunk(connection: Connection, request: OutputRequested, piece: Piece) -> None:
    """Publish a chunk on a channel, which unlike a key is not written to Redis's disk."""
    channel = keys.output_chunk(request.node, request.task, request.kind, request.offset)
    connection.call("PUBLISH", channel, _OFFSET.pack(piece[0]) + piece[1])


def fetch_chunk(connection: Connection, request: OutputRequested) -> Piece:
    """Ask the node, through the scheduler, for the first bytes it still has from an offset on."""
    user = ids.owner(ids.split_task_key(request.task)[0])
    channel = keys.output_chunk(request.node, request.task, request.kind, request.offset)
    give_up, ask_at = time.monotonic() + _FETCH_SECONDS, 0.0
    with closing(connection.subscribe(channel)) as answers:
        while not (chunks := answers.messages(max(0.0, ask_at - time.monotonic()))):
            if (now := time.monotonic()) < ask_at:
                continue
            if now > give_up:
                raise OutputUnavailable(f"node {request.node} does not answer")
            if not connection.call("EXISTS", keys.LEASE):
                raise OutputUnavailable("the scheduler is not running")
            connection.atomically(streams.append(keys.user_events(user), request))
            ask_at = now + 2
    return _OFFSET.unpack_from(chunks[0])[0], chunks[0][_OFFSET.size :]


def _end(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])
