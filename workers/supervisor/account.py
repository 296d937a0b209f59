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
        """Switch to this account irreversibly."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)


@contextmanager
def acting_as(account: Account | None) -> Iterator[None]:
    """Use the account's rights in the block, as root must not follow a user's paths."""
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
