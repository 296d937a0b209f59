"""Forwarding keystrokes from `run --pty` to a task's terminal."""

import json
import time
from contextlib import closing

from mlsched.errors import MlschedError
from mlsched.model.job import Reason
from mlsched.store import keystrokes
from mlsched.store.connection import Subscription
from mlsched.store.node import NodeStore

from .supervisor.folder import send_line
from .watcher import TaskWatcher, request_stop


def pass_keystrokes(watcher: TaskWatcher, store: NodeStore) -> None:
    """Forward keys until the task ends. Cancel the task if its client falls silent."""
    while _is_running(watcher):
        try:
            keys = keystrokes.listen(store.connection, store.name, watcher.assignment.key)
            with closing(keys):
                _pass_on(keys, watcher)
        except MlschedError:  # Redis is away, so the client's silence does not count
            time.sleep(1)


def _is_running(watcher: TaskWatcher) -> bool:
    return watcher.result is None and not watcher.assignment.stop


def _pass_on(keys: Subscription, watcher: TaskWatcher) -> None:
    heard_at = time.monotonic()
    while _is_running(watcher):
        for given in keystrokes.receive(keys):
            while not (send_line(watcher.folder.commands, json.dumps(given)) or watcher.result):
                time.sleep(0.01)
            heard_at = time.monotonic()
        if time.monotonic() - heard_at > keystrokes.SILENCE_SECONDS:
            request_stop(watcher.folder, Reason.CANCELLED, watcher.assignment.grace_seconds)
