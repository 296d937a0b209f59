"""The live learning loop: retrain on the cluster's history as an ordinary job, and adopt a winner.

It acts as an admin's client would, so the scheduler's lock is never held for it.
"""

import sys
import tempfile
from pathlib import Path

import msgspec
import structlog

from mlsched import weights
from mlsched.client import output
from mlsched.client.job import Job
from mlsched.client.request import prepare
from mlsched.client.session import Session
from mlsched.errors import MlschedError, Unreachable
from mlsched.learn.candidate import FEWEST_JOBS, HISTORY, MARK, MODEL, Candidate
from mlsched.model import events
from mlsched.model.job import State
from mlsched.model.settings import Settings
from mlsched.sim.export import write_history
from mlsched.store import learning, requests
from mlsched.store.connection import LeadersWrite
from mlsched.store.learning import Learning
from mlsched.store.records import Overview

log = structlog.get_logger()

PERIOD_SECONDS = 5.0
#: The latest so many jobs are learned from.
_MOST_JOBS = 5000


class Retraining:
    def __init__(self, url: str, settings: Settings, as_leader: LeadersWrite) -> None:
        self._url, self._settings, self._as_leader = url, settings, as_leader
        self._session: Session | None = None

    def tick(self) -> None:
        try:
            self._as_leader(("PING",))  # before it submits a job or chooses a model
            self._session = session = self._session or Session(self._url)
            cluster, before = session.overview(), learning.read(session.connection)
            try:
                after = self._step(session, cluster, before)
            except Unreachable:
                raise
            except (MlschedError, OSError, msgspec.DecodeError) as error:
                after = Learning(cluster.now, outcome=f"retraining failed: {error}")
            if after != before:
                learning.write(self._as_leader, after)
                log.info("retraining", job=after.job, outcome=after.outcome)
        except Unreachable as error:
            log.warning("Redis is away", error=str(error))

    def _step(self, session: Session, cluster: Overview, state: Learning) -> Learning:
        if state.job:
            job = Job(session, session.load(state.job))
            if not State(job.state).finished:
                return state
            outcome = _conclude(session, job, state, cluster.settings.policy)
            return Learning(cluster.now, outcome=f"{job.id}: {outcome}")
        if cluster.now < state.at + self._settings.learn_every_seconds:
            return state
        return self._submit(session, state)

    def _submit(self, session: Session, state: Learning) -> Learning:
        settings, choices = self._settings, learning.policy_choices(session.connection)
        cluster = session.overview()  # not from before that count
        jobs = [
            job
            for job in session.jobs(everything=True)
            if job.finished_at and job.started_at and job.spec.family != learning.FAMILY
        ][-_MOST_JOBS:]
        if len(jobs) < FEWEST_JOBS:
            outcome = f"not retrained: {len(jobs)} jobs have finished, and it takes {FEWEST_JOBS}"
            return Learning(cluster.now, outcome=outcome)
        command = [settings.learn_python or sys.executable, "-m", "mlsched.learn.retrain"]
        command += [settings.learn_policy, cluster.settings.policy, str(settings.learn_iterations)]
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, HISTORY).open("w", encoding="utf-8", newline="") as file:
                nodes = (node.spec for node in cluster.nodes.values())
                write_history(file, jobs, nodes, cluster.settings, session.family)
            if model := learning.chosen_weights(session.connection):
                Path(folder, MODEL).write_bytes(model)
            options = {
                "name": "retrain",
                "family": learning.FAMILY,
                "urgency": 1,
                "preemptible": True,
                "cwd": folder,
                "snapshot": True,
                "node_env": True,
                "metric": "jct",
                "steps": settings.learn_iterations,
                # So a scheduler that takes over at this moment submits no second one.
                "key": f"{learning.FAMILY} {state.at}",
            }
            job, _ = session.submit(prepare(command, options))
        return Learning(cluster.now, job.id, cluster.settings.policy, choices, state.outcome)


def _conclude(session: Session, job: Job, state: Learning, policy: str) -> str:
    if job.state != State.SUCCEEDED:
        return f"{job.state}; `mlsched logs {job.id}` has its output"
    pieces = output.stream_logs(session, job.id, 0, follow=False)
    text = b"".join(piece for piece in pieces if isinstance(piece, bytes))
    line = text.rpartition(MARK.encode())[2].partition(b"\n")[0]
    candidate = msgspec.json.decode(line, type=Candidate)
    if not candidate.wins:
        return candidate.verdict
    if (state.incumbent, state.choices) != (policy, learning.policy_choices(session.connection)):
        return f"{candidate.verdict}; not adopted, as the policy has been changed since"
    weights.choose(candidate.policy, candidate.weights, "the candidate")
    chosen = events.PolicyChosen(candidate.policy, candidate.weights, state.choices)
    requests.administer(session.connection, chosen)
    return candidate.verdict
