"""Waiting for a condition, up to a time."""

import time
from collections.abc import Callable

from mlsched.store import requests
from mlsched.store.connection import Connection


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.02)
    return True


def scheduler_answers(connection: Connection, seconds: float) -> bool:
    """Wait for the scheduler to handle all admin events. False if the time runs out."""
    return wait_until(lambda: not requests.admin_events_pending(connection), seconds)
