"""Acting as a job's Unix account, on a node that is root."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]

    def become(self) -> None:
        """For good."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)


@contextmanager
def acting_as(account: Account | None) -> Iterator[None]:
    """Root must not follow a path that a user controls, so it uses them with the user's rights."""
    if account is None:
        yield
        return
    groups, gid = os.getgroups(), os.getegid()
    os.setgroups(account.groups)
    os.setegid(account.gid)
    os.seteuid(account.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)
