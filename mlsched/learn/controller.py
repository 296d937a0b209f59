"""The controller that retrains the policy on the cluster's history, and adopts a winner.

The training itself runs as an ordinary job.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec
import structlog

from mlsched.api import admin, output
from mlsched.api.controllers import Controller, Leader
from mlsched.api.job import Job
from mlsched.api.request import prepare
from mlsched.api.session import Session
from mlsched.errors import MlschedError, Unreachable
from mlsched.learn.candidate import FEWEST_JOBS, HISTORY, MARK, MODEL, Candidate
from mlsched.model import events
from mlsched.model import job as records
from mlsched.model.job import State
from mlsched.model.overview import Overview
from mlsched.registry import POLICIES
from mlsched.scheduling.policies.base import make_policy

log = structlog.get_logger()

#: The job family of retraining jobs.
FAMILY = "mlsched-retraining"
_TABLE, _RECORD = "cluster", "learning"
#: Training uses at most this many of the latest jobs.
_MOST_JOBS = 5000


class Learning(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored state of retraining."""

    #: When retraining last started or ended.
    at: float = 0.0
    #: The running job, the policy it competes with, and the count of policy changes at its start.
    job: str | None = None
    incumbent: str | None = None
    choices: int = 0
    outcome: str | None = None


class RetrainingController(Controller):
    def __init__(self, leader: Leader) -> None:
        super().__init__(leader)
        self._settings = leader.settings
        self.seconds = min(5.0, max(1.0, leader.settings.learn_every_seconds))

    @classmethod
    def create(cls, leader: Leader) -> Self | None:
        if leader.settings.learn_every_seconds:
            return cls(leader)
        if (state := leader.session.read_record(_TABLE, _RECORD, Learning)).job:
            outcome = f"{state.job} is not awaited, as learn.every is 0"
            leader.write_record(_TABLE, _RECORD, Learning(state.at, outcome=outcome))
        return None

    @staticmethod
    def policy_notes(session: Session) -> Iterator[str]:
        if (state := session.read_record(_TABLE, _RECORD, Learning)).outcome:
            yield f"the last retraining: {state.outcome}"
        if state.job:
            yield f"retraining is under way as job {state.job}"

    def reconcile(self) -> None:
        session = self.leader.session
        cluster, before = session.overview(), session.read_record(_TABLE, _RECORD, Learning)
        try:
            after = self._step(session, cluster, before)
        except Unreachable:
            raise
        except (MlschedError, OSError, msgspec.DecodeError) as error:
            after = Learning(cluster.now, outcome=f"retraining failed: {error}")
        if after != before:
            self.leader.write_record(_TABLE, _RECORD, after)
            log.info("retraining", job=after.job, outcome=after.outcome)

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
        settings, choices = self._settings, admin.policy_choices(session)
        cluster = session.overview()  # read after `choices`, so that it is no older
        jobs = past_jobs(session)
        if len(jobs) < FEWEST_JOBS:
            outcome = f"not retrained: {len(jobs)} jobs have finished, and it takes {FEWEST_JOBS}"
            return Learning(cluster.now, outcome=outcome)
        command = [settings.learn_python or sys.executable, "-m", "mlsched.learn.retrain"]
        incumbent = cluster.settings.policy
        is_trainable = incumbent == "auto" or POLICIES[incumbent].model_kind
        policy = settings.learn_policy or (incumbent if is_trainable else "mlf-rl")
        command += [policy, incumbent, str(settings.learn_iterations)]
        from mlsched.sim.export import write_history  # most clusters never need it

        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, HISTORY).open("w", encoding="utf-8", newline="") as file:
                nodes = (node.spec for node in cluster.nodes.values())
                write_history(file, jobs, nodes, cluster.settings, session.family)
            if model := admin.chosen_weights(session):
                Path(folder, MODEL).write_bytes(model)
            options = {
                "name": "retrain",
                "family": FAMILY,
                "urgency": 1,
                "preemptible": True,
                "cwd": folder,
                "snapshot": True,
                "node_env": True,
                "metric": "jct",
                "steps": None if policy == "auto" else settings.learn_iterations,
                # With a key, a scheduler that takes over right now submits no duplicate.
                "key": f"{FAMILY} {state.at}",
            }
            job, _ = session.submit(prepare(command, options))
        return Learning(cluster.now, job.id, cluster.settings.policy, choices, state.outcome)


def past_jobs(session: Session) -> list[records.Job]:
    """The jobs to learn from."""
    jobs = session.jobs(everything=True)
    ended = (job for job in jobs if job.finished_at and job.started_at and not job.spec.persistent)
    return sorted((j for j in ended if j.spec.family != FAMILY), key=lambda j: j.serial)[
        -_MOST_JOBS:
    ]


def _conclude(session: Session, job: Job, state: Learning, policy: str) -> str:
    if job.state != State.SUCCEEDED:
        return f"{job.state}; `mlsched logs {job.id}` has its output"
    pieces = output.stream_logs(session, job.id, 0, follow=False)
    text = b"".join(piece for piece in pieces if isinstance(piece, bytes))
    line = text.rpartition(MARK.encode())[2].partition(b"\n")[0]
    candidate = msgspec.json.decode(line, type=Candidate)
    if not candidate.wins:
        return candidate.verdict
    if (state.incumbent, state.choices) != (policy, admin.policy_choices(session)):
        return f"{candidate.verdict}; not adopted, as the policy has been changed since"
    make_policy(candidate.policy, candidate.weights, "the candidate")
    chosen = events.PolicyChosen(candidate.policy, candidate.weights, state.choices)
    admin.send(session, chosen, wait_seconds=0)
    return candidate.verdict
