"""A port for each task of an attempt, so that two jobs on one host never meet."""

from collections.abc import Set

from mlsched.model.spec import JobSpec

#: Below the ports that Linux hands out to outgoing connections, and below torch's 29400 and 29500.
FIRST, COUNT = 20_000, 9_000
#: A job with more tasks than this gets only one port, for its rendezvous.
MOST = 256
_TRIES, _STRIDE = 100, 5563


def of(first: int, spec: JobSpec) -> range:
    return range(first, first + (spec.task_count if spec.task_count <= MOST else 1))


def choose(taken: Set[int], spec: JobSpec, now: float) -> int:
    """The first port of a free range. It varies with the time, so retries and clusters differ."""
    count, tries = len(of(0, spec)), _TRIES if len(taken) < COUNT else 0
    start, span = int(now * 1e6) * 7919, COUNT - count + 1
    ports = (FIRST + (start + tried * _STRIDE) % span for tried in range(tries))
    return next((p for p in ports if taken.isdisjoint(range(p, p + count))), FIRST + start % span)
