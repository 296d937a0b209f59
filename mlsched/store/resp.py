"""One socket to Redis. hiredis packs and parses, since importing redis-py takes longer than all
the rest of a submission."""

import select
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import hiredis

from mlsched.model.urls import Server, tls_checks

if TYPE_CHECKING:
    import ssl

Command = tuple[str | bytes | int | float, ...]
#: A reply that is an error. It is returned, and not raised.
ErrorReply = hiredis.ReplyError

_READ_BYTES = 256 * 1024
_NOT_YET = object()


class LoginRefused(Exception):
    pass


class RedisSocket:
    """After any exception the socket is out of step with the server, and must be closed."""

    def __init__(self, server: Server, connect_seconds: float, reply_seconds: float) -> None:
        self._socket = _open(server, connect_seconds)
        self._reader = hiredis.Reader(notEnoughData=_NOT_YET)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        try:
            self._greet(server, reply_seconds)
        except BaseException:
            self.close()
            raise

    def _greet(self, server: Server, seconds: float) -> None:
        greeting: list[Command] = [("SELECT", server.db)] if server.db else []
        if server.username or server.password:
            name = (server.username,) if server.username else ()
            greeting.insert(0, ("AUTH", *name, server.password or ""))
        for command, reply in zip(greeting, self.exchange(greeting, seconds), strict=True):
            if isinstance(reply, ErrorReply):
                is_login = command[0] == "AUTH" and "max number of clients" not in str(reply)
                raise LoginRefused if is_login else reply

    def exchange(self, commands: Sequence[Command], seconds: float) -> list[Any]:
        if seconds != self._socket.gettimeout():
            self._socket.settimeout(seconds)
        # Not `sendall`, whose time limit is for the whole of an upload, however large.
        unsent = memoryview(b"".join(map(hiredis.pack_command, commands)))  # type: ignore[arg-type]
        while unsent:
            unsent = unsent[self._socket.send(unsent[:_READ_BYTES]) :]
        replies: list[Any] = []
        while len(replies) < len(commands):
            if (reply := self._next()) is _NOT_YET:
                self._receive()
            else:
                replies.append(reply)
        return replies

    def messages(self, wait_seconds: float) -> list[Any]:
        """What a subscription has delivered so far."""
        found = list(iter(self._next, _NOT_YET))
        if self._poll.poll(0 if found else 1000 * wait_seconds):
            self._receive()
        return found + list(iter(self._next, _NOT_YET))

    def has_news(self) -> bool:
        """Whether the socket is readable. Without a subscription, the server has hung up."""
        return bool(self._poll.poll(0))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _receive(self) -> None:
        if not (data := self._socket.recv(_READ_BYTES)):
            raise ConnectionResetError("Connection closed by server")
        self._reader.feed(data)

    def _next(self) -> Any:
        try:
            return self._reader.gets()
        except hiredis.ProtocolError:
            raise ConnectionError("what answers there is not Redis") from None


def _open(server: Server, seconds: float) -> socket.socket:
    if isinstance(server.address, str):
        plain = socket.socket(socket.AF_UNIX)
    else:
        plain = socket.create_connection(server.address, seconds)
    try:
        if isinstance(server.address, str):
            plain.settimeout(seconds)
            plain.connect(server.address)
            return plain
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return plain if server.tls is None else _secure(plain, server.address[0], server.tls)
    except BaseException:
        plain.close()
        raise


def _secure(plain: socket.socket, host: str, options: dict[str, str]) -> socket.socket:
    import ssl

    is_pinned = "ssl_fingerprint" in options  # which spares loading the system's authorities
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_pinned else ssl.create_default_context()
    # Python 3.13 turns this on, which refuses the certificates that `openssl req -x509` makes.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    checks, context.check_hostname = tls_checks(options)
    context.verify_mode = ssl.CERT_REQUIRED if checks else ssl.CERT_NONE
    if "ssl_ca_certs" in options:
        context.load_verify_locations(options["ssl_ca_certs"])
    if "ssl_certfile" in options:
        context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"))
    secure = context.wrap_socket(plain, server_hostname=host)
    check_fingerprint(secure, options.get("ssl_fingerprint"))
    return secure


def check_fingerprint(secure: "ssl.SSLSocket", expected: str | None) -> None:
    """Check the server's certificate against a pinned fingerprint, before anything is sent."""
    from hashlib import sha256

    if expected and sha256(secure.getpeercert(True) or b"").hexdigest() != expected.lower():
        secure.close()
        raise ConnectionError("its certificate is not the one whose fingerprint is in the URL")
