"""Helpers for host names and IP addresses."""

LOOPBACK = "127.0.0.1"
#: A server bound to one of these listens on every interface.
EVERYWHERE = ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    is_numeric = host.replace(".", "").isdecimal()
    return host in ("localhost", "::1") or (is_numeric and host.startswith("127."))


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
