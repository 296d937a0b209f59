"""One reconciling step for a deployed plan. All state is stored, so any scheduler can continue."""

from collections import Counter
from contextlib import suppress

import msgspec
import structlog
from msgspec.structs import replace

from mlsched.api.controllers import Leader
from mlsched.api.output import last_lines
from mlsched.errors import BadInput, UnknownJob
from mlsched.model import ids, wording
from mlsched.model.addresses import is_loopback
from mlsched.model.job import Job, State
from mlsched.model.node import Node, NodeState
from mlsched.model.spec import JobSpec
from mlsched.serving.deployment import ROLLOUTS, Deployment, Hosting, PendingRollout, Rollout, Slot
from mlsched.serving.packing import Problem, is_core
from mlsched.serving.planning.planner import make_plan
from mlsched.serving.replicas import hardware, rollout
from mlsched.serving.service import (
    PlanDetails,
    Service,
    as_config,
    read_details,
    service_of,
    with_service,
)
from mlsched.serving.views import service_url

log = structlog.get_logger()

#: How long a new plan's replicas may take to be ready while an older plan serves.
TIMEOUT_SECONDS = 600.0
#: The backoff before replanning after a failure or shortfall, and before replacing a device's job.
RETRY_SECONDS, REPLACE_SECONDS = 60.0, 5.0


