"""The few fields of a job's record that a list needs. They decode in a third of the time."""

from msgspec import Raw, Struct, field, json

from mlsched.model.job import Job, State
from mlsched.store.migrations import decode_job


class _Element(Struct, gc=False):
    index: int


class _Spec(Struct, gc=False):
    name: str
    element: _Element | None = None


class _Priority(Struct, gc=False, frozen=True):
    value: float = 0.0


class JobSummary(Struct, gc=False):
    """Its fields are named as those of `Job`."""

    id: str
    number: int
    spec: _Spec
    submitted_at: float
    state: State
    attempts: tuple[Raw, ...] = ()
    priority: _Priority = _Priority()
    job_class: str | None = field(default=None, name="lane")
    held: bool = False
    record: bytes = b""

    @property
    def serial(self) -> tuple[float, int, int]:
        element = self.spec.element
        return self.submitted_at, self.number, element.index if element else 0


def decode(records: list[bytes]) -> list[JobSummary]:
    summaries = json.decode(b"[%b]" % b",".join(records), type=list[JobSummary])
    for summary, record in zip(summaries, records, strict=True):
        summary.record = record
    return summaries


def whole(job: Job | JobSummary) -> Job:
    return decode_job(job.record) if isinstance(job, JobSummary) else job


class _Listed(Job, gc=False):
    """A record without its progress and the terms of its priority, which take long to decode."""

    progress: Raw = Raw()  # type: ignore[assignment]
    priority: _Priority = _Priority()  # type: ignore[assignment]


def decode_for_listing(records: list[bytes]) -> list[Job]:
    return list(json.decode(b"[%b]" % b",".join(records), type=list[_Listed]))
