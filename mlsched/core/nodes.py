"""The life of a node: joining, falling silent, failing, being drained, being forgotten."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from mlsched.core import lifecycle, quarantine, retries
from mlsched.core.ledger import Ledger, is_uniform
from mlsched.core.state import ClusterState
from mlsched.model import events, ids
from mlsched.model.job import Job, Outcome, Reason, State, Task
from mlsched.model.node import Node, NodeSpec, NodeState

#: After this many launches in a row that failed through its own fault, a node is rested.
FAULT_LIMIT = 3
REST_SECONDS = 300.0


def hear(
    state: ClusterState,
    event: events.NodeJoined | events.NodeMeasured | events.NodeLeft,
    name: str,
    at: float,
) -> None:
    if isinstance(event, events.NodeJoined) and event.spec.name == name:
        fresh = Ledger(Node(event.spec, NodeState.UP, at), state.roster)
        known = state.ledgers.setdefault(name, fresh)
        _change_hardware(state, known, event.spec)
        known.node.rests_until = 0.0
        state.forget_room()
    if (ledger := state.ledgers.get(name)) is None:
        return
    ledger.node.seen_at = at
    if isinstance(event, events.NodeLeft):
        ledger.node.state = NodeState.DOWN
    else:
        quarantine.hear(ledger.node, event.reading, at)
        ledger.node.state, ledger.node.reading = NodeState.UP, event.reading
    state.touch_node(ledger)


def _change_hardware(state: ClusterState, ledger: Ledger, new: NodeSpec) -> None:
    """Bookings are by slot. If the slots are others now, each follows its real device."""
    old, ledger.node.spec = ledger.node.spec, new
    ledger.uniform = is_uniform(new)
    if (old.cpus, old.gpus) == (new.cpus, new.gpus):
        return
    cpus = _follow([slot.cpu for slot in old.cpus], [slot.cpu for slot in new.cpus])
    gpus = _follow([gpu.uuid for gpu in old.gpus], [gpu.uuid for gpu in new.gpus])
    for key, held in list(ledger.holdings.items()):
        moved = replace(
            held,
            cpu_slots=tuple(cpus[slot] for slot in held.cpu_slots if slot in cpus),
            gpu_slots=tuple(gpus[slot] for slot in held.gpu_slots if slot in gpus),
        )
        ledger.release(key)
        ledger.book(key, moved)
        if found := state.live_task(key, ledger.name):
            found[1].allocation = moved
            state.touch_job(found[0])
        else:
            ledger.node.stale[key] = moved


def _follow(old: Sequence[object], new: Sequence[object]) -> dict[int, int]:
    """The new slot of each old one whose device is still there."""
    free: defaultdict[object, list[int]] = defaultdict(list)
    for slot, device in enumerate(new):
        free[device].append(slot)
    return {slot: free[device].pop(0) for slot, device in enumerate(old) if free[device]}


def note_launch(state: ClusterState, ledger: Ledger, fault: str | None, at: float) -> None:
    """Otherwise a broken node, always free, would be handed the whole queue."""
    node = ledger.node
    if fault or node.faults:
        node.faults, node.fault = node.faults + 1 if fault else 0, fault
        if node.faults >= FAULT_LIMIT:
            node.rests_until = at + REST_SECONDS
        state.touch_node(ledger)


def set_drained(state: ClusterState, name: str, reason: str | None) -> None:
    if ledger := state.ledgers.get(name):
        ledger.node.drained = reason
        if reason is None:
            ledger.node.faults, ledger.node.fault, ledger.node.rests_until = 0, None, 0.0
            ledger.node.gpu_health.clear()
        state.touch_node(ledger)


def check(state: ClusterState, now: float, watching_since: float) -> None:
    """Time in which no scheduler listened is not held against a node."""
    for ledger in state.ledgers.values():
        silence = now - max(ledger.node.seen_at, watching_since)
        if silence <= state.settings.node_timeout_seconds:
            continue
        if ledger.node.state is NodeState.UP:
            ledger.node.state = NodeState.UNREACHABLE
            state.touch_node(ledger)
        if silence > state.settings.requeue_after_seconds:
            for job, task in _tasks_on(state, ledger):
                if retries.may_run_again(job, Reason.NODE_LOST):
                    _give_up(state, ledger, job, task, now)


def _tasks_on(state: ClusterState, ledger: Ledger) -> list[tuple[Job, Task]]:
    return [found for key in ledger.holdings if (found := state.live_task(key, ledger.name))]


def _give_up(state: ClusterState, ledger: Ledger, job: Job, task: Task, now: float) -> None:
    """The task may still be running, so it keeps its devices, and its node is told to kill it."""
    if job.attempts[-1].held:
        return  # it has not been let start, so the gang's own timeout takes it back
    order = lifecycle.assignment(state, job, job.attempts[-1], task)
    lost = Outcome(reason=Reason.NODE_LOST, message=f"node {ledger.name} stopped answering")
    lifecycle.task_ended(state, job, task, lost, now)
    _unpin(state, job)
    ledger.node.stale[task.key] = task.allocation
    ledger.book(task.key, task.allocation)
    state.touch_node(ledger)
    state.changes.assignments[ledger.name, task.key] = replace(
        order, stop=Reason.NODE_LOST, grace_seconds=0
    )


def stale_task_ended(
    state: ClusterState, ledger: Ledger, event: events.TaskEnded, at: float
) -> None:
    del ledger.node.stale[event.task]
    ledger.release(event.task)
    state.touch_node(ledger)
    state.changes.assignments[ledger.name, event.task] = None
    job = state.jobs.get(ids.split_task_key(event.task)[0])
    if job is None or job.state is not State.QUEUED or event.outcome.reason is not None:
        return
    attempt = job.attempts[-1]
    if [task.key for task in attempt.tasks] == [event.task]:
        # It did its work after all, and has not been started again yet.
        attempt.tasks[0].outcome, job.exit_code = event.outcome, event.outcome.exit_code
        attempt.finished_at = lifecycle.end_time(attempt, event.outcome, at)
        lifecycle.finish(state, job, None, attempt.finished_at)


def forget(state: ClusterState, name: str, now: float) -> None:
    if (ledger := state.ledgers.get(name)) is None:
        return
    lost = Outcome(reason=Reason.NODE_LOST, message=f"an admin gave up on node {name}")
    for job, task in _tasks_on(state, ledger):
        lifecycle.task_ended(state, job, task, lost, now)
    for key in ledger.node.stale:
        state.changes.assignments[name, key] = None
    state.drop_node(name)
    for job in state.jobs.values():
        if ledger.node.spec.storage in (job.storage, *job.task_storage.values()):
            _unpin(state, job)


def _unpin(state: ClusterState, job: Job) -> None:
    """Better to start from zero than to wait for a checkpoint that no node can reach."""
    if not (job.storage or job.task_storage):
        return
    nodes = (ledger.node for ledger in state.ledgers.values())
    reachable = {node.spec.storage for node in nodes if node.state is NodeState.UP}
    if not reachable.issuperset(filter(None, (job.storage, *job.task_storage.values()))):
        job.storage = job.storage if job.storage in reachable else None
        job.task_storage = {task: s for task, s in job.task_storage.items() if s in reachable}
        state.queue.refile(job)
        state.touch_job(job)
