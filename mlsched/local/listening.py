"""`up --listen`: the address at which others reach a local cluster."""

import os
import re
import shlex
import socket
from urllib.parse import quote

from mlsched.errors import BadInput
from mlsched.local.config import load_settings
from mlsched.local.home import Home
from mlsched.local.up_options import UpOptions
from mlsched.model import urls
from mlsched.model.addresses import EVERYWHERE, is_loopback, with_port
from mlsched.model.settings import Settings
from mlsched.store import members
from mlsched.store.connection import Connection


def parse(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):([0-9]{1,5})", str(value))
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("expected HOST:PORT, such as 0.0.0.0:6380")
    return match[1] or match[2], int(match[3])


def bind(listen: tuple[str, int]) -> socket.socket:
    try:
        return socket.create_server(
            listen, family=socket.AF_INET6 if ":" in listen[0] else socket.AF_INET
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise BadInput(f"cannot listen on {listen[0]}:{listen[1]}: {cause}") from None


def check(listen: tuple[str, int], settings: Settings) -> None:
    """Check the address and the TLS files, for a clearer error than Redis would log."""
    bind(listen).close()
    files = {"tls.cert": settings.tls_cert, "tls.key": settings.tls_key, "tls.ca": settings.tls_ca}
    if any(files.values()) and not settings.tls_cert:
        raise BadInput("TLS needs the setting tls.cert")
    for key, path in files.items():
        if path and not (os.path.isabs(path) and os.access(path, os.R_OK)):
            raise BadInput(f"{key} = {path!r}: expected the full path of a readable file")


def needs_own_tls(home: Home, options: UpOptions, no_tls: bool) -> bool:
    has_certificate = bool(load_settings(home, options.overrides).tls_cert)
    if no_tls and (has_certificate or not options.listen):
        raise BadInput("--no-tls goes with --listen, and not with the setting tls.cert")
    return bool(
        options.listen and not (no_tls or has_certificate or is_loopback(options.listen[0]))
    )


def outside_url(home: Home, options: UpOptions) -> str | None:
    """Return the URL for other machines, without credentials. None without `--listen`."""
    if options.listen is None:
        return None
    settings, (host, port) = load_settings(home, options.overrides), options.listen
    address = with_port(socket.gethostname() if host in EVERYWHERE else host, port)
    if options.own_tls:
        from mlsched.local import tls

        return f"rediss://{address}?ssl_fingerprint={tls.fingerprint(home)}"
    if not settings.tls_cert:
        return f"redis://{address}"
    return f"rediss://{address}" + (
        f"?ssl_ca_certs={quote(settings.tls_ca)}" if settings.tls_ca else ""
    )


def open_for_nodes(home: Home, options: UpOptions, connection: Connection) -> str:
    """Let nodes enrol, and return the command that joins one."""
    if not members.is_member(connection, members.JOIN_USER):
        home.remove("join")  # an admin has removed it, so its password must not work again
    members.allow_joining(connection, home.secret("join"))
    url = urls.with_credentials(
        outside_url(home, options) or "", members.JOIN_USER, home.secret("join")
    )
    return f"MLSCHED_URL={shlex.quote(url)} mlsched node"
