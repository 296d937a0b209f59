"""One narrow door to Redis: raw replies in, our own errors out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.sentinel
from redis.backoff import NoBackoff
from redis.retry import Retry

from mlsched.errors import BadInput, MlschedError, NotAllowed, Unreachable
from mlsched.store import keys, urls
from mlsched.store.urls import public_url

Command = tuple[str | bytes | int | float, ...]

#: A cluster that does not answer a first question this fast is called unreachable.
FIRST_CONTACT_SECONDS = 2.0
#: After that, an answer may have to wait for a large upload or a slow disk.
REPLY_SECONDS = 10.0


class Refused(Unreachable):
    """Redis answered, and will not do it."""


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
    def __init__(self, url: str, reply_seconds: float = REPLY_SECONDS) -> None:
        self.url = url
        options: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": reply_seconds,
            "socket_connect_timeout": 1.0,
            # A blind retry could store an event twice. Callers know what is safe to repeat.
            "retry": Retry(NoBackoff(), 0),
            "driver_info": None,
        }
        try:
            if watched := urls.parse_sentinel(url):
                self._redis = _through_sentinels(watched, options)
            elif urlsplit(url).scheme in ("redis", "rediss", "unix"):
                self._redis = redis.Redis.from_url(url, **options)
            else:
                raise ValueError
        except (ValueError, TypeError):
            raise BadInput(
                f"cluster URL {public_url(url)!r}: expected redis://HOST:PORT, rediss://HOST:PORT, "
                "unix://PATH or sentinel://HOST:PORT,HOST:PORT/NAME"
            ) from None
        self._redis.response_callbacks.clear()

    @property
    def username(self) -> str | None:
        """Whom Redis authenticates, unless it is the `default` user."""
        name = self._redis.connection_pool.connection_kwargs.get("username")
        return None if name in (None, "", "default") else str(name)

    def call(self, *command: str | bytes | int | float) -> Any:
        with self._errors():
            return self._redis.execute_command(*command)  # type: ignore[no-untyped-call]

    def atomically(self, commands: Sequence[Command]) -> list[Any]:
        """Run commands in one round trip, with nothing in between them."""
        with self._errors(), self._redis.pipeline(transaction=True) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)  # type: ignore[no-untyped-call]
            return list(pipeline.execute())

    def script(
        self, source: str, key_names: Sequence[str], *args: str | bytes | int | float
    ) -> Any:
        return self.call("EVAL", source, len(key_names), *key_names, *args)

    def close(self) -> None:
        self._redis.connection_pool.disconnect()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError:
            raise Refused(
                f"the cluster at {public_url(self.url)} refused the credentials"
            ) from None
        except redis.exceptions.NoPermissionError:
            raise NotAllowed(
                f"the role of {self.username or 'this credential'} does not allow that"
            ) from None
        except redis.ResponseError as error:
            # A pipeline's message quotes the command, and with it whatever was being stored.
            cause = str(error).rpartition("caused error: ")[2]
            raise Refused(f"the cluster at {public_url(self.url)} refused: {cause}") from None
        except redis.TimeoutError:
            raise NoAnswer(
                f"cannot reach the cluster at {public_url(self.url)}: no answer"
            ) from None
        except (redis.RedisError, OSError) as error:
            unknown_master = isinstance(error, redis.sentinel.MasterNotFoundError)
            cause = (
                "no sentinel names a master" if unknown_master else str(error).rpartition(". ")[2]
            )
            raise Unreachable(
                f"cannot reach the cluster at {public_url(self.url)}: {cause.rstrip('.')}"
            ) from None


def _through_sentinels(watched: urls.SentinelUrl, options: dict[str, Any]) -> redis.Redis:
    # Short waits, so that a dead sentinel early in the list leaves time for the others.
    quick = options | {"socket_timeout": 0.6, "socket_connect_timeout": 0.6}
    sentinel: Any = redis.sentinel.Sentinel
    sentinels = sentinel(watched.sentinels, sentinel_kwargs=quick | watched.sentinel_options)
    master: redis.Redis = sentinels.master_for(watched.name, **options | watched.master_options)
    return master


def check_format(stored: bytes | None, *, older_too: bool = False) -> None:
    if stored is not None and stored != str(keys.FORMAT).encode():
        mismatch = FormatMismatch(stored)
        if not (mismatch.older and older_too):
            raise mismatch


def connect(url: str, *, older_too: bool = False) -> Connection:
    """Connect, failing quickly if nobody answers or the data is of another format."""
    probe = Connection(url, FIRST_CONTACT_SECONDS)
    try:
        stored = probe.call("HGET", keys.CLUSTER, "format")
    except TypeError:
        raise BadInput(f"cluster URL {public_url(url)!r}: unknown option after '?'") from None
    finally:
        probe.close()
    check_format(stored, older_too=older_too)
    return Connection(url)


def as_dict(flat: Sequence[bytes]) -> dict[str, bytes]:
    """Turn Redis's [name, value, name, value] into a mapping."""
    return {n.decode(errors="replace"): v for n, v in zip(flat[::2], flat[1::2], strict=True)}


def server_seconds(reply: Sequence[bytes]) -> float:
    """Read a reply to TIME."""
    return int(reply[0]) + int(reply[1]) / 1e6
