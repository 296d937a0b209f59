"""The driver of a service's job: it tells the gateway, or a plan's device, what to run."""

import sys

import msgspec
from msgspec.structs import replace

from mlsched.model.assignment import Assignment
from mlsched.model.messages import Announcement
from mlsched.seams import Driver, TaskContext
from mlsched.serving.servers.settings import Demand
from mlsched.serving.service import (
    CONFIG_FILE,
    CONFIG_VARIABLE,
    PlanDetails,
    ReleaseDetails,
    ServiceConfig,
    read_details,
    service_of,
)


class ServiceDriver(Driver):
    may_suspend = False  # its callers are waiting

    def command(self, task: TaskContext) -> list[str]:
        program, *arguments = task.spec.command
        # With `--node-env`, the submitter's interpreter may not exist here.
        return [sys.executable if task.spec.node_env else program, *arguments]

    def variables(self, task: TaskContext) -> dict[str, str]:
        if not (files := self.control_files(task.assignment)):
            raise ValueError("the service's settings cannot be read; start it again with `serve`")
        return {CONFIG_VARIABLE: files[CONFIG_FILE]}

    def control_files(self, assignment: Assignment) -> dict[str, str]:
        if not (service := service_of(assignment.spec)):
            return {}
        if service.deployment:
            service = replace(service, deployment=service.deployment.for_gateway())
        announced = assignment.announced or Announcement()
        details, port = (
            read_details(announced.details, PlanDetails),
            announced.port or assignment.port,
        )
        config = ServiceConfig(
            assignment.spec.name,
            service,
            service.port or port,
            assignment.granted_cpus,
            details.rates,
            details.revision,
            read_details(announced.details, ReleaseDetails),
            read_details(announced.details, Demand),
            assignment.spec.mem_mib or 0,
        )
        return {CONFIG_FILE: msgspec.json.encode(config).decode()}
