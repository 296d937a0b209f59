"""Dashboard logins. Each acts through its user's own credential, so Redis enforces their role."""

import hashlib
import secrets
import threading
import time
from base64 import b64decode
from contextlib import suppress

from tornado.httputil import HTTPServerRequest

from mlsched.api.session import Session
from mlsched.errors import BadInput, MlschedError, Refused
from mlsched.local.peers import is_trusted_account
from mlsched.model import urls
from mlsched.model.addresses import is_loopback

LOGIN_SECONDS = 7 * 86400
_MOST_LOGINS = 500
_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-Ip")


class NotLoggedIn(MlschedError):
    pass


def _is_direct(request: HTTPServerRequest) -> bool:
    """Whether the request names a loopback host, and has not come through a proxy."""
    is_proxied = any(name in request.headers for name in _PROXY_HEADERS)
    return is_loopback(request.host_name.strip("[]")) and not is_proxied


def credential(request: HTTPServerRequest, scheme: str) -> str:
    given, _, value = request.headers.get("Authorization", "").partition(" ")
    return value if given.lower() == scheme else ""


def is_own_account(request: HTTPServerRequest) -> bool:
    """Whether the request comes straight from a process of this Unix account, or of root."""
    link = request.connection.stream.socket  # type: ignore[union-attr]
    with suppress(OSError):  # the client has gone
        return bool(
            link
            and _is_direct(request)
            and is_trusted_account(link.getpeername(), link.getsockname())
        )
    return False


def key_of(token: str) -> str:
    """What a login is kept under. Whoever knows it can end the login, but not use it."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Logins:
    def __init__(self, url: str) -> None:
        self._url, self._lock = url, threading.Lock()
        self._logins: dict[str, tuple[float, Session]] = {}

    def check(self, name: str, password: str) -> Session:
        """Return a session for the credential. The password may also be a whole MLSCHED_URL."""
        if "://" in password:
            name, password = (part or "" for part in urls.credentials(password.strip()))
        name = name.strip() or "default"
        # Without a password, a session would fall back on this process's own.
        with suppress(Refused, BadInput):
            if password and not self._lets_anyone_in(name):
                session = Session(urls.with_credentials(self._url, name, password))
                session.overview()  # which a node's credential may not read
                return session
        raise NotLoggedIn("the name or the password is wrong")

    def check_basic(self, request: HTTPServerRequest) -> None:
        try:
            name, _, password = b64decode(credential(request, "basic")).decode().partition(":")
        except ValueError:
            raise NotLoggedIn("expected basic authentication") from None
        self.check(name, password).close()

    def _lets_anyone_in(self, name: str) -> bool:
        try:
            Session(urls.with_credentials(self._url, name, secrets.token_hex(24))).close()
        except Refused:
            return False
        return True

    def log_in(self, name: str, password: str) -> str:
        """Check the credential, and return a token for later requests."""
        login, token = (time.monotonic(), self.check(name, password)), secrets.token_urlsafe(32)
        with self._lock:
            self._logins[key_of(token)] = login
            oldest = next(iter(self._logins)) if len(self._logins) > _MOST_LOGINS else ""
        self.log_out(oldest)
        return token

    def log_out(self, key: str) -> None:
        with self._lock:
            if login := self._logins.pop(key, None):
                login[1].close()

    def session(self, token: str) -> Session:
        login = self._logins.get(key := key_of(token))
        if login and time.monotonic() - login[0] < LOGIN_SECONDS:
            with suppress(Refused):  # the user may have been removed since
                login[1].now()
                return login[1]
        self.log_out(key)
        raise NotLoggedIn("please log in")
