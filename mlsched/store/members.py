"""Credentials.

Redis neither replicates its ACLs nor puts them in its data. So the store keeps each role and
password hash as ordinary data, and the scheduler applies them again whenever it connects.
"""

import secrets
from contextlib import suppress

import msgspec

from mlsched.errors import BadInput, NotAllowed, Refused
from mlsched.model import events, ids
from mlsched.model.members import Member, Role
from mlsched.store import acl, keys, streams
from mlsched.store.connection import Command, Connection, as_dict

JOIN_USER = "join"


class _Credential(msgspec.Struct):
    #: None marks a removed user, so that a server that missed the removal learns of it.
    role: Role | None = None
    password_sha256: str = ""


def new_password() -> str:
    return secrets.token_hex(24)


def _acl_command(name: str, credential: _Credential) -> Command:
    if credential.role is None:
        return ("ACL", "DELUSER", name)
    rules = acl.rules(name, credential.role, credential.password_sha256)
    return ("ACL", "SETUSER", name, "reset", *rules)


def _apply(connection: Connection, credentials: dict[str, _Credential]) -> None:
    for name, credential in credentials.items():
        connection.call(*_acl_command(name, credential))
    with suppress(Refused):  # a server without an aclfile has them from the scheduler only
        connection.call("ACL", "SAVE")


def reapply(connection: Connection) -> None:
    stored = as_dict(connection.call("HGETALL", keys.CREDENTIALS))
    if stored:
        withdraw_readers(connection)
        _apply(connection, {n: msgspec.json.decode(c, type=_Credential) for n, c in stored.items()})


def lend_reader(connection: Connection, node: str, password_sha256: str) -> None:
    rules = acl.reader_rules(password_sha256)
    connection.call("ACL", "SETUSER", acl.reader_name(node), "reset", *rules)


def withdraw_readers(connection: Connection) -> None:
    names = connection.call("ACL", "USERS")
    if readers := [name for name in names if name.startswith(acl.READER_PREFIX.encode())]:
        connection.call("ACL", "DELUSER", *readers)


def is_member(connection: Connection, name: str) -> bool:
    return bool(connection.call("HEXISTS", keys.MEMBERS, name))


def is_admin(connection: Connection, name: str) -> bool:
    """Whether the user is an admin. So is anyone without a credential, who uses `default`."""
    stored = connection.call("HGET", keys.CREDENTIALS, name)
    return not stored or msgspec.json.decode(stored, type=_Credential).role is Role.ADMIN


def was_removed(connection: Connection, name: str) -> bool:
    stored = connection.call("HGET", keys.CREDENTIALS, name)
    return bool(stored) and msgspec.json.decode(stored, type=_Credential).role is None


def _is_taken(connection: Connection, name: str) -> bool:
    known = is_member(connection, name) or connection.call("ACL", "GETUSER", name)
    return bool(known) or name == JOIN_USER


def add(connection: Connection, name: str, member: Member, password: str) -> None:
    ids.check_name(name, "user")
    if _is_taken(connection, name):
        raise BadInput(f"the name {name} is taken; to replace its credential, remove it first")
    _require_default_password(connection)
    _store(connection, name, member, acl.password_hash(password))


def _require_default_password(connection: Connection) -> None:
    flags = as_dict(connection.call("ACL", "GETUSER", "default"))["flags"]
    if b"nopass" in flags and b"on" in flags:
        raise BadInput("Redis lets anyone in as its default user; give that user a password first")


def allow_joining(connection: Connection, password: str) -> None:
    _store(connection, JOIN_USER, Member(Role.JOIN), acl.password_hash(password))


def _store(connection: Connection, name: str, member: Member, hashed: str) -> None:
    streams.cluster_id(connection)
    if member.is_person:
        streams.register(connection, keys.user_events(name))
    elif member.role is Role.NODE:
        streams.register(connection, keys.node_events(name), keys.node_reports(name))
    credential = _Credential(member.role, hashed)
    commands: list[Command] = [
        ("HSET", keys.CREDENTIALS, name, msgspec.json.encode(credential)),
        ("HSET", keys.MEMBERS, name, msgspec.json.encode(member)),
        *streams.append(keys.ADMIN_EVENTS, events.MemberChanged(name, member)),
    ]
    if member.is_person:
        commands.append(("HSET", keys.CLUSTER, "shared", 1))
    connection.atomically(commands)
    _apply(connection, {name: credential})


def remove(connection: Connection, name: str) -> None:
    if not is_member(connection, name):
        raise BadInput(f"no user {name}; `mlsched user list` shows those that exist")
    if name == connection.username:
        raise BadInput(f"{name} is the credential in use; have another admin remove it")
    connection.atomically(
        [
            ("HSET", keys.CREDENTIALS, name, msgspec.json.encode(_Credential())),
            ("HDEL", keys.MEMBERS, name),
            *streams.append(keys.ADMIN_EVENTS, events.MemberChanged(name, None)),
        ]
    )
    _apply(connection, dict.fromkeys((name, acl.reader_name(name)), _Credential()))


def name_is_free(connection: Connection, name: str) -> bool:
    return not any(connection.call("HEXISTS", key, name) for key in (keys.MEMBERS, keys.NODES))


def request_enrolment(connection: Connection, name: str, password: str) -> None:
    request = events.EnrolRequested(name, acl.password_hash(password))
    connection.atomically(streams.append(keys.JOIN_EVENTS, request))


def enrol(connection: Connection, request: events.EnrolRequested) -> None:
    """Add a node's credential. The name must be new, so that no node or person is taken over."""
    name = ids.check_name(request.node, "node")
    if name_is_free(connection, name) and not _is_taken(connection, name):
        _store(connection, name, Member(Role.NODE), request.password_sha256)


def is_node(connection: Connection) -> bool:
    """Whether the credential is a node's. Raises BadInput if it is an ordinary user's."""
    if connection.username is None:
        return False
    try:
        stored = connection.call("HGET", keys.MEMBERS, connection.username)
    except NotAllowed:
        return True  # the one role that may not read the list
    if stored and msgspec.json.decode(stored, type=Member).role is Role.USER:
        raise BadInput(f"{connection.username} is a user; a node needs a credential of role node")
    return False
