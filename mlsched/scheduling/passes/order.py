"""The order in which a round takes jobs."""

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
    #: Is told of each job that is to start (1) or to stop (-1), which may change the rest.
    note: Callable[[Job, int], None] = lambda job, sign: None
    #: Whether users take turns, so that the jobs of two users are not to be compared.
    by_user: bool = False
    #: A short cut to the jobs of `weakest` that a waiting job is ahead of and might displace. It
    #: may give none if they hold fewer than so many GPUs.
    within_reach: Callable[[Job, int], list[Job]] | None = None


def by_priority(view: View) -> Order:
    """Costs nothing, as the core keeps jobs in this order."""
    return Order(view.queued, view.weakest, attrgetter("priority.value"))


def as_listed(jobs: Sequence[Job]) -> Order:
    """For an order that no priority of a single job can express. It costs a pass over all."""
    ranks = {job.id: -position for position, job in enumerate(jobs)}
    return Order(
        lambda closed: (
            (j.job_class, j) for j in jobs if j.job_class and j.job_class not in closed
        ),
        lambda: (job for job in reversed(jobs) if job.attempt),
        lambda job: ranks[job.id],
    )
