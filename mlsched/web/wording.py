"""What the dashboard says of a job's end, in words where the JSON has codes."""

import re

from mlsched.model.job import Job, Reason, State

REASONS = {
    Reason.CONVERGED: "stopped early, as it had converged",
    Reason.TARGET: "stopped early, as it reached its target",
    Reason.HALVED: "stopped early, as it was behind the rest of its sweep",
    Reason.CANCELLED: "cancelled",
    Reason.PREEMPTED: "gave way to another job",
    Reason.RESIZED: "stopped to change its size",
    Reason.REQUEUED: "put back in the queue",
    Reason.PEER_FAILED: "another of its tasks failed",
    Reason.WORKERS_DONE: "its workers were done",
    Reason.DECLINED: "its node could not start it",
    Reason.EXIT_CODE: "exited with an error",
    Reason.OUT_OF_MEMORY: "ran out of memory",
    Reason.WRONG_GPU: "used a GPU that it was not given",
    Reason.TIME_LIMIT: "ran past its time limit",
    Reason.IDLE: "was idle for too long",
    Reason.DIVERGED: "its loss diverged",
    Reason.TARGET_UNREACHABLE: "was not going to reach its target",
    Reason.LAUNCH_FAILED: "could not be started",
    Reason.REJECTED: "the scheduler refused it",
    Reason.DEPENDENCY_FAILED: "a job that it waited for failed",
    Reason.SUPERVISOR_LOST: "its supervisor was killed",
    Reason.NODE_LOST: "its node was lost",
}
_TRACEBACK = re.compile(r"^(\[\w+\]: ?|)Traceback \(most recent call last\):$", re.M)


def exception_in(log: str) -> str | None:
    """The last line of the last traceback. That of a launcher only says that a rank has failed."""
    for start in reversed(list(_TRACEBACK.finditer(log))):
        lines = (line for line in log[start.end() :].splitlines() if line.startswith(start[1]))
        own = (line.removeprefix(start[1]) for line in lines)
        last = next((line for line in own if re.match(r"[\w.]+(:|$)", line)), None)
        if last and not re.match(r"[\w.]*(ChildFailedError|CalledProcessError)", last):
            return last[:500]
    return None


def outcome(job: Job) -> str:
    """The job's state, or for one that has ended, what a sweep counts it as."""
    if not job.finished_at:
        return "running" if job.state in (State.STARTING, State.STOPPING) else job.state.value
    if job.reason is Reason.DIVERGED or (job.progress.broken and job.state is State.SUCCEEDED):
        return "diverged"
    if job.reason is Reason.HALVED:
        return "halved"
    if job.state is State.SUCCEEDED or job.reason is Reason.TARGET_UNREACHABLE:
        return "stopped early" if job.reason else "complete"
    return job.state.value
