"""The life of a node: joining, falling silent, failing, being drained, being forgotten."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from mlsched.model import events, ids
from mlsched.model.job import Allocation, Job, Outcome, Reason, State, Task
from mlsched.model.node import Node, NodeSpec, NodeState
from mlsched.scheduling.lifecycle import assignments, idleness, outcomes, quarantine, transitions
from mlsched.scheduling.resources.node_info import NodeInfo, is_uniform
from mlsched.scheduling.state import ClusterState

#: After this many consecutive launch failures that are its own fault, a node gets a cooldown.
FAULT_LIMIT = 3
REST_SECONDS = 300.0


def handle_event(
    state: ClusterState,
    event: events.NodeJoined | events.NodeMeasured | events.NodeLeft,
    name: str,
    at: float,
) -> None:
    if isinstance(event, events.NodeJoined) and event.spec.name == name:
        fresh = NodeInfo(Node(event.spec, NodeState.UP, at), state.roster)
        known = state.node_infos.setdefault(name, fresh)
        if known is fresh or replace(known.node.spec, pid=event.spec.pid) != event.spec:
            state.note_joined(name)
        _change_hardware(state, known, event.spec)
        known.node.rests_until = 0.0
    if (node_info := state.node_infos.get(name)) is None:
        return
    seconds, node_info.node.seen_at = at - node_info.node.seen_at, at
    if isinstance(event, events.NodeLeft):
        node_info.node.state = NodeState.DOWN
    else:
        quarantine.note_reading(node_info.node, event.reading, at)
        node_info.node.state, node_info.node.reading = NodeState.UP, event.reading
        for key, usage in event.reading.tasks.items():
            if found := state.live_task(key, name):
                state.meter.add(*found, usage, node_info.node, seconds)
                idleness.note_usage(state, found[0], usage, at)
    state.touch_node(node_info)


def _change_hardware(state: ClusterState, node_info: NodeInfo, new: NodeSpec) -> None:
    """Update the node's spec. If its slots have changed, remap allocations to the same devices."""
    old, node_info.node.spec = node_info.node.spec, new
    node_info.uniform = is_uniform(new)
    if (old.cpus, old.gpus) == (new.cpus, new.gpus):
        return
    cpus = _follow([slot.cpu for slot in old.cpus], [slot.cpu for slot in new.cpus])
    gpus = _follow([gpu.uuid for gpu in old.gpus], [gpu.uuid for gpu in new.gpus])

    def remapped(held: Allocation) -> Allocation:
        return replace(
            held,
            cpu_slots=tuple(cpus[slot] for slot in held.cpu_slots if slot in cpus),
            gpu_slots=tuple(gpus[slot] for slot in held.gpu_slots if slot in gpus),
            resumes_as=held.resumes_as and remapped(held.resumes_as),
        )

    for key, held in list(node_info.allocations.items()):
        moved = remapped(held)
        node_info.release(key)
        node_info.book(key, moved)
        if found := state.live_task(key, node_info.name):
            found[1].allocation = moved
            state.touch_job(found[0])
        else:
            node_info.node.stale[key] = moved


def _follow(old: Sequence[object], new: Sequence[object]) -> dict[int, int]:
    """Map each old slot to its new one, for the devices that are still present."""
    free: defaultdict[object, list[int]] = defaultdict(list)
    for slot, device in enumerate(new):
        free[device].append(slot)
    return {slot: free[device].pop(0) for slot, device in enumerate(old) if free[device]}


def note_launch(state: ClusterState, node_info: NodeInfo, fault: str | None, at: float) -> None:
    """Count launch failures. A broken node is always free, and would be given the whole queue."""
    node = node_info.node
    if fault or node.faults:
        node.faults, node.fault = node.faults + 1 if fault else 0, fault
        if node.faults >= FAULT_LIMIT:
            node.rests_until = at + REST_SECONDS
        state.touch_node(node_info)


def set_drained(state: ClusterState, name: str, reason: str | None) -> None:
    if node_info := state.node_infos.get(name):
        node_info.node.drained = reason
        if reason is None:
            node_info.node.faults, node_info.node.fault, node_info.node.rests_until = 0, None, 0.0
            node_info.node.gpu_health.clear()
        state.touch_node(node_info)


