"""Cluster URLs.

`urllib.parse` is imported only for a URL that needs it, as it would slow down every command.
"""

import re
from typing import NamedTuple

_SENTINEL_SCHEMES = ("sentinel", "redis+sentinel", "rediss+sentinel")
_TLS_OPTIONS = (
    *("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"),
    *("ssl_cert_reqs", "ssl_check_hostname", "ssl_fingerprint"),
)
_FORMS = (
    "expected redis://HOST:PORT, rediss://HOST:PORT, unix://PATH or "
    "sentinel://HOST:PORT,HOST:PORT/NAME"
)


class Server(NamedTuple):
    #: The path of a socket, or a host and a port.
    address: str | tuple[str, int]
    username: str | None = None
    password: str | None = None
    db: int = 0
    #: The URL's `ssl_` options; None without TLS.
    tls: dict[str, str] | None = None


class Target(NamedTuple):
    """Where a URL points. With sentinels, `server.address` is their name for the master."""

    server: Server
    sentinels: tuple[Server, ...] = ()


def _split(url: str) -> tuple[str, str, str, str]:
    """The scheme, the credentials, the place, and the query with its question mark."""
    scheme, _, rest = url.partition("://") if "://" in url else ("", "", url)
    credentials, _, place = rest.rpartition("@")
    place, mark, query = place.partition("?")
    return scheme, credentials, place, mark + query


def _unquote(text: str) -> str:
    if "%" not in text:
        return text
    from urllib.parse import unquote

    return unquote(text)


def public_url(url: str) -> str:
    """The URL without its secrets, fit for messages."""
    scheme, _, place, _ = _split(url)
    return f"{scheme}://{place}" if scheme else place


def credentials(url: str) -> tuple[str | None, str | None]:
    user, _, password = _split(url)[1].partition(":")
    return _unquote(user) or None, _unquote(password) or None


def with_credentials(url: str, user: str | None, password: str) -> str:
    from urllib.parse import quote

    scheme, _, place, query = _split(url)
    return f"{scheme}://{quote(user or '', safe='')}:{quote(password, safe='')}@{place}{query}"


def parse(url: str) -> Target:
    """Parse a cluster URL. Raises ValueError if it is malformed."""
    scheme, _, place, query = _split(url)
    pairs = (pair.partition("=") for pair in query[1:].split("&") if pair)
    options = {name: _unquote(value) for name, _, value in pairs}
    tls, sentinels = None, list[Server]()
    if scheme.startswith("rediss"):
        tls = {name: options.pop(name) for name in _TLS_OPTIONS if name in options}
    pinned = (tls or {}).get("ssl_fingerprint")
    if pinned is not None and (scheme != "rediss" or not re.fullmatch("[0-9a-fA-F]{64}", pinned)):
        raise ValueError("ssl_fingerprint is for rediss://, and has 64 hexadecimal digits")
    address: str | tuple[str, int]
    hosts, _, path = place.rstrip("/").partition("/")
    if scheme == "unix" and place:
        address, path = _unquote(place), ""
    elif scheme in ("redis", "rediss"):
        address = _address(hosts, 6379)
    elif scheme in _SENTINEL_SCHEMES and path:
        name, _, path = path.partition("/")
        address = _unquote(name)
        user, password = (options.pop(f"sentinel_{n}", None) for n in ("username", "password"))
        for each in re.split("[,;]", hosts):
            sentinels.append(Server(_address(each, 26379), user, password, tls=tls))
    else:
        raise ValueError(_FORMS)
    if not re.fullmatch("[0-9]{1,9}", db := options.pop("db", path) or "0"):
        raise ValueError(_FORMS)
    if options:
        raise ValueError("unknown option after '?'")
    return Target(Server(address, *credentials(url), int(db), tls), tuple(sentinels))


def _address(text: str, default_port: int) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\[\]]*))(?::([0-9]{0,5}))?", text)
    if not match or (port := int(match[3] or default_port)) > 65535:
        raise ValueError(_FORMS)
    return (match[1] or match[2] or "localhost").lower(), port


def host(url: str) -> str | None:
    """The host of Redis, or of its first Sentinel. None for a Unix socket."""
    server, sentinels = parse(url)
    address = (*sentinels, server)[0].address
    return None if isinstance(address, str) else address[0]


def tls_checks(options: dict[str, str]) -> tuple[bool, bool]:
    """Whether to verify the server's certificate, and whether to verify its host name.

    Both checks need an authority, so they are off for a certificate pinned by its fingerprint.
    """
    if "ssl_fingerprint" in options:
        return False, False
    checks = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_") != "none"
    checks_name = options.get("ssl_check_hostname", "true").lower() not in ("0", "false", "no")
    return checks, checks and checks_name
