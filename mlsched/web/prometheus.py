"""The cluster's metrics in Prometheus's format, for `/metrics`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from mlsched.api import admin
from mlsched.api.display import printable
from mlsched.api.nodes import node_views
from mlsched.api.session import Session
from mlsched.api.usage import usage_views
from mlsched.model.job import State
from mlsched.model.stats import BOUNDS_SECONDS
from mlsched.web.cluster_cache import CachedCluster

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MIB = 2**20
#: The labels' values, and then the number; None leaves the sample out.
Samples = Iterable[tuple[Any, ...]]


def _family(name: str, text: str, labels: str, samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"mlsched_{name}", text, labels=labels.split())
    # Keyed by labels, as two samples with the same labels would spoil the whole scrape.
    for names, value in {tuple(printable(str(v)) for v in s[:-1]): s[-1] for s in samples}.items():
        if value is not None:
            family.add_metric(names, value)
    return family


class _Collector:
    def __init__(self, session: Session, cached: CachedCluster) -> None:
        self._session, self._cached, self._cluster = session, cached, cached.cluster

    def collect(self) -> Iterator[Metric]:
        yield _family(
            "scheduler_up", "Whether a scheduler leads.", "", [(self._cluster.scheduler_running,)]
        )
        yield from (*self._stats(), *self._jobs(), *self._users(), *self._nodes())

    def _stats(self) -> Iterator[Metric]:
        stats = admin.scheduler_stats(self._session)
        text = "The work of the last periodic round."
        yield _family("round_seconds", text, "", [(stats.round_seconds,)])
        bounds = [*map(str, BOUNDS_SECONDS), "+Inf"]
        yield HistogramMetricFamily(
            "mlsched_decision_seconds",
            "From reading events to having the decision on disk.",
            buckets=list(zip(bounds, accumulate(stats.decisions), strict=True)),
            sum_value=stats.decision_seconds,
        )

    def _jobs(self) -> Iterator[Metric]:
        now, unfinished = self._cluster.now, self._cached.unfinished
        counts = Counter(job.state for job in unfinished)
        ends = Counter(j.state for j in self._cached.jobs if (j.finished_at or 0) > now - 3600)
        waits = (job.waited_seconds(now) for job in unfinished if job.job_class)
        running = [(job.id, job.user, job.spec.name, job) for job in unfinished if job.attempt]
        yield _family(
            "jobs", "Unfinished jobs.", "state", ((s, counts[s]) for s in State if not s.finished)
        )
        yield _family(
            "recent_jobs",
            "Jobs that ended in the past hour.",
            "state",
            ((state, ends[state]) for state in State if state.finished),
        )
        yield _family(
            "longest_wait_seconds",
            "The longest wait among the jobs that are free to start.",
            "",
            [(max(waits, default=0),)],
        )
        yield _family(
            "job_step",
            "The latest step of each running job.",
            "id user name",
            ((*labels, job.progress.step) for *labels, job in running),
        )
        yield _family(
            "job_value",
            "The latest value of the metric that each running job is watched for.",
            "id user name metric",
            ((*labels, job.spec.metric, job.progress.shown.value) for *labels, job in running),
        )

    def _users(self) -> Iterator[Metric]:
        users = usage_views(self._session, self._cluster, self._cached.unfinished)
        for name, field, text in (
            ("user_running_jobs", "running", "Jobs that hold hardware."),
            ("user_queued_jobs", "queued", "Jobs that wait."),
            ("user_gpus", "gpus", "GPUs held."),
            ("user_cores", "cpus", "Cores held."),
            ("user_lead_seconds", "lead_seconds", "Decayed use beyond an equal share."),
        ):
            yield _family(name, text, "user", ((user["user"], user[field]) for user in users))
        # Running attempts are left out: their estimate can fall a little, and a counter must not.
        recorded = admin.recorded_use(self._session)
        for name, kind in ("gpu", "gpus"), ("core", "cpus"):
            totals = {user["user"]: 0.0 for user in users}
            for (_, user, each), seconds in sorted(recorded.items()):
                totals[user] = totals.get(user, 0.0) + seconds * (each == kind)
            text = "Held by attempts that have ended."
            yield _family(f"user_{name}_seconds_total", text, "user", totals.items())

    def _nodes(self) -> Iterator[Metric]:
        nodes = node_views(self._cluster)
        up = [node for node in nodes if node["state"] not in ("down", "unreachable")]
        gpus = [(node["name"], gpu["index"], gpu) for node in up for gpu in node["devices"]]
        for name, text, samples in (
            ("up", "Whether it takes jobs.", ((n, n["state"] == "up") for n in nodes)),
            ("cores", "Its cores.", ((n, n["cpus"]) for n in nodes)),
            ("booked_cores", "Cores that jobs hold.", ((n, n["booked"]["cpus"]) for n in nodes)),
            ("gpus", "Its GPUs.", ((n, n["gpus"]) for n in nodes)),
            ("booked_gpus", "GPUs that jobs hold.", ((n, n["booked"]["gpus"]) for n in nodes)),
            ("memory_bytes", "Its memory.", ((n, n["mem_mib"] * _MIB) for n in nodes)),
            ("memory_used_bytes", "Memory in use.", ((n, n["mem_used_mib"] * _MIB) for n in up)),
            ("busy_ratio", "How busy its cores are.", ((n, n["cpu_percent"] / 100) for n in up)),
        ):
            yield _family(f"node_{name}", text, "node", ((n["name"], v) for n, v in samples))
        yield _family(
            "gpu_busy_ratio",
            "How busy it is.",
            "node gpu",
            ((*labels, gpu["percent"] and gpu["percent"] / 100) for *labels, gpu in gpus),
        )
        yield _family(
            "gpu_memory_used_bytes",
            "Its memory in use.",
            "node gpu",
            ((*labels, gpu["used_mib"] * _MIB) for *labels, gpu in gpus),
        )


def exposition(session: Session, cached: CachedCluster) -> bytes:
    return generate_latest(_Collector(session, cached))
