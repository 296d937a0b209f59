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
        #: Whether the client has gone, and the job waits for input that will never come.
        self.is_cut_off = False
        threading.Thread(target=self._pass_on, args=(is_terminal,), daemon=True).start()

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
                    self._await_reading(below=len(data))
                    self._has_begun = True
                self._channel.send(channel.TAKEN)
        if self._has_begun:  # an end of file would pass for the whole input
            self._await_reading(below=1)
            self.is_cut_off = True
        else:
            self._sink.write(b"")

    def _await_reading(self, below: int) -> None:
        began = time.monotonic()
        while self._sink.unread_bytes() >= below:
            time.sleep(min(0.2, 0.002 + (time.monotonic() - began) / 20))