class Deployer:
    """`spec` is the gateway's whole spec, which names its environment and snapshot."""

    def __init__(self, leader: Leader, gateway: Job, spec: JobSpec) -> None:
        self._leader, self._session = leader, leader.session
        self._gateway, self._spec = gateway, spec
        self._cluster = self._session.overview()
        self._now = self._cluster.now
        self._state = self._session.read_record(ROLLOUTS, gateway.id, Rollout)
        self._saved = msgspec.json.encode(self._state)

    def step(self) -> None:
        service, attempt, state = service_of(self._spec), self._gateway.attempt, self._state
        url = service_url(self._gateway, self._cluster)
        if (
            not (service and service.deployment and attempt and url)
            or self._gateway.state is not State.RUNNING
        ):
            return
        self._url, self._certificate = url, service.certificate
        self._nodes = hardware.usable_nodes(self._cluster, self._gateway.user, self._spec.require)
        if is_loopback(service.host):
            home = self._cluster.nodes.get(attempt.tasks[0].allocation.node)
            self._nodes = hardware.beside(home, self._nodes) if home else []
        asked = service.deployment
        self._asked_rates = read_details(self._gateway.details, PlanDetails).rates_for(asked)
        if asked.revision != state.revision and asked != state.basis:
            state.revision = asked.revision
            self._plan(asked, is_asked=True)
        elif state.basis and not state.pending and asked != state.basis:  # it was abandoned
            restored, given_up = as_config(deployment=state.basis), self._spec.config["deployment"]
            self._session.configure(self._gateway.id, restored, deployment=given_up)
        elif state.basis and not state.pending and self._is_due(state.basis.problem):
            self._plan(state.basis, is_asked=False)
        elif state.failure and not state.basis and self._now - state.changed_at > RETRY_SECONDS:
            self._session.cancel(self._gateway)  # the command that applied it has gone
        self._save()
        staffed = [(self._staff(slot), slot) for slot in state.slots]
        jobs = {slot.number: job for job, slot in staffed}
        if state.pending:
            self._judge(state.pending, jobs)
        for slot in state.slots:
            self._instruct(slot, jobs[slot.number])
        self._save()

    def _save(self) -> None:
        if (encoded := msgspec.json.encode(self._state)) != self._saved:
            self._leader.write_record(ROLLOUTS, self._gateway.id, self._state)
            self._saved = encoded

    def _rates(self, problem: Problem) -> dict[str, float]:
        return {m.name: self._asked_rates.get(m.name, m.rate) for m in problem.models}

    def _is_due(self, problem: Problem) -> bool:
        state = self._state
        is_rested = self._now - state.changed_at >= RETRY_SECONDS
        if state.failure:
            return is_rested and self._rates(problem) != state.rates
        return self._rates(problem) != state.rates or (is_rested and state.is_short)

    def _plan(self, basis: Deployment, is_asked: bool) -> None:
        """Start a rollout. An applied plan may queue for hardware; a surge takes what is free."""
        state, problem, rates = self._state, basis.problem, self._rates(basis.problem)
        held = Counter(slot.kind for slot in state.slots)
        at_hand = hardware.within(problem, self._nodes, held)
        try:
            if state.plan and not is_asked:
                plan, state.is_short = rollout.replan(at_hand, rates, state.plan)
            elif (plan := make_plan(rollout.with_rates(at_hand, rates))).unserved:
                plan = make_plan(hardware.within(problem, self._nodes))
                state.is_short = True
            if plan:
                self._begin(PendingRollout(basis, rates, plan), None if is_asked else held)
            else:
                state.rates, state.changed_at, state.failure = rates, self._now, None
        except BadInput as error:
            self._abandon(str(error))

    def _begin(self, pending: PendingRollout, held: Counter[str] | None) -> None:
        if not pending.plan.replicas:
            raise BadInput("no model can be served on this cluster's devices")
        rollout.begin(self._state, pending, self._now)
        for kind, needed in Counter(slot.kind for slot in self._state.slots).items():
            if needed > (there := hardware.available(kind, self._nodes, held)):
                raise BadInput(
                    f"to run old and new replicas at once takes {needed} x {kind}, and there is "
                    f"room for {there}; cancel {self._gateway.id} and apply the file again"
                )
        log.info("new plan", job=self._gateway.id, cost=pending.plan.cost)

    def _staff(self, slot: Slot) -> Job | None:
        """Return the slot's job, submitting a new one if it has ended or is stuck."""
        job = None
        with suppress(UnknownJob):
            job = self._session.load(slot.job) if slot.job else None
        never_ran = job and job.state.finished and not slot.running  # this ends the rollout
        if slot.job and not never_ran and self._is_lost(job, slot.kind):
            if job and self._now - job.submitted_at < REPLACE_SECONDS:
                return job
            log.warning("replacing a plan's device", job=slot.job)
            slot.number, slot.job, job = self._state.next_number(), None, None
            self._save()
        if not slot.job and (node := self._choose_node(slot.kind)):
            self._submit(slot, node)
        return job

    def _is_lost(self, job: Job | None, kind: str) -> bool:
        if not job or job.state.finished or job.state is State.STOPPING:
            return True
        node = self._cluster.nodes.get(job.spec.require["node"])
        if node and node.state is NodeState.UP:
            since = job.submitted_at if job.state is State.QUEUED else self._now
        else:
            since = node.seen_at if node else 0
        has_capacity = any(hardware.devices_on(other, kind, True) for other in self._nodes)
        return has_capacity and self._now - since > self._cluster.settings.requeue_after_seconds

    def _choose_node(self, kind: str) -> Node | None:
        able = [node for node in self._nodes if hardware.devices_on(node, kind)]
        if node := max(able, key=lambda n: hardware.devices_on(n, kind, True), default=None):
            cpus, gpus = node.booked.cpus + 1, node.booked.gpus + (not is_core(kind))
            node.booked = replace(node.booked, cpus=cpus, gpus=gpus)
        return node

    def _hosting(self, slot: Slot) -> Hosting:
        leaving = tuple(engine for engine in slot.running if engine not in slot.target)
        return Hosting(self._url, not is_core(slot.kind), slot.target, leaving)

    def _submit(self, slot: Slot, node: Node) -> None:
        """Submit a device's job, with the gateway's owner and environment."""
        hosting, gateway = self._hosting(slot), self._gateway
        spec = replace(
            self._spec,
            command=(*self._spec.command[:-1], "mlsched.serving.replicas.host"),
            name=f"{self._spec.name}.{ids.tidy_name(slot.kind)}",
            cpus=None if hosting.is_gpu else 1,
            gpus=int(hosting.is_gpu),
            require=self._spec.require | {"node": node.spec.name},
            retries=0,
            key=f"{gateway.id} device {slot.number}",  # so a takeover submits no second one
        )
        service = Service(1, 1, hosting=hosting, certificate=self._certificate)
        slot.job = self._session.enqueue(with_service(spec, service), {}, gateway.user).id

    def _instruct(self, slot: Slot, job: Job | None) -> None:
        if job and (service := service_of(job.spec)) and service.hosting != self._hosting(slot):
            self._session.configure(job.id, as_config(hosting=self._hosting(slot)))

    def _judge(self, pending: PendingRollout, jobs: dict[int, Job | None]) -> None:
        state, is_ready = self._state, True
        for slot in (slot for slot in state.slots if slot.target):
            job, revision = jobs[slot.number], self._hosting(slot).revision
            said = read_details(job.details, PlanDetails).revision if job and job.attempt else 0
            if job and (said == -revision or (job.state.finished and not slot.running)):
                self._abandon(f"{self._cause(job)} (see `mlsched logs {job.id}`)")
                return
            is_ready &= said == revision
        if is_ready:
            rollout.finish(state, pending, self._now)
            log.info("plan in force", job=self._gateway.id)
        elif state.plan and self._now - state.changed_at > TIMEOUT_SECONDS:
            self._abandon(f"its replicas were not ready in {wording.duration(TIMEOUT_SECONDS)}")

    def _cause(self, job: Job) -> str:
        lines = last_lines(self._session, job)
        said = [line for line in lines if line.startswith("cannot load")]
        return (
            said[-1] if said else f"{job.id} cannot start its replicas: {job.message or job.state}"
        )

    def _abandon(self, cause: str) -> None:
        log.warning("new plan given up", job=self._gateway.id)
        rollout.abandon(self._state, cause, self._now)
