"""One narrow door to Redis: raw replies in, our own errors out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from mlsched.errors import BadInput, MlschedError, Unreachable
from mlsched.store import keys

Command = tuple[str | bytes | int | float, ...]

#: A cluster that does not answer a first question this fast is called unreachable.
FIRST_CONTACT_SECONDS = 2.0
#: After that, an answer may have to wait for a large upload or a slow disk.
REPLY_SECONDS = 10.0


class Refused(Unreachable):
    """Redis answered, and will not do it."""


def public_url(url: str) -> str:
    """The URL without its credentials, fit for messages."""
    scheme, _, rest = url.rpartition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}".removeprefix("://")


class Connection:
    def __init__(self, url: str, reply_seconds: float = REPLY_SECONDS) -> None:
        self.url = url
        try:
            if urlsplit(url).scheme not in ("redis", "rediss", "unix"):
                raise ValueError
            self._redis = redis.Redis.from_url(
                url,
                protocol=2,
                socket_timeout=reply_seconds,
                socket_connect_timeout=1.0,
                # A blind retry could store an event twice. Callers know what is safe to repeat.
                retry=Retry(NoBackoff(), 0),
                driver_info=None,
            )
        except (ValueError, TypeError):
            raise BadInput(
                f"cluster URL {public_url(url)!r}: expected redis://HOST:PORT, "
                "rediss://HOST:PORT or unix://PATH"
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
        except redis.ResponseError as error:
            # A pipeline's message quotes the command, and with it whatever was being stored.
            cause = str(error).rpartition("caused error: ")[2]
            raise Refused(f"the cluster at {public_url(self.url)} refused: {cause}") from None
        except (redis.RedisError, OSError) as error:
            cause = "no answer" if isinstance(error, redis.TimeoutError) else str(error)
            raise Unreachable(
                f"cannot reach the cluster at {public_url(self.url)}: "
                f"{cause.rpartition('. ')[2].rstrip('.')}"
            ) from None


def connect(url: str) -> Connection:
    """Connect, failing quickly if nobody answers or the data is of another format."""
    probe = Connection(url, FIRST_CONTACT_SECONDS)
    try:
        stored = probe.call("HGET", keys.CLUSTER, "format")
    except TypeError:
        raise BadInput(f"cluster URL {public_url(url)!r}: unknown option after '?'") from None
    finally:
        probe.close()
    if stored is not None and stored != str(keys.FORMAT).encode():
        raise MlschedError(
            f"the cluster's data has format {stored.decode(errors='replace')}, and this mlsched "
            f"reads format {keys.FORMAT}; install the cluster's version of mlsched"
        )
    return Connection(url)


def as_dict(flat: Sequence[bytes]) -> dict[str, bytes]:
    """Turn Redis's [name, value, name, value] into a mapping."""
    return {n.decode(errors="replace"): v for n, v in zip(flat[::2], flat[1::2], strict=True)}


def server_seconds(reply: Sequence[bytes]) -> float:
    """Read a reply to TIME."""
    return int(reply[0]) + int(reply[1]) / 1e6
