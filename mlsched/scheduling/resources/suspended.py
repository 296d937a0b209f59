"""What a suspended task books on its node: its memory, with its GPUs' contents, and no device."""

from collections.abc import Mapping

from mlsched.model.job import Allocation, Job, Task, Usage
from mlsched.scheduling.resources.node_info import NodeInfo

#: How fast GPU memory is assumed to go to the host or back: 15 s for an H100's 80 GB.
_COPIED_MIB_A_SECOND = 5000
#: The share of a node's memory that must be left for the jobs that come in its place.
_SPARE = 0.1
_UNMEASURED = Usage()


def _usage(task: Task, node_info: NodeInfo) -> Usage:
    return node_info.node.reading.tasks.get(task.key, _UNMEASURED)


def _gpu_mib(task: Task, node_info: NodeInfo) -> int:
    return sum(_usage(task, node_info).gpu_mem_mib.values())


def booking(task: Task, node_info: NodeInfo) -> Allocation:
    held = task.allocation
    if held.resumes_as:
        return Allocation(held.node, (), mem_mib=held.mem_mib, resumes_as=held.resumes_as)
    mem_mib = max(held.mem_mib, _usage(task, node_info).mem_mib) + _gpu_mib(task, node_info)
    return Allocation(held.node, (), mem_mib=mem_mib, resumes_as=held)


def has_room(task: Task, node_info: NodeInfo) -> bool:
    node, own = node_info.node, task.allocation.mem_mib or _usage(task, node_info).mem_mib
    unused_mib = node.spec.mem_mib - node.reading.mem_used_mib - _gpu_mib(task, node_info)
    more_mib = booking(task, node_info).mem_mib - own
    return unused_mib >= _SPARE * node.spec.mem_mib and more_mib <= node_info.available_mem_mib()


def copy_seconds(job: Job, node_infos: Mapping[str, NodeInfo]) -> float:
    """The time to copy a running job's GPU memory out and back in."""
    tasks = (task for task in job.attempts[-1].tasks if task.gpus and not task.outcome)
    most = max((_gpu_mib(task, node_infos[task.allocation.node]) for task in tasks), default=0)
    return 2 * most / _COPIED_MIB_A_SECOND
