"""As little of a job's record as a list needs. It decodes five times as fast as the whole."""

from msgspec import Raw, Struct
from msgspec.json import Decoder

from mlsched.model.job import Job, State


class _Element(Struct, gc=False):
    index: int


class _Spec(Struct, gc=False):
    name: str
    element: _Element | None = None


class _Priority(Struct, gc=False, frozen=True):
    value: float = 0.0


class Brief(Struct, gc=False):
    """Its fields are named as those of `Job`."""

    id: str
    number: int
    spec: _Spec
    submitted_at: float
    state: State
    attempts: tuple[Raw, ...] = ()
    priority: _Priority = _Priority()
    lane: str | None = None
    held: bool = False
    record: bytes = b""

    @property
    def serial(self) -> tuple[float, int, int]:
        element = self.spec.element
        return self.submitted_at, self.number, element.index if element else 0


_BRIEF, _JOB = Decoder(Brief), Decoder(Job)


def decode(record: bytes) -> Brief:
    short = _BRIEF.decode(record)
    short.record = record
    return short


def whole(job: Job | Brief) -> Job:
    return _JOB.decode(job.record) if isinstance(job, Brief) else job
