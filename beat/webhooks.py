"""Calls the webhooks of ended jobs at least once, in threads apart from the event loop."""

import fnmatch
import html
import http.client
import ipaddress
import socket
import threading
import time
import urllib.error
import urllib.request
from base64 import b64encode
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import psutil
import structlog

from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.errors import MlschedError, UnknownJob
from mlsched.store import members, webhooks

log = structlog.get_logger()

#: The waits before each further try.
RETRY_SECONDS = (2, 10, 60, 300, 1800)
_ANSWER_SECONDS = 10
_AT_ONCE = 8
_FIELDS = (
    *("id", "name", "user", "state", "reason", "message", "exit_code", "submitted_at"),
    *("started_at", "finished_at", "run_seconds", "metric", "step", "value", "best"),
)


class _Refused(Exception):
    """Trying again would not help."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Webhooks:
    def __init__(self, url: str, hosts: str, wake: threading.Event) -> None:
        self._url, self._wake = url, wake
        self._hosts = hosts.lower().replace(",", " ").split()
        self._under_way: set[webhooks.WebhookCall] = set()

    @cached_property
    def _session(self) -> Session:
        return Session(self._url)

    def run(self) -> None:
        while True:
            self._wake.clear()
            pause: float | None = 1.0
            with suppress(MlschedError):
                pause = self._start_due()
            self._wake.wait(pause)

    def _start_due(self) -> float | None:
        """Start the calls that are due, and return the seconds until the next."""
        busy = set(self._under_way)  # copied first, or a call that just ended could start again
        for seconds, call in webhooks.upcoming(self._session.connection, _AT_ONCE + 1):
            if seconds > 0:
                return seconds
            if call not in busy and len(self._under_way) < _AT_ONCE:
                self._under_way.add(call)
                threading.Thread(target=self._make, args=(call,), daemon=True).start()
        return None

    def _make(self, call: webhooks.WebhookCall) -> None:
        try:
            webhooks.settle(self._session.connection, call, self._try(call))
        except MlschedError:
            time.sleep(1)
        finally:
            self._under_way.remove(call)
            self._wake.set()

    def _try(self, call: webhooks.WebhookCall) -> float | None:
        """Make the call. Return the wait before a retry, or None if there is to be none."""
        try:
            view = job_view(self._session.load(call.job), self._session.overview())
        except UnknownJob:
            return None
        try:
            self._post(
                call.url, _body(view), members.is_admin(self._session.connection, view["user"])
            )
        except (_Refused, OSError, ValueError, http.client.HTTPException) as error:
            is_last = isinstance(error, _Refused) or call.failures >= len(RETRY_SECONDS)
            # Other messages may quote the URL, which is a secret.
            cause = error if isinstance(error, _Refused | OSError) else type(error).__name__
            log.warning("webhook failed", job=call.job, cause=str(cause), gave_up=is_last)
            return None if is_last else RETRY_SECONDS[call.failures]
        return None

    def _post(self, url: str, body: bytes, is_admins: bool) -> None:
        parts = urlsplit(url)
        headers = {"Content-Type": "application/json", "User-Agent": "mlsched"}
        if parts.scheme not in ("http", "https") or "%" in (host := parts.hostname or ""):
            raise _Refused("it is no plain HTTP address")
        pinned = _Pinned(vetted_addresses(host, self._hosts, is_admins))
        login, _, place = parts.netloc.rpartition("@")
        if login:
            headers["Authorization"] = f"Basic {b64encode(unquote(login).encode()).decode()}"
        request = urllib.request.Request(parts._replace(netloc=place).geturl(), body, headers)
        try:
            urllib.request.build_opener(_NoRedirects, pinned).open(
                request, timeout=_ANSWER_SECONDS
            ).close()
        except urllib.error.HTTPError as error:
            if error.code < 500 and error.code not in (408, 429):
                raise _Refused(f"the answer was {error.code}") from None
            raise


def _is_inside(address: str) -> bool:
    """Whether the address is this machine's, or link-local like a cloud's metadata service."""
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    own = {e.address for entries in psutil.net_if_addrs().values() for e in entries}
    return parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified or str(parsed) in own


def vetted_addresses(host: str, patterns: list[str], is_admins: bool) -> list[str]:
    """The host's addresses, if allowed. Empty if it does not resolve, as a proxy may know it."""
    if not any(fnmatch.fnmatchcase(host, p) for p in patterns):
        raise _Refused("its host is not among webhook.hosts")
    try:
        found = [
            str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        ]
    except socket.gaierror:
        return []
    for address in () if is_admins or host in patterns else filter(_is_inside, found):
        if not any(p != "*" and fnmatch.fnmatchcase(address, p) for p in patterns):
            raise _Refused("its address is link-local or this machine's, and not in webhook.hosts")
    return found


class _Pinned(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Connects only to the vetted addresses, since a second DNS lookup might give others."""

    def __init__(self, addresses: list[str]) -> None:
        super().__init__()
        self._addresses = addresses

    def _connect(self, place: tuple[str, int], *args: Any) -> socket.socket:
        error = OSError("its name does not resolve")
        for address in self._addresses:
            try:
                return socket.create_connection((address, place[1]), *args)
            except OSError as failure:
                error = failure
        raise error

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> Any:
        def pinned(*args: Any, **kwargs: Any) -> Any:
            connection = http_class(*args, **kwargs)
            connection._create_connection = self._connect
            return connection

        is_proxied = req.has_proxy() or vars(req).get("_tunnel_host")
        return super().do_open(http_class if is_proxied else pinned, req, **options)


def _body(view: dict[str, Any]) -> bytes:
    cause = view["message"] or (view["reason"] != view["state"] and view["reason"])
    text = f"{view['id']} ({view['name']}) {view['state']}" + (f": {cause}" if cause else "")
    text = html.escape(text, quote=False)  # chat services read `text` as markup
    return msgspec.json.encode({name: view[name] for name in _FIELDS} | {"text": text})
