"""An open-loop HTTP client: a query goes out on time, however many are still unanswered."""

import re
import select
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import numpy as np

from mlsched.errors import MlschedError
from mlsched.serving import protocol, wire
from mlsched.serving.batcher import Setting
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.signature import Array, Signature
from mlsched.serving.tuning.traffic import LoadResult, Traffic

#: Further queries wait for a connection, and that wait counts in their latency.
MOST_CONNECTIONS = 900
#: A run ends when no byte has come for this long while queries are under way.
SILENCE_SECONDS = 60.0
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.I)


@dataclass(slots=True, eq=False)
class _Connection:
    link: socket.socket
    #: The scheduled arrival of the query that it carries.
    due: float | None = None
    unsent: list[bytes | memoryview] = field(default_factory=list)
    received: bytearray = field(default_factory=bytearray)
    is_blocked: bool = False


def send(
    endpoint: Endpoint, traffic: Traffic, requests: Iterable[list[bytes | memoryview]]
) -> LoadResult:
    """Send whole HTTP requests, one for each query of the traffic."""
    with _Run(endpoint) as run:
        for index, parts in enumerate(requests):
            if traffic.arrivals is None:
                run.work_until_under(traffic.at_once)
            due = run.began + traffic.arrivals[index] if traffic.arrivals else time.monotonic()
            run.work_until(due)
            run.send(due, parts)
        run.work_until_under(1)
        return run.result()


class Generator:
    """A load generator. Its queries are slices of the model's example, sent in binary."""

    def __init__(self, endpoint: Endpoint, signature: Signature, example: list[Array]) -> None:
        self._endpoint, self._signature = endpoint, signature
        self._items, self._starts = example, signature.items(example)

    def run(self, traffic: Traffic, trial: Setting | None = None) -> LoadResult:
        counts = list(map(self._signature.items_for, traffic.sizes))
        if (needed := self._starts + max(counts)) > self._signature.items(self._items):
            self._items = self._signature.resized(self._items, needed)
        url, name, token, _ = self._endpoint
        head = f"POST /v2/models/{name}/infer HTTP/1.1\r\nhost: {urlsplit(url).netloc}\r\n".encode()
        head += f"authorization: Bearer {token}\r\n".encode() if token else b""
        head += b"%s: %d,%d\r\n" % (protocol.TRIAL_HEADER, *trial) if trial else b""
        starts = np.random.default_rng(0).integers(self._starts, size=len(traffic.sizes))
        requests = (self._request(head, *each) for each in zip(starts, counts, strict=True))
        return send(self._endpoint, traffic, requests)

    def _request(self, head: bytes, start: int, items: int) -> list[bytes | memoryview]:
        pairs = zip(self._signature.inputs, self._items, strict=True)
        inputs = [a[start : start + items] if tensor.has_items else a for tensor, a in pairs]
        text, *tensors = protocol.format_request(self._signature, inputs)
        lengths = protocol.LENGTH_HEADER, len(text), len(text) + sum(map(len, tensors))
        return [head + b"%s: %d\r\ncontent-length: %d\r\n\r\n" % lengths + text, *tensors]


class _Run(selectors.DefaultSelector):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._idle: list[_Connection] = []
        self._waiting: deque[tuple[float, list[bytes | memoryview]]] = deque()
        self._latencies: list[float] = []
        self._lags: list[float] = []
        self._errors: list[str] = []
        self._shed = self._under_way = 0
        self.began = time.monotonic()

    def close(self) -> None:
        for key in list(self.get_map().values()):
            key.data.link.close()
        super().close()

    def result(self) -> LoadResult:
        errors, lag = self._errors, float(np.percentile(self._lags, 95))
        seconds = time.monotonic() - self.began
        return LoadResult(
            self._latencies, self._shed, seconds, len(errors), next(iter(errors), None), lag
        )

    def send(self, due: float, parts: list[bytes | memoryview]) -> None:
        self._under_way += 1
        self._waiting.append((due, parts))
        self._send_waiting()

    def work_until(self, moment: float) -> None:
        self._work(0)
        while (seconds := moment - time.monotonic()) > 0:
            # Unlike epoll, select can wait for less than a millisecond.
            if select.select([self], [], [], seconds)[0]:
                self._work(0)

    def work_until_under(self, count: int) -> None:
        while self._under_way >= count:
            if not self._work(SILENCE_SECONDS):
                raise MlschedError(
                    f"{self._endpoint.url} has said nothing for {SILENCE_SECONDS:g} s"
                )

    def _work(self, seconds: float) -> bool:
        events = self.select(seconds)
        for key, kinds in events:
            self._step(key.data, bool(kinds & selectors.EVENT_READ))
        self._send_waiting()
        return bool(events)

    def _send_waiting(self) -> None:
        while self._waiting and (self._idle or len(self.get_map()) < MOST_CONNECTIONS):
            due, parts = self._waiting.popleft()
            self._lags.append(time.monotonic() - due)
            try:
                connection = self._idle.pop() if self._idle else self._connect()
            except OSError as error:
                self._fail(error)
            else:
                connection.due, connection.unsent = due, parts
                self._step(connection, may_read=False)

    def _connect(self) -> _Connection:
        link = self._endpoint.connect(timeout_seconds=3)
        link.setblocking(False)
        self.register(link, selectors.EVENT_READ, connection := _Connection(link))
        return connection

    def _fail(self, error: OSError) -> None:
        self._under_way -= 1
        self._errors.append(str(error.strerror or error))

    def _step(self, connection: _Connection, may_read: bool) -> None:
        try:
            if may_read:
                self._read(connection)
            if connection.unsent:
                wire.send_some(connection.link, connection.unsent)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError as error:
            self.unregister(connection.link)
            connection.link.close()
            if connection in self._idle:
                self._idle.remove(connection)
            elif connection.due is not None:
                self._fail(error)
            return
        if connection.is_blocked != bool(connection.unsent):
            connection.is_blocked = bool(connection.unsent)
            kinds = selectors.EVENT_READ | selectors.EVENT_WRITE * connection.is_blocked
            self.modify(connection.link, kinds, connection)
        # A refusal may come before the whole query has gone.
        if connection.due is None and not connection.unsent:
            self._idle.append(connection)

    def _read(self, connection: _Connection) -> None:
        if not (data := connection.link.recv(1 << 17)) or connection.due is None:
            raise ConnectionResetError("the service closed the connection")
        (received := connection.received).extend(data)
        end = received.find(b"\r\n\r\n") + 4
        if not (length := _LENGTH.search(received, 0, end)) or len(received) < end + int(length[1]):
            return
        if (status := bytes(received[9:12])) == b"200":
            self._latencies.append(time.monotonic() - connection.due)
        elif status == b"503":
            self._shed += 1
        else:
            self._errors.append(
                (status + b" " + received[end : end + 300]).decode(errors="replace")
            )
        self._under_way -= 1
        connection.due, connection.received = None, bytearray()
