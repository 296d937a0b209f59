"""Controllers: periodic tasks that watch jobs, and submit, change or cancel them.

A controller runs in the leading scheduler's process, as a Celery beat task. It acts through the api
as an admin would, so it never holds up the scheduler's events.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Self

import structlog

from mlsched.api.session import Session
from mlsched.errors import MlschedError
from mlsched.model.settings import Settings
from mlsched.model.spec import JobSpec
from mlsched.store import tables
from mlsched.store.connection import LeadersWrite

log = structlog.get_logger()


class Leader:
    """A controller's access to the leading scheduler. Writes fail once that has been replaced."""

    def __init__(
        self,
        url: str,
        settings: Settings,
        write: LeadersWrite,
        persistent_jobs: Callable[[], dict[str, JobSpec] | None],
    ) -> None:
        self._url, self._write = url, write
        self.settings = settings
        #: Returns the full specs by job id, private parts included. None while the store is away.
        self.persistent_jobs = persistent_jobs

    @cached_property
    def session(self) -> Session:
        return Session(self._url)

    def check_lease(self) -> None:
        self._write(("PING",))

    def write_record(self, table: str, name: str, record: object) -> None:
        """Store a record that anyone can read with `Session.read_record`."""
        tables.write(self._write, table, name, record)

    def keep_only(self, table: str, names: set[str]) -> None:
        tables.keep_only(self.session.connection, self._write, table, names)


class Controller(ABC):
    #: The time between two calls of `reconcile`.
    seconds: float

    def __init__(self, leader: Leader) -> None:
        self.leader = leader

    @classmethod
    def create(cls, leader: Leader) -> Self | None:
        """Return the controller, or None if the cluster's settings turn it off."""
        return cls(leader)

    @staticmethod
    def policy_notes(session: Session) -> Iterable[str]:
        """Return the lines that this controller adds to `mlsched policy list`."""
        return ()

    def is_needed(self) -> bool:
        """Whether there is work. While there is none, `reconcile` is called only rarely."""
        return True

    @abstractmethod
    def reconcile(self) -> None:
        """Take one step. Another scheduler may take the next, so all state must be stored."""

    def tick(self) -> None:
        try:
            self.leader.check_lease()
            self.reconcile()
        except MlschedError as error:
            log.warning("a controller waits", controller=type(self).__name__, cause=str(error))
