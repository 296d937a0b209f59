"""What must hold after every event and every round."""

from collections import Counter
from collections.abc import Iterator

from mlsched.core.state import ClusterState
from mlsched.model.job import Reason, State


def violations(state: ClusterState) -> Iterator[str]:
    expected = {}
    for job in state.jobs.values():
        queued = job.state is State.QUEUED
        if job.state.finished:
            yield f"{job.id} has finished and is still tracked"
        if queued != (job.id in state.queue) or queued == (job.id in state.active):
            yield f"{job.id} is {job.state}, which the queue or the active jobs contradict"
        if queued != (job.attempt is None) or any(a.finished_at is None for a in job.attempts[:-1]):
            yield f"{job.id} is {job.state} with attempts {job.attempts}"
        for earlier in job.attempts[:-1]:
            ran = any(t.outcome and t.outcome.reason is not Reason.DECLINED for t in earlier.tasks)
            if ran and not job.spec.preemptible:
                yield f"{job.id} ran again without allowing it"
        for task in job.attempt.tasks if job.attempt else ():
            if task.outcome is None:
                expected[task.key] = task.allocation
    booked = {key: held for one in state.ledgers.values() for key, held in one.holdings.items()}
    if booked != expected:
        yield f"the ledgers hold {sorted(booked)}, and the jobs {sorted(expected)}"
    for name, ledger in state.ledgers.items():
        cpus = Counter(slot for held in ledger.holdings.values() for slot in held.cpu_slots)
        if any(holders > 1 for holders in cpus.values()):
            yield f"a core of {name} is booked twice"
        if ledger.free_mem_mib() < 0:
            yield f"the memory of {name} is overbooked"
        for slot, gpu in enumerate(ledger.node.spec.gpus):
            shares = [held.gpu_mem_mib for held in ledger.gpu_holders(slot).values()]
            if len(shares) > 1 and (None in shares or sum(s or 0 for s in shares) > gpu.mem_mib):
                yield f"GPU {gpu.index} of {name} is overbooked"
