"""A node's name and credential."""

import hmac
import time
from contextlib import closing, suppress
from itertools import count

import structlog

from mlsched.daemon.process import await_store
from mlsched.errors import BadInput, Refused, Unreachable
from mlsched.local.finding import host_name
from mlsched.local.home import Home
from mlsched.model import urls
from mlsched.store import members
from mlsched.store.connection import Connection, connect

log = structlog.get_logger()


def sign_in(url: str, name: str | None, home: Home, identity: str) -> tuple[str, Connection]:
    """Return the node's name and connection. A join credential is traded for the node's own."""
    user, token = urls.credentials(url)
    if user != members.JOIN_USER or token is None:
        connection = await_store(url)
        return name or (user if members.is_node(connection) else None) or host_name(), connection

    def url_of(node: str) -> str:
        # Derived, so that it is the same at each start and is never on the node's disk.
        password = hmac.new(token.encode(), f"{identity} {node}".encode(), "sha256").hexdigest()
        return urls.with_credentials(url, node, password)

    # A node keeps its name, or it would abandon its jobs. It joins only once.
    if known := name or (home.read("enrolled") or {}).get("name"):
        with suppress(Refused):
            return known, await_store(url_of(known))
    numbered = (host_name() if n == 1 else f"{host_name()}-{n}" for n in count(1))
    with closing(await_store(url)) as connection:
        for candidate in [known] if known else numbered:
            if own := _enrol(connection, candidate, url_of(candidate)):
                if not name:
                    home.write("enrolled", {"name": candidate})
                return candidate, own
    raise BadInput(
        f"the name {known} is taken; use the join URL that it first joined with, choose another "
        f"--name, or have an admin run `mlsched user remove {known}` and `mlsched forget {known}`"
    )


def _enrol(connection: Connection, name: str, own_url: str) -> Connection | None:
    """Get a credential for the name, and connect with it. None if the name is taken."""
    with suppress(Refused):
        return connect(own_url)
    if not members.name_is_free(connection, name):
        return None
    log.info("asking the scheduler for a credential", name=name)
    members.request_enrolment(connection, name, urls.credentials(own_url)[1] or "")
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
