"""Cluster URLs."""

from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_SENTINEL_SCHEMES = ("sentinel", "redis+sentinel", "rediss+sentinel")


class SentinelUrl(NamedTuple):
    """`sentinel://[USER:PASSWORD@]HOST:PORT,.../NAME[/DB][?sentinel_password=...]`"""

    sentinels: list[tuple[str, int]]
    name: str
    master_options: dict[str, Any]
    sentinel_options: dict[str, Any]


def _split(url: str) -> tuple[str, str, str, str]:
    """The scheme, the credentials, the place, and the query with its question mark."""
    scheme, _, rest = url.partition("://") if "://" in url else ("", "", url)
    credentials, _, place = rest.rpartition("@")
    place, mark, query = place.partition("?")
    return scheme, credentials, place, mark + query


def public_url(url: str) -> str:
    """The URL without its secrets, fit for messages."""
    scheme, _, place, _ = _split(url)
    return f"{scheme}://{place}" if scheme else place


def credentials(url: str) -> tuple[str | None, str | None]:
    user, _, password = _split(url)[1].partition(":")
    return unquote(user) or None, unquote(password) or None


def with_credentials(url: str, user: str | None, password: str) -> str:
    scheme, _, place, query = _split(url)
    return f"{scheme}://{quote(user or '', safe='')}:{quote(password, safe='')}@{place}{query}"


def parse_sentinel(url: str) -> SentinelUrl | None:
    """None for a URL of another kind; ValueError for a malformed one."""
    scheme, _, place, query = _split(url)
    if scheme not in _SENTINEL_SCHEMES:
        return None
    hosts, name, *database = place.rstrip("/").split("/", 2)
    addresses = [urlsplit(f"//{host}") for host in hosts.replace(";", ",").split(",")]
    options = dict(parse_qsl(query[1:]))
    tls: dict[str, Any] = {key: options.pop(key) for key in list(options) if key.startswith("ssl_")}
    tls = {"ssl": True, **tls} if scheme.startswith("rediss") else {}
    login = {part: options.pop(f"sentinel_{part}", None) for part in ("username", "password")}
    if options:
        raise ValueError("unknown options")
    user, password = credentials(url)
    return SentinelUrl(
        [(address.hostname or "localhost", address.port or 26379) for address in addresses],
        unquote(name),
        {"username": user, "password": password, "db": int(*database or "0"), **tls},
        login | tls,
    )


def host(url: str) -> str | None:
    """Of Redis, or of its first Sentinel. None for a socket."""
    scheme, _, place, _ = _split(url)
    first = place.replace(";", ",").partition(",")[0]
    return None if scheme == "unix" else urlsplit(f"//{first}").hostname
