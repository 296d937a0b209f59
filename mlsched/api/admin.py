"""Operations on the cluster itself: its nodes, users, quotas, policy and backups."""

from collections.abc import Iterable, Iterator

from mlsched.api.session import Session
from mlsched.local import listening
from mlsched.local.home import Home
from mlsched.local.offline import whole_store
from mlsched.local.up_options import UpOptions
from mlsched.local.waiting import scheduler_answers
from mlsched.model.events import AdminEvent
from mlsched.model.members import Member
from mlsched.model.shares import Quota
from mlsched.model.stats import SchedulerStats
from mlsched.store import backup, members, records, requests, use
from mlsched.store.connection import connect

is_backup = backup.is_backup


def send(session: Session, event: AdminEvent, wait_seconds: float = 2) -> bool:
    """Store an admin's event. Returns whether the scheduler handled it within the time."""
    requests.administer(session.connection, event)
    return scheduler_answers(session.connection, wait_seconds)


def check_reachable(url: str) -> None:
    """Raise unless the cluster answers and takes the credential, which may be only a join URL."""
    connect(url, older_too=True).close()


def set_quota(session: Session, user: str, quota: Quota) -> None:
    requests.set_quota(session.connection, user, quota if quota != Quota() else None)


def add_user(session: Session, name: str, member: Member) -> str:
    """Add a user, and return their new password."""
    members.add(session.connection, name, member, password := members.new_password())
    return password


def remove_user(session: Session, name: str) -> None:
    members.remove(session.connection, name)


def has_submitted(session: Session, user: str) -> bool:
    return records.has_submitted(session.connection, user)


def invite_nodes(session: Session, home: Home, options: UpOptions) -> str:
    """Let nodes enrol, and return the command that joins one."""
    return listening.open_for_nodes(home, options, session.connection)


def policy_choices(session: Session) -> int:
    """Return how many times a policy has been chosen."""
    return records.policy_choices(session.connection)


def chosen_weights(session: Session) -> bytes:
    return records.chosen_weights(session.connection)


def rejected_events(session: Session) -> list[str]:
    return records.set_aside(session.connection)


def is_durable(session: Session) -> bool | None:
    return records.is_durable(session.connection)


def scheduler_stats(session: Session) -> SchedulerStats:
    return records.stats(session.connection)


def recorded_use(session: Session) -> use.Seconds:
    """Return the GPU and core seconds of attempts that have ended."""
    return use.read(session.connection)


def dump(url: str | None, home: Home) -> Iterator[bytes]:
    """Yield the lines of a backup. This works while the cluster is down too."""
    with whole_store(url, home) as connection:
        yield from backup.dump(connection)


def restore(url: str | None, home: Home, lines: Iterable[bytes]) -> None:
    commands = backup.parse(lines)
    with whole_store(url, home) as connection:
        backup.restore(connection, commands)
