"""Timing an event from outside: from Redis's acknowledgement of it to the commit that consumes it.

Redis tells of that commit through a keyspace notification, which it sends once it is on disk.
"""

import select
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from mlsched.store.connection import Connection


class Probe:
    def __init__(self, url: str) -> None:
        self._connection = Connection(url)
        self._connection.call("CONFIG", "SET", "notify-keyspace-events", "Et")
        self._trims = self._connection.subscribe("__keyevent@0__:xdel")
        #: For each stream that is watched, when commits have consumed from it.
        self._seen: defaultdict[str, list[float]] = defaultdict(list)
        self._news = threading.Condition()
        self._is_open = True
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def close(self) -> None:
        self._is_open = False
        self._listener.join()
        self._trims.close()
        self._connection.call("CONFIG", "SET", "notify-keyspace-events", "")

    def _listen(self) -> None:
        while self._is_open:
            select.select([self._trims], [], [], 0.1)
            now, names = time.perf_counter(), self._trims.messages()
            with self._news:
                for name in filter(self._seen.__contains__, map(bytes.decode, names)):
                    self._seen[name].append(now)
                    self._news.notify_all()

    def seconds(
        self, stream: str, send: Callable[[], object], is_decided: Callable[[], bool]
    ) -> float:
        """`is_decided` tells this event's commit from that of an earlier one in the stream."""
        with self._news:
            commits = self._seen[stream]
        send()
        sent_at, looked_at = time.perf_counter(), 0
        while True:
            with self._news:
                if not self._news.wait_for(lambda n=looked_at: len(commits) > n, 30):  # type: ignore[misc]
                    raise TimeoutError(f"nothing in {stream} was consumed")
                looked_at = len(commits)
            if is_decided():
                with self._news:
                    self._seen.pop(stream, None)
                    return max(0.0, commits[-1] - sent_at)
