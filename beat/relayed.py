"""What running tasks ask for in their owners' names."""

import math
from contextlib import suppress

from mlsched.errors import BadInput, NotAllowed, Refused
from mlsched.model import events
from mlsched.scheduling.cluster import Cluster
from mlsched.spec.validation import validate
from mlsched.store import members, relay, requests
from mlsched.store.connection import Connection
from mlsched.store.inbox import Batch

from .requeues import with_finished

Request = events.Relayed | events.ReaderRequested
#: The longest that a node may read the queue after one of its tasks has asked.
_READER_SECONDS = 300.0


class TaskRequests:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._withdraw_at = math.inf

    def answer(self, cluster: Cluster, batch: Batch, event: Request, node: str, now: float) -> None:
        """A job repeats a request if the reply was lost, so each token is acted on once."""
        key = (node, event.token)
        if not (key in batch.answers or relay.is_answered(self._connection, *key)):
            batch.answers[key] = self._carry_out(cluster, event, node, now)

    def _carry_out(
        self,
        cluster: Cluster,
        event: Request,
        node: str,
        now: float,
    ) -> events.Answer:
        """Only a node that runs the task may speak for it, and only about its owner's jobs."""
        if not (found := cluster.state.live_task(event.task, node)):
            return events.Answer(error="the job that asks has ended, or has been given up")
        if members.was_removed(self._connection, owner := found[0].user):
            return events.Answer(error=f"the job's owner {owner} has been removed from the cluster")
        if isinstance(event, events.ReaderRequested):
            members.lend_reader(self._connection, node, event.password_sha256)
            self._withdraw_at = min(self._withdraw_at, now + _READER_SECONDS)
            return events.Answer()
        for change in event.changes:
            whole = with_finished(self._connection, cluster.state, change, owner)
            cluster.handle(events.Envelope(whole, owner, now))
        if not (spec := event.spec):
            return events.Answer()
        try:
            validate(spec)
            blobs = {digest: event.blobs.get(digest, b"") for digest in spec.blobs}
            terms = (cluster.state.settings, event.token)
            return events.Answer(*requests.submit(self._connection, owner, spec, blobs, *terms))
        except BadInput as error:
            return events.Answer(error=str(error))

    def withdraw_readers_if_due(self, now: float) -> None:
        if now >= self._withdraw_at:
            with suppress(NotAllowed, Refused):
                members.withdraw_readers(self._connection)
            self._withdraw_at = math.inf
