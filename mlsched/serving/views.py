"""What `status`, `show` and the dashboard say about services."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mlsched.api.views import DriverView
from mlsched.model import addresses
from mlsched.model.job import Job
from mlsched.model.overview import Overview
from mlsched.serving.servers.settings import Demand
from mlsched.serving.service import Release, ReleaseDetails, read_details, service_of

if TYPE_CHECKING:
    from mlsched.web.page_request import PageRequest


def service_url(job: Job, cluster: Overview) -> str | None:
    """The service's URL, or None while it does not answer."""
    if not (job.attempt and job.attempt.wanted_cores and (service := service_of(job.spec))):
        return None
    host, node = service.host, cluster.nodes.get(job.attempt.tasks[0].allocation.node)
    if node and host in addresses.EVERYWHERE:
        host = node.spec.address or node.spec.host
    return f"http{'s' * bool(service.certificate)}://{addresses.with_port(host, job.port)}"


class ServiceView(DriverView):
    @staticmethod
    def fields(job: Job, cluster: Overview) -> dict[str, Any] | None:
        if not (service := service_of(job.spec)) or not service.has_url:
            return None
        if server := service.server:
            demand = read_details(job.details, Demand)
            counts = {"engines": demand.ready * (not job.state.finished), "wanted": demand.replicas}
            counts |= {"least": server.least, "most": server.most}
        else:
            engines = len(job.attempt.tasks[0].allocation.cpu_slots) if job.attempt else 0
            counts = {"engines": engines, "wanted": job.attempt.wanted_cores if job.attempt else 0}
            counts |= {"least": job.spec.cpus or 1, "most": service.max_cpus}
        releases = read_details(job.details, ReleaseDetails)
        release = releases.in_force or Release(0, job.spec.command[-1], service)
        return {
            "url": service_url(job, cluster),
            "certificate": service.certificate,
            "slo_seconds": None if server else release.service.slo_seconds,
            "model": None if server or service.deployment else release.model,
            "refusal": releases.refusal if releases.refused > release.number else None,
            **counts,
            "batch_size": service.tuning.batch,
            "threshold": service.tuning.threshold,
        }

    @staticmethod
    def note(fields: dict[str, Any]) -> str:
        return str(fields["url"] or "loading its model")

    @staticmethod
    def rows(fields: dict[str, Any]) -> Iterator[tuple[str, object]]:
        yield "url", fields["url"]
        yield from (("model", fields["model"]), ("refused update", fields["refusal"]))
        if slo_seconds := fields["slo_seconds"]:
            yield "target", f"p95 within {slo_seconds * 1000:g} ms"
        counts = "{engines} of {least} to {most}; it asks for {wanted}".format(**fields)
        yield "engines" if slo_seconds else "replicas", counts
        yield from (("batch size", fields["batch_size"]), ("threshold", fields["threshold"]))


def services_page(request: "PageRequest") -> dict[str, Any]:
    found = ((job, service_of(job.spec)) for job in request.cached.unfinished if job.spec.driver)
    shown, paging = request.page_of([(j, s.deployment) for j, s in found if s and s.has_url])
    rows = [
        request.row(job) | {"models": [each.name for each in plan.problem.models] if plan else []}
        for job, plan in shown
    ]
    return {"services": rows, **paging}
