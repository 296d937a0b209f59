"""Names of users, nodes, jobs and tasks. They become parts of keys and of file names."""

import re

from mlsched.errors import BadInput, UnknownJob
from mlsched.model import wording

#: The prefix that marks an id as a `slurm_id`.
SLURM_MARK = "slurm:"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_JOB_ID = re.compile(rf"(?:({_NAME.pattern})-)?([0-9]{{1,15}})(?:\.([0-9]{{1,6}}))?")


def check_name(name: str, kind: str) -> str:
    if "pidbox" in name:  # nodes have access to Celery's keys of that name
        raise BadInput(f"{kind} name {wording.excerpt(name)}: it may not contain 'pidbox'")
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{kind} name {wording.excerpt(name)}: use up to 64 letters, digits, '.', '_' or '-'"
        )
    return name


def tidy_name(name: str) -> str:
    """Make a valid name from a login or host name."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip(".-")[:56] or "_"


def job_id(user: str, number: int) -> str:
    return f"{user}-{number}"


def element_id(array: str, index: int) -> str:
    return f"{array}.{index}"


def array_of(job: str) -> str:
    """The array's id `USER-N` for `USER-N.I`. Any other id is returned unchanged."""
    user, _, number = job.rpartition("-")
    return f"{user}-{number.partition('.')[0]}"


def parse_job_id(given: object, user: str) -> str:
    """The full id for `USER-N` or `USER-N.I`, or for a bare `N` or `N.I` of `user`."""
    if not (match := _JOB_ID.fullmatch(str(given).strip())):
        raise UnknownJob(f"no job {wording.excerpt(given)}: an id looks like {user}-7, or just 7")
    whole = job_id(match[1] or user, int(match[2]))
    return element_id(whole, int(match[3])) if match[3] else whole


def owner(job: str) -> str:
    return job.rpartition("-")[0]


def task_key(job: str, placement: int, task: int) -> str:
    return f"{job}.{placement}.{task}"


def attempt_of(task_key: str) -> str:
    """The part of the key that the tasks of one attempt have in common."""
    return task_key.rpartition(".")[0]


def split_task_key(key: str) -> tuple[str, int, int]:
    job, placement, task = key.rsplit(".", 2)
    return job, int(placement), int(task)


def owns_task(user: str, key: str) -> bool:
    """Whether the untrusted `key` is the well-formed key of one of `user`'s tasks."""
    return re.fullmatch(re.escape(user) + r"-[0-9]+(\.[0-9]+){2,3}", key) is not None
