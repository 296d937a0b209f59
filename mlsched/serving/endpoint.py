"""Where a service answers, and connecting to it."""

import http.client
import socket
from contextlib import closing
from functools import cache
from typing import NamedTuple
from urllib.parse import urlsplit

from mlsched.local import certificates

_client_context = cache(certificates.client_context)


class Endpoint(NamedTuple):
    url: str
    name: str = ""
    token: str = ""
    certificate: str | None = None

    def connect(self, timeout_seconds: float, port: int | None = None) -> socket.socket:
        address = urlsplit(self.url)
        link = socket.create_connection((address.hostname, port or address.port), timeout_seconds)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return _client_context(self.certificate).wrap_socket(link) if self.certificate else link

    def get(self, path: str, timeout_seconds: float) -> tuple[int, bytes]:
        """The status and the body."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        with closing(http.client.HTTPConnection(urlsplit(self.url).netloc)) as link:
            link.sock = self.connect(timeout_seconds)
            link.request("GET", path, headers=headers)
            return (response := link.getresponse()).status, response.read()
