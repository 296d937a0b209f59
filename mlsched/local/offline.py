"""Opening a home's data while its cluster is down."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from mlsched.errors import MlschedError, Unreachable
from mlsched.local import append_only, control, redis_server
from mlsched.local.children import end_with_parent
from mlsched.local.finding import given_url
from mlsched.local.home import Home
from mlsched.local.locks import wait_for_lock
from mlsched.local.waiting import wait_until
from mlsched.model.settings import Settings
from mlsched.store.connection import Connection, connect

#: Reading or writing all of a large store is one long step.
_REPLY_SECONDS = 600


@contextmanager
def whole_store(url: str | None, home: Home) -> Iterator[Connection]:
    """Connect to the named or running cluster, or else to a temporary Redis on the home's data."""
    with ExitStack() as stack:
        url = given_url(url) or (control.running(home) or {}).get("url")
        if url is None:
            url = stack.enter_context(_temporary_server(home))
        connect(url, older_too=True).close()
        yield stack.enter_context(closing(Connection(url, _REPLY_SECONDS)))


@contextmanager
def _temporary_server(home: Home) -> Iterator[str]:
    home.create()
    data, socket = redis_server.prepare(home), redis_server.socket_path(home)
    url = redis_server.admin_url(home, socket)
    with ExitStack() as stack:
        stack.callback(redis_server.remove_socket_folder, home, socket)
        stack.callback(os.close, lock := wait_for_lock(data / "lock", 5))
        append_only.drop_zero_tail(data)
        server = subprocess.Popen(
            redis_server.server_command(socket, None, Settings()),
            cwd=data,
            env=redis_server.server_environment(),
            stdout=stack.enter_context((home.logs / "redis.log").open("ab")),
            stderr=subprocess.STDOUT,
            pass_fds=[lock],
            preexec_fn=end_with_parent,
        )
        stack.callback(server.wait)
        stack.callback(server.terminate)

        def answers() -> bool:
            if server.poll() is not None:
                raise MlschedError(f"Redis did not start; see {home.logs / 'redis.log'}")
            with suppress(Unreachable):
                connect(url, older_too=True).close()
                return True
            return False

        wait_until(answers, _REPLY_SECONDS)
        yield url
