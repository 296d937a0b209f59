"""Passing what its owner types to a task that has a terminal."""

import json
import time
from contextlib import closing

from mlsched.errors import MlschedError
from mlsched.model.job import Reason
from mlsched.store import keystrokes
from mlsched.store.connection import Subscription
from mlsched.store.node import NodeStore

from .relay import Relay, request_stop
from .supervisor.folder import send_line


def pass_keystrokes(relay: Relay, store: NodeStore) -> None:
    """Until the task ends. If its client has gone, that is brought about."""
    while _is_running(relay):
        try:
            keys = keystrokes.listen(store.connection, store.name, relay.assignment.key)
            with closing(keys):
                _pass_on(keys, relay)
        except MlschedError:  # the client cannot speak through an outage either
            time.sleep(1)


def _is_running(relay: Relay) -> bool:
    return relay.result is None and not relay.assignment.stop


def _pass_on(keys: Subscription, relay: Relay) -> None:
    heard_at = time.monotonic()
    while _is_running(relay):
        for given in keystrokes.receive(keys):
            while not (send_line(relay.folder.commands, json.dumps(given)) or relay.result):
                time.sleep(0.01)
            heard_at = time.monotonic()
        if time.monotonic() - heard_at > keystrokes.SILENCE_SECONDS:
            request_stop(relay.folder, Reason.CANCELLED, relay.assignment.grace_seconds)
