"""Which hosts a user's notification may reach."""

import fnmatch
import ipaddress
import socket


class Refused(Exception):
    """Trying again would not help."""


def _is_inside(address: str) -> bool:
    """Whether the address is this machine's, or link-local like a cloud's metadata service."""
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    import psutil  # the scheduler loads this module too, and has no other use for it

    own = {e.address for entries in psutil.net_if_addrs().values() for e in entries}
    return parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified or str(parsed) in own


def check_host(host: str, patterns: list[str]) -> None:
    if not any(fnmatch.fnmatchcase(host, p) for p in patterns):
        raise Refused("its host is not among webhook.hosts")


def check_addresses(host: str, addresses: list[str], patterns: list[str], is_admins: bool) -> None:
    for address in () if is_admins or host in patterns else filter(_is_inside, addresses):
        if not any(p != "*" and fnmatch.fnmatchcase(address, p) for p in patterns):
            raise Refused("its address is link-local or this machine's, and not in webhook.hosts")


def vetted_addresses(host: str, patterns: list[str], is_admins: bool) -> list[str]:
    """The host's addresses, if allowed. Empty if it does not resolve, as a proxy may know it."""
    check_host(host, patterns)
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    check_addresses(host, found := [str(entry[4][0]) for entry in entries], patterns, is_admins)
    return found
