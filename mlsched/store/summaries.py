"""The few fields of a job that a list needs. They take a seventh of the bytes of its record."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec import Raw, Struct, json

from mlsched.model.job import Job, State


class JobSummary(Struct, gc=False, array_like=True):
    id: str
    serial: tuple[float, int, int]
    name: str
    state: State
    priority: float
    job_class: str | None
    held: bool
    has_run: bool
    is_element: bool


def summarise(job: Job) -> JobSummary:
    facts = (job.held, bool(job.attempts), job.spec.element is not None)
    return JobSummary(
        job.id, job.serial, job.spec.name, job.state, job.priority.value, job.job_class, *facts
    )


def decode(stored: list[bytes]) -> list[JobSummary]:
    return json.decode(b"[%b]" % b",".join(stored), type=list[JobSummary])


class Listing(NamedTuple):
    summaries: Sequence[JobSummary]
    #: Reads the records of some of them, and leaves out any that has left the history since.
    load: Callable[[list[str]], Iterable[Job]]

    @classmethod
    def of(cls, jobs: Iterable[Job]) -> "Listing":
        by_id = {job.id: job for job in jobs}
        return cls(list(map(summarise, by_id.values())), lambda ids: map(by_id.__getitem__, ids))


class _Priority(Struct, gc=False, frozen=True):
    value: float = 0.0


class _Listed(Job, gc=False):
    """A record without its progress and the terms of its priority, which take long to decode."""

    progress: Raw = Raw()  # type: ignore[assignment]
    priority: _Priority = _Priority()  # type: ignore[assignment]


def decode_for_listing(records: list[bytes]) -> list[Job]:
    return list(json.decode(b"[%b]" % b",".join(records), type=list[_Listed]))