def check(state: ClusterState, now: float, watching_since: float) -> None:
    """Handle silent nodes. Only time for which a scheduler has read everything counts."""
    given_up: list[Job] = []
    for node_info in state.node_infos.values():
        if node_info.node.seen_at > now + state.settings.node_timeout_seconds:
            node_info.node.seen_at = now  # the clock has been set back
        silence = now - state.lag_seconds - max(node_info.node.seen_at, watching_since)
        if silence <= state.settings.node_timeout_seconds:
            continue
        if node_info.node.state is NodeState.UP:
            node_info.node.state = NodeState.UNREACHABLE
            state.touch_node(node_info)
        if silence > state.settings.requeue_after_seconds:
            for job, task in _tasks_on(state, node_info):
                # A suspended job has saved nothing, so it is worth as long a wait as it has run.
                is_awaited = (job.held and not job.is_set_aside) or (
                    job.state is State.SUSPENDED and silence < job.attempts[-1].run_seconds(now)
                )
                if outcomes.may_run_again(job, Reason.NODE_LOST) and not is_awaited:
                    _give_up(state, node_info, job, task, now)
                    given_up.append(job)
    reachable = _reachable_storage(state) if given_up else set()
    for job in given_up:
        _unpin(state, job, reachable)


def _tasks_on(state: ClusterState, node_info: NodeInfo) -> list[tuple[Job, Task]]:
    return [
        found for key in node_info.allocations if (found := state.live_task(key, node_info.name))
    ]


def _give_up(state: ClusterState, node_info: NodeInfo, job: Job, task: Task, now: float) -> None:
    """Abandon a lost task. It may still run, so it keeps its devices until the node kills it."""
    if job.attempts[-1].at_barrier:
        return  # nothing has started, and the gang's own timeout requeues the job
    assignment = assignments.assignment(state, job, job.attempts[-1], task)
    lost = Outcome(reason=Reason.NODE_LOST, message=f"node {node_info.name} stopped answering")
    transitions.task_ended(state, job, task, lost, now)
    node_info.node.stale[task.key] = task.allocation
    node_info.book(task.key, task.allocation)
    state.touch_node(node_info)
    state.changes.assignments[node_info.name, task.key] = replace(
        assignment, stop=Reason.NODE_LOST, grace_seconds=0
    )


def stale_task_ended(
    state: ClusterState, node_info: NodeInfo, event: events.TaskEnded, at: float
) -> None:
    del node_info.node.stale[event.task]
    node_info.release(event.task)
    state.touch_node(node_info)
    state.changes.assignments[node_info.name, event.task] = None
    job = state.jobs.get(ids.split_task_key(event.task)[0])
    if job is None or job.state is not State.QUEUED or event.outcome.reason is not None:
        return
    attempt = job.attempts[-1]
    if [task.key for task in attempt.tasks] == [event.task]:
        # The task succeeded after all, and the job has not been restarted yet.
        attempt.tasks[0].outcome, job.exit_code = event.outcome, event.outcome.exit_code
        attempt.finished_at = transitions.end_time(attempt, event.outcome, at)
        transitions.finish(state, job, None, attempt.finished_at)


def forget(state: ClusterState, name: str, now: float) -> None:
    if (node_info := state.node_infos.get(name)) is None:
        return
    lost = Outcome(reason=Reason.NODE_LOST, message=f"an admin gave up on node {name}")
    for job, task in _tasks_on(state, node_info):
        transitions.task_ended(state, job, task, lost, now)
    for key in node_info.node.stale:
        state.changes.assignments[name, key] = None
    state.drop_node(name)
    reachable = _reachable_storage(state)
    for job in state.jobs.values():
        if node_info.node.spec.storage in (job.storage, *job.task_storage.values()):
            _unpin(state, job, reachable)


def _reachable_storage(state: ClusterState) -> set[str]:
    nodes = (node_info.node for node_info in state.node_infos.values())
    return {node.spec.storage for node in nodes if node.state is NodeState.UP}


def _unpin(state: ClusterState, job: Job, reachable: set[str]) -> None:
    """Forget checkpoints that no node can reach, so the job restarts and does not wait for them."""
    if not reachable.issuperset(filter(None, (job.storage, *job.task_storage.values()))):
        job.storage = job.storage if job.storage in reachable else None
        job.task_storage = {task: s for task, s in job.task_storage.items() if s in reachable}
        state.queue.refile(job)
        state.touch_job(job)
