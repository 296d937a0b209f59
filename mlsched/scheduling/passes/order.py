"""The order in which a pass takes jobs."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from mlsched.model.job import Job
from mlsched.scheduling.view import View

#: Gives queued jobs with their classes, the first in line first. Adding a class to the set that it
#: is given skips the rest of that class.
Waiting = Callable[[set[str]], Iterator[tuple[str, Job]]]


class Order(NamedTuple):
    waiting: Waiting
    #: Jobs that hold resources, the last in line first.
    weakest: Callable[[], Iterator[Job]]
    #: Higher is further ahead.
    rank: Callable[[Job], float]
    #: Called for each job that will start (1) or stop (-1), which may reorder the rest.
    note: Callable[[Job, int], None] = lambda job, sign: None
    #: Whether users take turns, so that the jobs of two users are not to be compared.
    by_user: bool = False
    #: A short cut to the jobs of `weakest` that a waiting job is ahead of and might displace. It
    #: may give none if they hold fewer than so many GPUs.
    within_reach: Callable[[Job, int], list[Job]] | None = None


def by_priority(view: View) -> Order:
    """The order by priority. It costs nothing, as the queue is kept in this order."""
    return Order(view.queued, view.weakest, attrgetter("priority.value"))


def as_listed(jobs: Sequence[Job]) -> Order:
    """The order of a list, where no per-job priority can express it. This visits all jobs."""
    ranks = {job.id: -position for position, job in enumerate(jobs)}
    return Order(
        lambda closed: (
            (j.job_class, j) for j in jobs if j.job_class and j.job_class not in closed
        ),
        lambda: (job for job in reversed(jobs) if job.holds_devices),
        lambda job: ranks[job.id],
    )
