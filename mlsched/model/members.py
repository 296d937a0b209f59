"""Who may use the cluster."""

from enum import StrEnum

from msgspec import Struct

from mlsched.model.shares import Quota


class Role(StrEnum):
    USER = "user"
    ADMIN = "admin"
    NODE = "node"
    #: May only ask for a new node's credential.
    JOIN = "join"


class Member(Struct, frozen=True):
    role: Role
    #: The Unix account as which nodes that are root run this person's jobs.
    account: str | None = None

    @property
    def is_person(self) -> bool:
        return self.role in (Role.USER, Role.ADMIN)


class Roster(Struct):
    members: dict[str, Member] = {}
    #: Whether a person has ever been added. Until then, every job is the one admin's.
    shared: bool = False
    #: The machine that the scheduler runs on.
    machine: str = ""
    quotas: dict[str, Quota] = {}

    def account(self, user: str) -> str | None:
        return member.account if (member := self.members.get(user)) else None
