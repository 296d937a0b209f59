"""Asking a node, through the scheduler, for the folders that a user's jobs have left on it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

import msgspec

from mlsched.errors import MlschedError
from mlsched.model.events import FoldersRequested
from mlsched.model.node import Folder
from mlsched.store import keys, streams
from mlsched.store.connection import Connection
from mlsched.store.node import NodeStore

#: A node that is working on a request answers more often than this.
SILENCE_SECONDS = 20.0


class _Answer(msgspec.Struct):
    folders: list[Folder]
    is_last: bool


def ask(
    connection: Connection, user: str, node: str, delete: Sequence[str] = ()
) -> Iterator[Folder]:
    """Yield the user's folders on the node; with `delete`, those that it tried to delete."""
    request = FoldersRequested(node, os.urandom(8).hex(), tuple(delete))
    with closing(connection.subscribe(keys.folder_answers(user, node, request.token))) as answers:
        connection.atomically(streams.append(keys.user_events(user), request))
        heard_at = time.monotonic()
        while time.monotonic() - heard_at < SILENCE_SECONDS:
            for message in answers.messages(1):
                heard_at, answer = time.monotonic(), msgspec.json.decode(message, type=_Answer)
                yield from answer.folders
                if answer.is_last:
                    return
    raise MlschedError(f"node {node} does not answer")


def answer(store: NodeStore, user: str, token: str, folders: list[Folder], is_last: bool) -> None:
    channel = keys.folder_answers(user, store.name, token)
    store.connection.call("PUBLISH", channel, msgspec.json.encode(_Answer(folders, is_last)))
