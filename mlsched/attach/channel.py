"""Messages that arrive once and in order, over datagrams that may be lost.

Only the two ends keep state, so a channel outlasts a restart of Redis or of the node between them.
"""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .node_socket import Frames

#: The token of the client that submitted the job.
MAIN = "0" * 16
#: In place of a datagram, from the node: the other end has gone for good.
GONE = b""
#: The kinds of message to a command. Empty input is its end.
COMMAND, INPUT, SIGNAL, SIZE = b"c", b"0", b"s", b"w"
#: Says that the job's owner is at work, so that it does not count as idle.
PRESENT = b"p"
#: And those from it. `TAKEN` asks for one more chunk of input.
OUTPUT, ERROR, TAKEN, EXIT = b"1", b"2", b"t", b"x"
CHUNK_BYTES = 32 * 1024
#: How many chunks of input may be on their way.
INPUT_CHUNKS = 4
TICK_SECONDS = 0.5

#: The message's number, or 0 for none; how many the sender has received; and how many it has read.
_HEADER = struct.Struct("!QQQ")
_WINDOW = 16


class Channel:
    def __init__(self, transmit: Callable[[bytes], object]) -> None:
        self._transmit, self._changed = transmit, threading.Condition()
        self._unconfirmed: dict[int, bytes] = {}
        self._unread: deque[bytes] = deque()
        self._sent = self._received = self._read = self._peer_read = 0
        self._sending = threading.Lock()
        self._progress_at = 0.0
        self.heard_at: float | None = None
        self.is_closed = False

    def send(self, kind: bytes, data: bytes = b"") -> None:
        """Waits while the other end is behind. Once the channel is closed, this does nothing."""
        with self._sending:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._sent - self._peer_read < _WINDOW or self.is_closed
                )
                if self.is_closed:
                    return
                if not self._unconfirmed:
                    self._progress_at = time.monotonic()
                self._sent = number = self._sent + 1
                self._unconfirmed[number] = kind + data
            self._put(number, kind + data)

    def receive(self) -> tuple[bytes, bytes]:
        """Raises EOFError once the channel is closed and all has been read."""
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self.is_closed)
            if not self._unread:
                raise EOFError
            message, self._read = self._unread.popleft(), self._read + 1
        self.tick()
        return message[:1], message[1:]

    def flush(self) -> None:
        """Wait until the other end has everything, or has gone."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unconfirmed or self.is_closed)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def tick(self) -> None:
        """Tell the other end where this one stands. It sends again whatever is missing."""
        self._put(0, b"")

    def hear(self, datagram: bytes) -> None:
        if len(datagram) < _HEADER.size:
            self.close()
            return
        number, confirmed, peer_read = _HEADER.unpack_from(datagram)
        with self._changed:
            is_first, now = self.heard_at is None, time.monotonic()
            self.heard_at, self._peer_read = now, max(self._peer_read, peer_read)
            if number == self._received + 1 and len(self._unread) < _WINDOW:
                self._received = number
                self._unread.append(datagram[_HEADER.size :])
            for each in [each for each in self._unconfirmed if each <= confirmed]:
                del self._unconfirmed[each]
                self._progress_at = now
            again = []
            if is_first or now - self._progress_at > TICK_SECONDS:
                again, self._progress_at = list(self._unconfirmed.items()), now
            self._changed.notify_all()
        for message in again or [(0, b"")] * is_first:
            self._put(*message)

    def _put(self, number: int, message: bytes) -> None:
        with suppress(OSError):
            self._transmit(_HEADER.pack(number, self._received, self._read) + message)


def through_node(connect: Callable[[], Frames]) -> Channel:
    """The job's end of a channel."""
    links: list[Frames] = []

    def transmit(datagram: bytes) -> None:
        for link in links.copy():
            link.send(datagram)

    channel = Channel(transmit)

    def listen() -> None:
        while not channel.is_closed:
            with suppress(OSError, EOFError):
                links.append(connect())
                channel.tick()
                while True:
                    channel.hear(links[0].receive())
            if links:
                links.pop().close()
            time.sleep(TICK_SECONDS)

    def keep_ticking() -> None:
        while not channel.is_closed:
            time.sleep(TICK_SECONDS)
            channel.tick()

    for work in (listen, keep_ticking):
        threading.Thread(target=work, daemon=True).start()
    return channel
