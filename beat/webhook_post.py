"""Posting JSON to an HTTP webhook, at vetted addresses only."""

import socket
import urllib.error
import urllib.request
from base64 import b64encode
from typing import Any
from urllib.parse import unquote, urlsplit

from .webhook_hosts import Refused, vetted_addresses

_ANSWER_SECONDS = 10


def post(url: str, body: bytes, hosts: list[str], is_admins: bool) -> None:
    parts = urlsplit(url)
    headers = {"Content-Type": "application/json", "User-Agent": "mlsched"}
    if "%" in (host := parts.hostname or ""):
        raise Refused("it is no plain HTTP address")
    pinned = _Pinned(vetted_addresses(host, hosts, is_admins))
    login, _, place = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {b64encode(unquote(login).encode()).decode()}"
    request = urllib.request.Request(parts._replace(netloc=place).geturl(), body, headers)
    try:
        opener = urllib.request.build_opener(_NoRedirects, pinned)
        opener.open(request, timeout=_ANSWER_SECONDS).close()
    except urllib.error.HTTPError as error:
        if error.code < 500 and error.code not in (408, 429):
            raise Refused(f"the answer was {error.code}") from None
        raise


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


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
