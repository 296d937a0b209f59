"""The beat task that keeps deployed plans: it replans, and starts and ends their devices' jobs.

It acts as an admin's client would, so the scheduler's lock is never held for it.
"""

from collections.abc import Callable

import structlog

from mlsched.client.session import Session
from mlsched.errors import MlschedError, Unreachable
from mlsched.model.spec import JobSpec
from mlsched.store import rollouts
from mlsched.store.connection import LeadersWrite

log = structlog.get_logger()

REPLAN_SECONDS = 2.0


class Replanning:
    def __init__(
        self, url: str, plan_jobs: Callable[[], dict[str, JobSpec] | None], as_leader: LeadersWrite
    ) -> None:
        self._url, self._plan_jobs, self._as_leader = url, plan_jobs, as_leader
        self._session: Session | None = None
        self._known: set[str] | None = None

    def tick(self) -> None:
        if (specs := self._plan_jobs()) is None or (not specs and self._known == set()):
            return
        try:
            self._as_leader(("PING",))  # before it submits or cancels anything
            self._session = self._session or Session(self._url)
            self._keep(self._session, specs)
        except MlschedError as error:
            log.warning("plans are left as they are for now", cause=str(error))

    def _keep(self, session: Session, specs: dict[str, JobSpec]) -> None:
        gateways = {job for job, spec in specs.items() if spec.service and spec.service.deployment}
        in_use = set(gateways)
        for job in gateways:
            from mlsched.serving.replicas.steward import Steward  # most clusters never need it

            try:
                Steward(session, session.load(job), specs[job], self._as_leader).step()
            except Unreachable:
                raise
            except Exception:  # one user's plan must not stop another's
                log.exception("a plan cannot go on", job=job)
            in_use.update(slot.job or "" for slot in rollouts.read(session.connection, job).slots)
        for job in specs.keys() - in_use:
            session.cancel(session.load(job))
        if gateways != self._known:
            rollouts.keep_only(session.connection, self._as_leader, gateways)
            self._known = gateways
