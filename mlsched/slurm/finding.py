"""Finding jobs by Slurm's ids: `7`, `7_2`, `7_[1-3]` and `7.batch`; and by their users."""

import getpass
import os
import pwd
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from mlsched.api.session import Session
from mlsched.errors import BadInput, UnknownJob
from mlsched.model.job import Job
from mlsched.model.overview import Overview
from mlsched.spec.arrays import parse_selection

_ID = re.compile(r"([0-9]{1,15})(?:_(?:([0-9]{1,9})|\[([^]]+)\]|\*))?(?:\.(\w+))?")
UNKNOWN = "Invalid job id specified"


class JobId(NamedTuple):
    text: str
    number: int
    #: The jobs of an array that are meant, if not all.
    indices: frozenset[int] | None
    step: str | None


def parse_ids(texts: Iterable[str]) -> list[JobId]:
    found = []
    for text in (item for each in texts for item in re.findall(r"(?:\[[^]]*\]|[^,\s])+", each)):
        try:
            if not (match := _ID.fullmatch(text)):
                raise ValueError
            listed = match[2] or match[3]
            indices = frozenset(parse_selection(listed).indices) if listed else None
        except ValueError:
            raise BadInput(f"Invalid job id {text[:100]}") from None
        found.append(JobId(text, int(match[1]), indices, match[4]))
    return found


def find(session: Session, job_ids: Sequence[JobId]) -> dict[JobId, list[Job]]:
    """Each id's jobs. An unknown one has none."""
    numbered = session.numbered({each.number for each in job_ids})
    by_index = {n: {job.serial[2]: job for job in jobs} for n, jobs in numbered.items()}
    return {
        each: numbered.get(each.number, [])
        if each.indices is None
        else [job for i in sorted(each.indices) if (job := by_index.get(each.number, {}).get(i))]
        for each in job_ids
    }


def all_of(found: dict[JobId, list[Job]]) -> list[Job]:
    return list({job.id: job for jobs in found.values() for job in jobs}.values())


def require(session: Session, texts: Iterable[str]) -> list[Job]:
    if not (found := find(session, parse_ids(texts))):
        raise BadInput("No job identification provided")
    if unknown := [each.text for each, jobs in found.items() if not jobs]:
        raise UnknownJob(f"{UNKNOWN} for job {unknown[0]}")
    return all_of(found)


def login_of(user: str, cluster: Overview) -> str:
    """The name that a user goes by in Slurm's commands."""
    return cluster.roster.account(user) or user


@cache
def uid_of(login: str) -> int:
    with suppress(KeyError):
        return pwd.getpwnam(login).pw_uid
    return 65534


def owners(names: Sequence[str], session: Session, cluster: Overview) -> Callable[[str], bool]:
    """A test for the users that are named. One's own login means one's user in the cluster."""
    named, own = set(names), {str(os.getuid())}
    with suppress(KeyError, OSError):
        own.add(getpass.getuser())
    named |= {session.user} if named & own else set()

    @cache
    def is_named(user: str) -> bool:
        login = login_of(user, cluster)
        return not named.isdisjoint((user, login, str(uid_of(login))))

    return is_named
