"""Load control, MLFS's MLF-C: under overload a job follows the cheaper stop rule that it allows."""

from mlsched.core.fit import barrier
from mlsched.core.state import ClusterState
from mlsched.model.job import Job


def is_overloaded(state: ClusterState, job: Job, now: float) -> bool:
    """Whether most nodes are contended, or a job waits that could run on this one's nodes."""
    if 2 * len(state.contended) > len(state.ledgers):
        return True
    nodes = {task.allocation.node for task in job.attempts[-1].tasks}
    ledgers = [state.ledgers[name] for name in nodes if name in state.room(now)]
    for wait in state.waits.values():
        waiting = state.jobs.get(wait.job)
        if waiting is None or wait.replaces or wait.over_quota or wait.job not in state.queue:
            continue
        if not job.spec.gpus and wait.lacks_only_gpus:
            continue
        if any(not barrier(waiting, ledger) for ledger in ledgers):
            return True
    return False
