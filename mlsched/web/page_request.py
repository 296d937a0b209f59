"""What each page of the dashboard is made from."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from mlsched.api import views
from mlsched.api.nodes import nodes_up
from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.model.job import Job
from mlsched.scheduling.reasons import describe_request
from mlsched.web.cluster_cache import CachedCluster
from mlsched.web.curves import CurveCache, Series
from mlsched.web.wording import REASONS

T = TypeVar("T")
Data = dict[str, Any]
ROWS = 50


class PageRequest(NamedTuple):
    session: Session
    cached: CachedCluster
    curve_cache: CurveCache
    query: Mapping[str, str]

    def _read(self, name: str, parse: Callable[[object], T], default: T) -> T:
        try:
            return parse(given) if (given := self.query.get(name)) else default
        except ValueError as error:
            raise BadInput(f"{name}: {error}") from None

    def number(self, name: str, default: int, most: int = 10**9) -> int:
        return self._read(name, values.whole(0, most), default)

    @property
    def span(self) -> tuple[float, float]:
        """The steps to which a chart is zoomed."""
        return self._read("from", values.number, -math.inf), self._read(
            "to", values.number, math.inf
        )

    def page_of(self, items: Sequence[T], size: int = ROWS) -> tuple[Sequence[T], Data]:
        pages = max(1, -(-len(items) // size))
        page = max(1, min(self.number("page", 1), pages))
        paging = {"page": page, "pages": pages, "total": len(items)}
        return items[(page - 1) * size :][:size], paging

    def curves(self, job: Job) -> dict[str, Series] | None:
        """None if they are not this login's to see."""
        if not self.session.may_act_for(job.user):
            return None
        return self.curve_cache.read(self.session, job, set(nodes_up(self.cached.cluster)))

    def cancelling(self, job: Job) -> Data:
        is_asked = self.cached.is_cancelling(job)
        is_open = not (is_asked or job.state.finished)
        return {
            "cancelling": is_asked,
            "may_cancel": is_open and self.session.may_act_for(job.user),
        }

    def row(self, job: Job) -> Data:
        view = views.job_view(job, self.cached.cluster) | self.cancelling(job)
        if (note := views.job_note(view)) == job.reason:
            note = REASONS[job.reason]
        if view["cancelling"]:
            is_late = not self.cached.cluster.scheduler_running
            note = "Cancelling" + ", once the scheduler is back" * is_late
        return view | {
            "name": views.label(job)[:200],
            "note": note[:300],
            "asked": describe_request(job.spec),
            "nodes": list(dict.fromkeys(task["node"] for task in view["tasks"])),
            "command": [],
            "tasks": [],
        }
