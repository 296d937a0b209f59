"""Passing what its owner types to a task that has a terminal."""

import json
import time

from mlsched.errors import MlschedError
from mlsched.model.job import Reason
from mlsched.store import keystrokes
from mlsched.store.node import NodeStore

from .relay import Relay, request_stop
from .supervisor.folder import send_line


def pass_keystrokes(relay: Relay, store: NodeStore) -> None:
    """Until the task ends. If its client has gone, that is brought about."""
    heard_at = time.monotonic()
    while relay.result is None and not relay.assignment.stop:
        try:
            given = keystrokes.receive(store.connection, store.name, relay.assignment.key)
        except MlschedError:  # the client cannot speak through an outage either
            time.sleep(1)
            heard_at = time.monotonic()
            continue
        if given:
            heard_at = time.monotonic()
            while not (send_line(relay.folder.commands, json.dumps(given)) or relay.result):
                time.sleep(0.01)
        elif time.monotonic() - heard_at > keystrokes.SILENCE_SECONDS:
            request_stop(relay.folder, Reason.CANCELLED, relay.assignment.grace_seconds)
