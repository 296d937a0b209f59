"""`plan --apply` and `plan --status`."""

import secrets
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from mlsched.api.backoff import Backoff
from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.cli.extras import need_serving
from mlsched.cli.terminal import say
from mlsched.errors import BadInput, MlschedError
from mlsched.model import ids, values
from mlsched.model.addresses import LOOPBACK, is_loopback
from mlsched.model.job import Job
from mlsched.serving.cli import gateways, plan_view
from mlsched.serving.deployment import ROLLOUTS, Deployment, Rollout
from mlsched.serving.lookup import own_service
from mlsched.serving.packing import MOST_DEPLOYED, PackingPlan, Problem
from mlsched.serving.planning.file import PlanFile
from mlsched.serving.planning.planner import make_plan
from mlsched.serving.replicas import hardware
from mlsched.serving.service import Service, as_config, service_of
from mlsched.serving.views import service_url
from mlsched.spec.options import parse_options


class PlanTarget:
    """The deployment that a command is about, which may not exist yet."""

    def __init__(self, arguments: Namespace, job_options: Sequence[str]) -> None:
        self._arguments, self._session = arguments, Session(arguments.url)
        self._options = {option: getattr(arguments, option) for option in job_options}
        self._name = ids.check_name(arguments.name or ids.tidy_name(arguments.file.stem), "plan")
        self._job = own_service(self._session, self._name)
        self._service = service_of(self._job.spec) if self._job else None
        if self._job and not (self._service and self._service.deployment):
            raise BadInput(f"{self._job.id} is called {self._name} already; give another --name")

    @property
    def runs_as_here(self) -> bool:
        """Whether the plan will run in this environment, so that its models can be tried here."""
        usual = self._session.overview().settings.node_env
        given = parse_options(self._options).get("node_env", usual)
        return not (self._job.spec.node_env if self._job else given)

    def check(self, file: PlanFile) -> None:
        if len(file.models) > MOST_DEPLOYED:
            raise BadInput(f"the limit for --apply is {MOST_DEPLOYED} models; split the file")
        for demand in file.models:
            ids.check_name(demand.name, "model")
            if not demand.source:
                raise BadInput(f"model {demand.name} has no source, so it cannot be deployed")
        if self._job and self._job.spec.cwd != str(self._arguments.file.parent.resolve()):
            raise BadInput(
                f"{self._job.id} was applied from {self._job.spec.cwd}; cancel it, or give --name"
            )
        if self._job and self._job.spec.tree:
            say(f"{self._job.id} keeps its snapshot; for changed files, cancel it and apply again")
        elif self._job and (self._arguments.listen or any(self._options.values())):
            say(f"{self._job.id} keeps its address, environment and options")

    def status(self) -> tuple[PackingPlan, dict[str, Any]]:
        if not self._job:
            raise BadInput(f"no plan called {self._name} is deployed; see `mlsched status`")
        state = self._session.read_record(ROLLOUTS, self._job.id, Rollout)
        if state.failure:
            say(f"the last change was given up: {state.failure}")
        if state.pending:
            say("the replicas of a new plan are starting")
        return self._view(self._job, state)

    def _view(self, job: Job, state: Rollout) -> tuple[PackingPlan, dict[str, Any]]:
        return state.plan or PackingPlan(), {
            "id": job.id,
            "url": service_url(job, self._session.overview()),
            "rates": state.rates,
            "plans": state.plans,
            "changing": state.pending is not None,
            "failure": state.failure,
            "device_jobs": [slot.job for slot in state.slots if slot.job],
        }

    def _place(self, problem: Problem) -> dict[str, str]:
        """The labels that put the gateway beside the devices. Raises if the plan does not fit."""
        arguments, cluster = self._arguments, self._session.overview()
        labels = self._job.spec.require if self._job else values.pairs(arguments.require or [])
        host = self._service.host if self._service else (arguments.listen or [LOOPBACK])[0]
        nodes = hardware.usable_nodes(cluster, self._session.user, labels)
        homes = [node for node in nodes if labels.get("node", node.spec.name) == node.spec.name]
        if not homes:
            raise BadInput("no node that is up could run it; see `mlsched nodes`")
        if is_loopback(host):
            home = hardware.best_home(problem, homes, nodes)
            nodes, labels = hardware.beside(home, nodes), labels | {"node": home.spec.name}
        plan = make_plan(possible := hardware.within(problem, nodes))
        if not plan.replicas or (plan.unserved and problem.goal == "cost"):
            for short in plan.unserved:
                say(plan_view.describe(short))
            have = ", ".join(f"{device.count} x {device.name}" for device in possible.devices)
            raise MlschedError(
                f"nothing was applied. Beside the gateway's core it may use {have}; "
                "--goal goodput serves what it can"
            )
        return labels

    def apply(self, problem: Problem) -> tuple[PackingPlan, dict[str, Any]]:
        session, arguments, labels = self._session, self._arguments, self._place(problem)
        deployment, made_up = Deployment(problem, 1 + secrets.randbits(32)), None
        if job := self._job:
            session.configure(job.id, as_config(deployment=deployment))
        else:
            options = self._options | {
                "cwd": arguments.file.parent.resolve(),
                "require": labels,
                "cpus": 1,
            }
            slo_seconds = min(1e9, max(demand.slo_ms for demand in problem.models) / 1000)
            service = Service(slo_seconds, 1, deployment=deployment)
            request, made_up = gateways.gateway_request(
                session, arguments, self._name, service, options, []
            )
            if self.runs_as_here:
                need_serving()
            job = session.submit(request)[0]
        say(f"{job.id} ({self._name}): waiting for its replicas")
        with gateways.cancelling(session, job, is_new=not self._job):
            began = time.monotonic()
            job = gateways.await_answer(session, job, arguments.timeout)
            state = self._await_replicas(job, deployment.revision, began)
        gateways.tell_secrets(job, made_up)
        say(f"{job.id} answers at /v2/models/NAME/infer, until `mlsched cancel {job.id}`")
        plan, about = self._view(job, state)
        return plan, about | {"token": made_up}

    def _await_replicas(self, job: Job, revision: int, began: float) -> Rollout:
        session, backoff, said = self._session, Backoff(), set[str]()
        expected = {revision, _revision(job)}
        while True:
            backoff.pause()
            with backoff:
                state = session.read_record(ROLLOUTS, job.id, Rollout)
                if state.basis and state.basis.revision == revision:
                    return state
                if state.revision == revision and state.failure:
                    if not self._job:
                        session.cancel(job)
                    raise MlschedError(state.failure + "; the plan before stays" * bool(self._job))
                if (job := session.load(job.id)).state.finished:
                    raise MlschedError(f"{job.id} {job.state}: {job.message or job.reason}")
                if _revision(job) not in expected | {state.basis and state.basis.revision}:
                    raise MlschedError(f"another plan has been applied to {job.id} meanwhile")
                for line in sorted(self._waits(state) - said):
                    say(line)
                    said.add(line)
            if self._arguments.timeout and time.monotonic() - began > self._arguments.timeout:
                raise TimeoutError

    def _waits(self, state: Rollout) -> set[str]:
        cluster = self._session.overview(max_age_seconds=1)
        jobs = (
            self._session.load(slot.job) for slot in state.slots if slot.job and not slot.running
        )
        waits = {
            job.id: job_view(job, cluster)["waiting"]
            for job in jobs
            if cluster.now - job.submitted_at > 1
        }
        return {f"{job} waits: {why}" for job, why in waits.items() if why}


def _revision(job: Job) -> int | None:
    deployment = service.deployment if (service := service_of(job.spec)) else None
    return deployment.revision if deployment else None
