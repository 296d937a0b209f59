"""A running service's cores follow what its gateway asks for, with no restart.

A gateway asks for fewer only after its engines have left the last ones, so those are free at once.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from mlsched.core import eviction, lifecycle
from mlsched.core.state import ClusterState
from mlsched.model.events import Redeployed, Sample
from mlsched.model.job import Job, Reason, State
from mlsched.model.service import Service, Tuning


def hear(state: ClusterState, job: Job, samples: Iterable[Sample]) -> None:
    attempt = job.attempts[-1]
    for sample in samples:
        if job.spec.service and sample.port and sample.cores and 0 < sample.port < 65536:
            job.port = int(sample.port)
            attempt.wants = int(
                max(job.spec.cpus or 1, min(sample.cores, job.spec.service.max_cpus))
            )
            # Its callers know this machine's address, so it comes back here.
            job.storage = state.ledgers[attempt.tasks[0].allocation.node].node.spec.storage
        if job.spec.service and sample.revision is not None and abs(sample.revision) < 2**40:
            _hear_of_plan(state, job, job.spec.service, int(sample.revision), sample.rates or {})


def _hear_of_plan(
    state: ClusterState, job: Job, service: Service, revision: int, rates: dict[str, float]
) -> None:
    job.attempts[-1].revision = revision
    if service.deployment and service.deployment.revision == revision:
        names = (demand.name for demand in service.deployment.problem.models)
        job.rates = job.rates | {n: rates[n] for n in names if 0 < rates.get(n, 0) < 1e12}
    _change(state, job, service)


def tune(state: ClusterState, job: Job, tuning: Tuning) -> None:
    if job.spec.service:
        _change(state, job, replace(job.spec.service, tuning=tuning))


def redeploy(state: ClusterState, job: Job, event: Redeployed) -> None:
    if not (service := job.spec.service):
        return
    if service.hosting and event.hosting:
        _change(state, job, replace(service, hosting=event.hosting))
    elif service.deployment and event.deployment:
        if event.instead_of not in (None, service.deployment.revision):
            return
        # A load above the new file's rate has not gone away.
        models = event.deployment.problem.models
        job.rates = {m.name: job.rates[m.name] for m in models if job.rates.get(m.name, 0) > m.rate}
        _change(state, job, replace(service, deployment=event.deployment))


def _change(state: ClusterState, job: Job, service: Service) -> None:
    job.spec = replace(job.spec, service=service)
    state.touch_job(job)
    if job.attempt:
        lifecycle.assign(state, job, job.attempt.tasks)


def adjust(state: ClusterState, now: float) -> None:
    """Before each round, so that a core that was cleared for a service goes to nobody else."""
    for job in state.services.values():
        if job.state is not State.RUNNING or not (wants := job.attempts[-1].wants):
            continue
        held = job.attempts[-1].tasks[0].allocation
        if quota := state.roster.quotas.get(job.user):
            left = state.accounts.allowances([(job.user, quota)])[job.user].cpus
            wants = int(min(wants, len(held.cpu_slots) + max(0, left)))
        ledger = state.ledgers[held.node]
        may_grow = wants > len(held.cpu_slots) and state.takes_jobs(ledger.node, now)
        slots = (*held.cpu_slots, *(ledger.free_cpu_slots() if may_grow else ()))[:wants]
        if slots != held.cpu_slots:
            _rebook(state, job, slots, now)
        if may_grow and len(slots) < wants:
            _clear_a_core(state, held.node, now)


def _rebook(state: ClusterState, job: Job, slots: tuple[int, ...], now: float) -> None:
    attempt, task = job.attempts[-1], job.attempts[-1].tasks[0]
    lifecycle.charge(state, job, now)
    attempt.cores, attempt.rebooked_at = len(slots), now
    state.accounts.add(job, 1)
    ledger = state.ledgers[task.allocation.node]
    task.allocation = replace(task.allocation, cpu_slots=slots)
    task.cpus = tuple(sorted({ledger.node.spec.cpus[slot].cpu for slot in slots}))
    ledger.release(task.key)
    ledger.book(task.key, task.allocation)
    state.touch_node(ledger)
    state.touch_job(job)
    lifecycle.assign(state, job, [task])


def _clear_a_core(state: ClusterState, node: str, now: float) -> None:
    """One job at a time: of those that allow it, the smallest, and then the weakest."""
    found = (state.live_task(key, node) for key in state.ledgers[node].holdings)
    jobs = [job for job, _ in filter(None, found)]
    allowed = [job for job in jobs if eviction.may_preempt(job, state.settings, now)]
    if allowed and not any(job.state is State.STOPPING for job in jobs):
        victim = min(allowed, key=lambda j: (j.spec.total_gpus, j.spec.workers, j.priority.value))
        lifecycle.request_stop(state, victim, Reason.PREEMPTED)
