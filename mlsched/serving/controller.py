"""The controller of deployed plans: it replans, and starts and ends the jobs of their devices."""

import structlog

from mlsched.api.controllers import Controller
from mlsched.errors import Unreachable
from mlsched.model.spec import JobSpec
from mlsched.serving.deployment import ROLLOUTS, Rollout
from mlsched.serving.service import service_of

log = structlog.get_logger()


class PlanController(Controller):
    seconds = 2.0
    #: The gateways whose rollout records were last kept. None before the first call.
    _known: set[str] | None = None

    def is_needed(self) -> bool:
        return bool(self.leader.persistent_jobs())

    def reconcile(self) -> None:
        if (specs := self.leader.persistent_jobs()) is None or (not specs and self._known == set()):
            return
        services = {job: service for job, spec in specs.items() if (service := service_of(spec))}
        gateways = {job for job, service in services.items() if service.deployment}
        unused = {job for job, service in services.items() if service.hosting} - gateways
        session = self.leader.session
        for job in gateways:
            self._step(job, specs[job])
            unused -= {slot.job for slot in session.read_record(ROLLOUTS, job, Rollout).slots}
        for job in unused:
            session.cancel(session.load(job))
        if gateways != self._known:
            self.leader.keep_only(ROLLOUTS, gateways)
            self._known = gateways

    def _step(self, gateway: str, spec: JobSpec) -> None:
        from mlsched.serving.replicas.deployer import Deployer  # most clusters never need it

        try:
            Deployer(self.leader, self.leader.session.load(gateway), spec).step()
        except Unreachable:
            raise
        except Exception:  # one user's plan must not stop another's
            log.exception("a plan cannot go on", job=gateway)
