"""The connection to Redis. It returns raw replies, and raises mlsched's own errors."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from mlsched.errors import BadInput, MlschedError, NotAllowed, Refused, Unreachable
from mlsched.model import urls
from mlsched.model.urls import public_url
from mlsched.store import keys
from mlsched.store.resp import Command as Command
from mlsched.store.resp import ErrorReply, LoginRefused, RedisSocket

#: A cluster that does not answer a first question this fast is called unreachable.
FIRST_CONTACT_SECONDS = 2.0
#: After that, an answer may have to wait for a large upload or a slow disk.
REPLY_SECONDS = 10.0
_CONNECT_SECONDS = 1.0
#: Short, so that a dead sentinel early in the list leaves time for the others.
_SENTINEL_SECONDS = 0.6
_REPLICA_MS = 3000


#: Runs one command, if the caller is still the leader.
LeadersWrite = Callable[[Command], None]


class NoAnswer(Unreachable):
    """Redis may be frozen, and may yet do what it was asked."""


class FormatMismatch(MlschedError):
    def __init__(self, stored: bytes) -> None:
        self.older = stored.isdigit() and int(stored) < keys.FORMAT
        super().__init__(
            f"the cluster's data has format {stored.decode(errors='replace')}, and this mlsched "
            f"has format {keys.FORMAT}; "
            f"upgrade {'the scheduler first' if self.older else 'this mlsched'}"
        )


class Connection:
    """Any thread may use it. It never repeats a command: callers know what is safe to repeat."""

    def __init__(self, url: str, reply_seconds: float = REPLY_SECONDS) -> None:
        self.url = url
        self.reply_seconds = reply_seconds
        try:
            self._server, self._sentinels = urls.parse(url)
        except ValueError as error:
            raise BadInput(f"cluster URL {public_url(url)!r}: {error}") from None
        self._idle: list[RedisSocket] = []
        self._pid = os.getpid()

    @property
    def username(self) -> str | None:
        """The Redis user that this connection logs in as; None for the `default` user."""
        return None if self._server.username == "default" else self._server.username

    @property
    def can_fail_over(self) -> bool:
        return bool(self._sentinels)

    def call(self, *command: str | bytes | int | float) -> Any:
        return self._exchange([command])[0]

    def atomically(self, commands: Sequence[Command]) -> list[Any]:
        """Run commands in one round trip, with nothing in between them."""
        return self._checked(self._exchange([("MULTI",), *commands, ("EXEC",)])[-1])

    def script(
        self, source: str, key_names: Sequence[str], *args: str | bytes | int | float
    ) -> Any:
        return self.call("EVAL", source, len(key_names), *key_names, *args)

    def durably(self, commands: Sequence[Command]) -> list[Any]:
        """Like `atomically`, but waits for a replica under Sentinel. It may run twice."""
        if not self._sentinels:
            return self.atomically(commands)
        for is_fresh in (False, True):
            link = None
            try:
                link = (None if is_fresh else self._idle_link()) or self._new_link()
                together = [("MULTI",), *commands, ("EXEC",), ("ROLE",)]
                *_, results, role = self._checked(link.exchange(together, self.reply_seconds))
                has_replicas = bool(role[2])
                wait = [("WAIT", 1, _REPLICA_MS)] * has_replicas
                copies = self._checked(link.exchange(wait, self.reply_seconds))
            except BaseException as error:
                raise self._failure(link, error) from None
            self._idle.append(link)
            if copies == [0]:
                raise NoAnswer(f"no replica of {public_url(self.url)} has confirmed the write")
            if has_replicas:
                break
            # A replaced master has no replicas either, so ask the sentinels again.
            self.close()
        return self._checked(results)

    def subscribe(self, channel: str) -> "Subscription":
        link = None
        try:
            link = self._new_link()
            self._checked(link.exchange([("SUBSCRIBE", channel)], self.reply_seconds))
        except BaseException as error:
            raise self._failure(link, error) from None
        return Subscription(self, link)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for link in idle:
            link.close()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self.close()

    def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        link = None
        try:
            link = self._idle_link() or self._new_link()
            replies = link.exchange(commands, self.reply_seconds)
        except BaseException as error:
            raise self._failure(link, error) from None
        self._idle.append(link)
        return self._checked(replies)

    def _idle_link(self) -> RedisSocket | None:
        if self._pid != os.getpid():  # after a fork, the parent still uses these sockets
            self.close()
            self._pid = os.getpid()
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                return None
            if not link.has_news():
                return link
            link.close()

    def _new_link(self) -> RedisSocket:
        if not self._sentinels:
            return RedisSocket(self._server, _CONNECT_SECONDS, self.reply_seconds)
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", str(self._server.address))
        for sentinel in self._sentinels:
            try:
                with closing(RedisSocket(sentinel, _SENTINEL_SECONDS, _SENTINEL_SECONDS)) as link:
                    (answer,) = link.exchange([question], _SENTINEL_SECONDS)
            except (OSError, LoginRefused, ErrorReply):
                continue
            if isinstance(answer, list):
                others = (each for each in self._sentinels if each is not sentinel)
                self._sentinels = (sentinel, *others)
                master = self._server._replace(address=(answer[0].decode(), int(answer[1])))
                return RedisSocket(master, _CONNECT_SECONDS, self.reply_seconds)
        raise ConnectionError("no sentinel names a master")

    def _checked(self, replies: list[Any]) -> list[Any]:
        for reply in replies:
            if isinstance(reply, ErrorReply):
                raise self._failure(None, reply)
        return replies

    def _failure(self, link: RedisSocket | None, error: BaseException) -> BaseException:
        """Close the link, and return the error to raise."""
        if link:
            link.close()
        cluster, kind = f"the cluster at {public_url(self.url)}", str(error).partition(" ")[0]
        if isinstance(error, TimeoutError):
            return NoAnswer(f"cannot reach {cluster}: no answer")
        if isinstance(error, OSError | UnicodeError):
            cause = getattr(error, "strerror", None) or str(error)
            return Unreachable(f"cannot reach {cluster}: {cause.rstrip('.')}")
        if not isinstance(error, LoginRefused | ErrorReply):
            return error
        if isinstance(error, LoginRefused) or kind in ("NOAUTH", "WRONGPASS"):
            return Refused(f"{cluster} refused the credentials")
        if kind == "NOPERM":
            return NotAllowed(
                f"the role of {self.username or 'this credential'} does not allow that"
            )
        is_demoted = self._sentinels and kind in ("READONLY", "UNBLOCKED")
        if is_demoted or kind == "LOADING" or "max number of clients" in str(error):
            self.close()
            return Unreachable(f"cannot reach {cluster}: {str(error).rstrip('.')}")
        return Refused(f"{cluster} refused: {str(error).removeprefix('ERR ')}")


class Subscription:
    def __init__(self, connection: Connection, link: RedisSocket) -> None:
        self._connection, self._link = connection, link

    def fileno(self) -> int:
        return self._link.fileno()

    def messages(self, wait_seconds: float = 0) -> list[bytes]:
        """The messages received so far. It may return none before `wait_seconds` is over."""
        try:
            return [message[-1] for message in self._link.messages(wait_seconds)]
        except OSError as error:
            raise self._connection._failure(self._link, error) from None

    def close(self) -> None:
        self._link.close()


def check_format(stored: bytes | None, *, older_too: bool = False) -> None:
    if stored is not None and stored != str(keys.FORMAT).encode():
        mismatch = FormatMismatch(stored)
        if not (mismatch.older and older_too):
            raise mismatch


def connect(url: str, *, older_too: bool = False) -> Connection:
    """Connect, failing quickly if nobody answers or the data is of another format."""
    connection = Connection(url, FIRST_CONTACT_SECONDS)
    check_format(connection.call("HGET", keys.CLUSTER, "format"), older_too=older_too)
    connection.reply_seconds = REPLY_SECONDS
    return connection


def as_dict(flat: Sequence[bytes]) -> dict[str, bytes]:
    """Turn Redis's [name, value, name, value] into a mapping."""
    return {n.decode(errors="replace"): v for n, v in zip(flat[::2], flat[1::2], strict=True)}


def server_seconds(reply: Sequence[bytes]) -> float:
    """Read a reply to TIME."""
    return int(reply[0]) + int(reply[1]) / 1e6
