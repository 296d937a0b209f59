"""What `status`, `show` and the dashboard say about services."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mlsched.api.views import DriverView
from mlsched.model import addresses
from mlsched.model.job import Job
from mlsched.model.overview import Overview
from mlsched.serving.service import service_of

if TYPE_CHECKING:
    from mlsched.web.pages import PageRequest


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
        if not (service := service_of(job.spec)) or service.hosting:
            return None
        return {
            "url": service_url(job, cluster),
            "certificate": service.certificate,
            "slo_seconds": service.slo_seconds,
            "engines": len(job.attempt.tasks[0].allocation.cpu_slots) if job.attempt else 0,
            "wanted": job.attempt.wanted_cores if job.attempt else 0,
            "least": job.spec.cpus,
            "most": service.max_cpus,
            "batch_size": service.tuning.batch,
            "threshold": service.tuning.threshold,
        }

    @staticmethod
    def note(fields: dict[str, Any]) -> str:
        return str(fields["url"] or "loading its model")

    @staticmethod
    def rows(fields: dict[str, Any]) -> Iterator[tuple[str, object]]:
        yield "url", fields["url"]
        yield "target", f"p95 within {fields['slo_seconds'] * 1000:g} ms"
        yield "engines", "{engines} of {least} to {most}; it asks for {wanted}".format(**fields)
        yield from (("batch size", fields["batch_size"]), ("threshold", fields["threshold"]))


def services_page(request: "PageRequest") -> dict[str, Any]:
    found = ((job, service_of(job.spec)) for job in request.cached.unfinished if job.spec.driver)
    shown, paging = request.page_of([(j, s.deployment) for j, s in found if s and not s.hosting])
    rows = [
        request.row(job) | {"models": [each.name for each in plan.problem.models] if plan else []}
        for job, plan in shown
    ]
    return {"services": rows, **paging}
