"""The data of the pages that have charts: a job, sweeps, and a comparison of jobs."""

from collections import Counter
from collections.abc import Sequence

from mlsched.api import arrays, output, views
from mlsched.api.forecasts import forecast_text
from mlsched.api.nodes import nodes_up
from mlsched.api.why import term_sources, why_view
from mlsched.errors import BadInput
from mlsched.model import metrics
from mlsched.model.job import Job, State
from mlsched.web import curves
from mlsched.web.page_request import ROWS, Data, PageRequest
from mlsched.web.wording import REASONS, exception_in, outcome

CURVES = 24
#: For each line, when one job is drawn and when many are.
_POINTS, _POINTS_OF_MANY = 1500, 400


def job(request: PageRequest) -> Data:
    session, cluster = request.session, request.cached.cluster
    record = session.load(request.query.get("id", ""))
    if record.spec.expands:
        return {"array": record.id, "is_array": True}
    why = why_view(record, cluster, session.family(record))
    data = request.row(record) | views.job_view(record, cluster) | {"why": why}
    data["forecast_text"] = why["forecast"] and forecast_text(record, why["forecast"])
    history = [
        each | {"reason": REASONS.get(each["reason"])} for each in views.history_view(record)
    ]
    data |= {"history": history, "sources": term_sources(why["factors"])}
    if (found := request.curves(record)) is None:
        return data | {"series": None, "latest": None, "exception": None, "log": None}
    rank = request.number("task", 0) if request.query.get("task") else None
    log = output.log_end(session, record, nodes_up(cluster), rank)
    names = list(filter(None, metrics.forms(record.spec.metric, found)))
    loss = metrics.forms("loss", found)[0] if record.progress.broken else None
    return data | {
        "series": [
            line for n in names for line in curves.lines(n, found[n], request.span, _POINTS)
        ],
        "latest": [curves.latest(n, found[n]) for n in dict.fromkeys([*names, loss]) if n],
        "exception": exception_in(log) if record.state is State.FAILED else None,
        "log": log,
    }


def _together(request: PageRequest, jobs: Sequence[Job], metric: str) -> Data:
    """One value of each job: that which the address names, or else the one that decides."""
    found = {job.id: own for job in jobs if (own := request.curves(job))}
    names = list(dict.fromkeys(name for own in found.values() for name in own))
    training, validation = metrics.forms(metric, names)
    name = request.query.get("value") or validation or training or next(iter(names), metric)
    series = [
        line
        for job_id, own in found.items()
        if name in own
        for line in curves.lines(job_id, own[name], request.span, _POINTS_OF_MANY)
    ]
    return {"series": series, "value_names": names, "drawn": name}


def compare(request: PageRequest) -> Data:
    given = list(dict.fromkeys(request.query.get("ids", "").replace(",", " ").split()))
    session, jobs, problems = request.session, dict[str, Job](), []
    for each in given[: CURVES + 1]:
        try:
            jobs |= {job.id: job for job in session.expand(session.load(each))}
        except BadInput as error:
            problems.append(str(error))
    if max(len(jobs), len(given)) > CURVES:
        problems.append(f"only the first {CURVES} jobs are drawn")
    shown = list(jobs.values())[:CURVES]
    if closed := [job.id for job in shown if not session.may_act_for(job.user)]:
        problems.append(f"only owners and admins see the curves of {', '.join(closed)}")
    drawn = _together(request, shown, shown[0].spec.metric if shown else "loss")
    return drawn | {"jobs": list(map(request.row, shown)), "problems": problems}


def _state(jobs: Sequence[Job], counts: Counter[str]) -> str:
    """A run that diverges is a result of a sweep, and not its failure."""
    if (state := arrays.overall_state(jobs)) is not State.FAILED:
        return state.value
    if counts["failed"] + counts["diverged"] + counts["cancelled"] == len(jobs):
        return "failed"
    return "partly failed" if counts["failed"] else "finished"


def _summary(array_id: str, name: str, jobs: list[Job]) -> Data:
    element, spec, counts = jobs[0].spec.element, jobs[0].spec, Counter(map(outcome, jobs))
    bests = [best for job in jobs if (best := job.progress.best) is not None]
    return {
        "id": array_id,
        "name": name,
        "state": _state(jobs, counts),
        "counts": counts,
        "names": list(element.parameters) if element else [],
        "metric": spec.metric,
        "best": (min if spec.mode == "min" else max)(bests, default=None),
        "submitted_at": max(job.submitted_at for job in jobs),
    }


def sweeps(request: PageRequest) -> Data:
    shown, paging = request.page_of(list(request.cached.arrays.items()))
    names = request.session.array_names([array_id for array_id, _ in shown])
    found = [_summary(i, names.get(i, jobs[0].spec.name), jobs) for i, jobs in shown]
    return {"sweeps": found, **paging}


def sweep(request: PageRequest) -> Data:
    session = request.session
    whole = session.load(request.query.get("id", ""))
    jobs = {job.id: job for job in session.trials(whole)}
    ranking = arrays.leaderboard(jobs.values(), request.cached.cluster.now)
    shown, paging = request.page_of(ranking)
    drawn = [job for row in ranking[:CURVES] if (job := jobs[row["id"]]).progress.step is not None]
    may_read = session.may_act_for(whole.user)
    return _summary(whole.id, whole.spec.name, list(jobs.values())) | {
        **request.cancelling(whole),
        **(_together(request, drawn, whole.spec.metric) if may_read else {"series": None}),
        "command": whole.spec.command,
        "mode": whole.spec.mode,
        "core_hours": sum(row["core_hours"] for row in ranking),
        "gpu_hours": sum(row["gpu_hours"] for row in ranking),
        "rows": [request.row(j := jobs[row["id"]]) | row | _trial(j) for row in shown],
        "first_rank": (paging["page"] - 1) * ROWS + 1,
        **paging,
    }


def _trial(job: Job) -> Data:
    return {"outcome": outcome(job), "value": views.latest_value(job)}
