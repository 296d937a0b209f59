"""The controller of servers: it keeps as many replicas' jobs as each proxy wants."""

from contextlib import suppress

import msgspec
import structlog
from msgspec.structs import asdict, replace

from mlsched.api.controllers import Controller
from mlsched.errors import MlschedError, UnknownJob, Unreachable
from mlsched.model.job import Job, State
from mlsched.model.spec import JobSpec
from mlsched.serving.servers.settings import RECORDS, REPLICA_MODULE, Demand, Replica, Staffing
from mlsched.serving.service import Service, as_config, read_details, service_of, with_service
from mlsched.serving.views import service_url

log = structlog.get_logger()

#: How long after a replica has failed the next one is started.
REPLACE_SECONDS = 5.0


def replica_spec(proxy: JobSpec, service: Service, replica: Replica) -> JobSpec:
    """It has the proxy's owner, environment and folder."""
    assert service.server
    python, flag, dash_m, _, *command = proxy.command
    spec = replace(
        proxy,
        command=(python, flag, dash_m, REPLICA_MODULE, *command),
        name=f"{proxy.name}.replica",
        books_nothing=False,
        retries=0,  # the controller replaces it, with no backoff that grows
        **asdict(service.server.needs),
    )
    own = Service(1, spec.cpus or 1, certificate=service.certificate, replica=replica)
    return with_service(spec, own)


class ServerController(Controller):
    seconds = 1.0
    #: The proxies whose records were last kept. None before the first call.
    _known: set[str] | None = None

    def is_needed(self) -> bool:
        specs = (self.leader.persistent_jobs() or {}).values()
        return any(spec.config.keys() & {"server", "replica"} for spec in specs)

    def reconcile(self) -> None:
        if (specs := self.leader.persistent_jobs()) is None or (not specs and self._known == set()):
            return
        session = self.leader.session
        services = {job: service for job, spec in specs.items() if (service := service_of(spec))}
        proxies = {job for job, service in services.items() if service.server}
        for job, service in services.items():
            try:
                if job in proxies:
                    self._staff(session.load(job), specs[job], service)
                elif service.replica and service.replica.proxy not in proxies:
                    session.cancel(session.load(job))
            except Unreachable:
                raise
            except (MlschedError, ValueError):  # one user's server must not stop another's
                log.exception("a server cannot go on", job=job)
        if proxies != self._known:
            self.leader.keep_only(RECORDS, proxies)
            self._known = proxies

    def _staff(self, proxy: Job, spec: JobSpec, service: Service) -> None:
        session, demand = self.leader.session, read_details(proxy.details, Demand)
        cluster = session.overview(max_age_seconds=10)
        if not (service.server and (url := service_url(proxy, cluster))):
            return
        record = session.read_record(RECORDS, proxy.id, Staffing)
        before, now = msgspec.json.encode(record), session.now()
        replica = Replica(proxy.id, url, service.server.health_path)
        staying = self._review(record, demand, replica, now)
        wanted = min(demand.replicas, service.server.most)
        if record.failed and not demand.has_answered:
            wanted = 0  # its command is probably wrong
            session.cancel(proxy)
        elif record.failed != service.failed:
            session.configure(proxy.id, as_config(failed=record.failed))
        # Those that have answered leave when the proxy says so, as they may have requests.
        unready = [job for job in staying if not job.port]
        for job in unready[::-1][: max(0, len(staying) - wanted)]:
            session.cancel(job)
        for _ in range(wanted - len(staying)) if now > record.failed_at + REPLACE_SECONDS else ():
            record.submitted += 1
            key = f"{proxy.id} replica {record.submitted}"  # so a takeover submits no second one
            new = replace(replica_spec(spec, service, replica), key=key)
            record.jobs.append(session.enqueue(new, {}, proxy.user).id)
        if msgspec.json.encode(record) != before:
            self.leader.write_record(RECORDS, proxy.id, record)

    def _review(self, record: Staffing, demand: Demand, replica: Replica, now: float) -> list[Job]:
        """Forget the replicas that have ended, end the retired, and return the rest."""
        session, jobs = self.leader.session, []
        for job_id in record.jobs:
            with suppress(UnknownJob):
                jobs.append(session.load(job_id))
        for job in jobs:
            if job.state is State.FAILED and not job.port:
                record.failed, record.failed_at = job.id, now
            elif job.id in demand.retired and not job.state.finished:
                session.cancel(job)
            elif (own := service_of(job.spec)) and own.replica != replica:
                session.configure(job.id, as_config(replica=replica))
        record.jobs = [job.id for job in jobs if not job.state.finished]
        gone = {*demand.retired, *(job.id for job in jobs if job.state is State.STOPPING)}
        return [job for job in jobs if not job.state.finished and job.id not in gone]
