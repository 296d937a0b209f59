"""As little of a job's record as a list needs. It decodes in a third of the time."""

from msgspec import Raw, Struct, json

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


def decode(records: list[bytes]) -> list[Brief]:
    briefs = json.decode(b"[%b]" % b",".join(records), type=list[Brief])
    for brief, record in zip(briefs, records, strict=True):
        brief.record = record
    return briefs


def whole(job: Job | Brief) -> Job:
    return json.decode(job.record, type=Job) if isinstance(job, Brief) else job
