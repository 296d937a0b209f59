"""Gandiva's affinity: keep jobs of one GPU count together, so that their gaps fit their like."""

from collections import Counter
from collections.abc import Iterable, Mapping

from mlsched.core.ledger import Ledger
from mlsched.core.placing import Placement
from mlsched.core.room import Room
from mlsched.core.view import View
from mlsched.model import ids
from mlsched.model.job import Job
from mlsched.policies.placement import pack


def _sizes(ledger: Ledger) -> set[int]:
    """How many of the node's GPUs each job on it has."""
    gpus: Counter[str] = Counter()
    for key, held in ledger.holdings.items():
        gpus[ids.split_task_key(key)[0]] += len(held.gpu_slots)
    return set(gpus.values()) - {0}


def _nodes(job: Job, task: int, placed: Mapping[int, str], room: Room) -> Iterable[Ledger]:
    packed, size = pack.nodes(job, task, placed, room), job.spec.total_gpus
    if placed or not size:
        return packed

    def affinity(ledger: Ledger) -> tuple[bool, int]:
        """Nodes of its own size, then empty ones, then any."""
        overloaded = bool(ledger.node.reading.contended)
        if ledger.spare()[0] < size:
            return (overloaded, 3)
        sizes = _sizes(ledger)
        return (overloaded, 0 if sizes == {size} else 2 if sizes else 1)

    return sorted(packed, key=affinity)


def same_size(view: View) -> Placement:
    return Placement(_nodes)
