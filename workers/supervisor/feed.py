"""Passing on the standard input of `mlsched run` to its job."""

import threading
import time
from contextlib import suppress

from mlsched.attach import channel
from mlsched.attach.stdio import InputSink

from .node_link import NodeLink


class Feed:
    def __init__(self, sink: InputSink, node: NodeLink, is_terminal: bool) -> None:
        self._sink, self._has_begun = sink, is_terminal
        self._channel = channel.through_node(lambda: node.connect(channel.MAIN.encode()))
        self._is_abandoned = False
        threading.Thread(target=self._pass_on, args=(is_terminal,), daemon=True).start()

    @property
    def is_cut_off(self) -> bool:
        """Whether the client has gone midway, and the job has read all that there will be."""
        return self._is_abandoned and not self._sink.unread_bytes()

    def _pass_on(self, is_terminal: bool) -> None:
        with suppress(EOFError):
            while True:
                kind, data = self._channel.receive()
                if kind == channel.SIZE:
                    self._sink.resize(data.decode(errors="replace"))
                    continue
                self._sink.write(data)
                if not (data or is_terminal):
                    return
                if not self._has_begun:  # the client leaves its input unread until the job wants it
                    self._await_reading(len(data))
                    self._has_begun = True
                self._channel.send(channel.TAKEN)
        # An end of file would pass for the whole input. One byte shows whether the job wants any.
        if not self._has_begun:
            self._sink.write(b"\0")
        self._is_abandoned = True

    def _await_reading(self, written: int) -> None:
        began = time.monotonic()
        while self._sink.unread_bytes() >= written:
            time.sleep(min(0.2, 0.002 + (time.monotonic() - began) / 20))
