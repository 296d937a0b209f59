"""The jobs that have waited for `auto.long_wait`, and which of them go before all others.

If all did, a backlog would run in order of arrival, and its longest jobs would take the cluster.
So each owner's oldest go first for as long as they fit in a part of it.
"""

from bisect import insort

from mlsched.model.job import Job
from mlsched.scheduling.resources.accounts import Accounts

SHARE = 1 / 8


class LongWaits:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        #: By owner: the jobs that go first, with their shares of the cluster, and those to follow.
        self._first: dict[str, dict[str, float]] = {}
        self._next: dict[str, list[Job]] = {}
        self._known: set[str] = set()

    def goes_first(self, job: Job) -> bool:
        return job.id in self._first.get(job.user, ())

    def add(self, job: Job) -> list[str]:
        """This and `discard` return the jobs that now go first, and did not before."""
        if job.id in self._known:
            return []
        self._known.add(job.id)
        insort(self._next.setdefault(job.user, []), job, key=lambda each: each.serial)
        return self._promote(job.user)

    def discard(self, job: Job) -> list[str]:
        if job.id not in self._known:
            return []
        self._known.remove(job.id)
        if self._first[job.user].pop(job.id, None) is None:
            self._next[job.user] = [each for each in self._next[job.user] if each is not job]
        return self._promote(job.user)

    def _promote(self, user: str) -> list[str]:
        first, waiting, promoted = self._first.setdefault(user, {}), self._next[user], []
        while waiting:
            share = self._accounts.share(waiting[0].spec.amount)
            if first and sum(first.values()) + share > SHARE:
                break
            promoted.append(job_id := waiting.pop(0).id)
            first[job_id] = share
        return promoted
