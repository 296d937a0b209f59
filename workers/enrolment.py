"""A node's name and credential."""

import hmac
import time
from contextlib import closing, suppress
from itertools import count

import structlog

from mlsched.daemon.process import await_store
from mlsched.errors import BadInput, Unreachable
from mlsched.store import members, urls
from mlsched.store.connection import Connection, Refused, connect

log = structlog.get_logger()


def sign_in(url: str, name: str | None, host: str, identity: str) -> tuple[str, Connection]:
    """The node's name, and its connection. With the join credential it gets one of its own."""
    user, token = urls.credentials(url)
    connection = await_store(url)
    if user != members.JOIN_USER or token is None:
        return name or (user if members.is_node(connection) else None) or host, connection
    with closing(connection):
        for candidate in [name] if name else (host if n == 1 else f"{host}-{n}" for n in count(1)):
            # Derived, so that it is the same at each start and is never on the node's disk.
            password = hmac.new(
                token.encode(), f"{identity} {candidate}".encode(), "sha256"
            ).hexdigest()
            own_url = urls.with_credentials(url, candidate, password)
            with suppress(Refused):
                return candidate, connect(own_url)
            if members.name_is_free(connection, candidate) and (
                own := _enrol(connection, candidate, password, own_url)
            ):
                return candidate, own
    raise BadInput(
        f"the name {name} is taken; choose another --name, or have an admin run "
        f"`mlsched user remove {name}` and `mlsched forget {name}`"
    )


def _enrol(connection: Connection, name: str, password: str, own_url: str) -> Connection | None:
    """None if the name went to someone else."""
    log.info("asking the scheduler for a credential", name=name)
    members.request_enrolment(connection, name, password)
    give_up = time.monotonic() + 60
    while members.name_is_free(connection, name):
        if time.monotonic() > give_up:
            raise Unreachable(f"the scheduler has given no credential for {name}; is it running?")
        time.sleep(0.05)
    for _ in range(40):  # the name is recorded just before Redis learns the password
        with suppress(Refused):
            return connect(own_url)
        time.sleep(0.05)
    return None
