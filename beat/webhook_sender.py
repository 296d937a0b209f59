"""The process that makes one notification. It reads its order from standard input.

Apprise sends e-mail and chat messages. It has no limits on hosts and makes its own connections, so
this process checks every name that is looked up, and every URL that goes to a proxy.
"""

import json
import socket
import sys
from typing import Any, TypedDict
from urllib.parse import urlsplit

from mlsched.spec.notifications import is_http

from .webhook_hosts import Refused, check_addresses, check_host, vetted_addresses

#: The exit status after which there is no further try.
REFUSED = 3


class Order(TypedDict):
    url: str
    #: The JSON for an HTTP webhook, and the text for any other.
    body: str
    title: str
    hosts: list[str]
    is_admins: bool


class _Guard:
    """Stays in force until the process ends."""

    def __init__(self, hosts: list[str], is_admins: bool) -> None:
        self._hosts, self._is_admins = hosts, is_admins
        self._look_up = socket.getaddrinfo
        self._proxies = set[str | None]()
        #: Apprise would swallow it.
        self.refusal: Refused | None = None

    def install(self) -> None:
        import requests
        from requests.adapters import HTTPAdapter

        def send(adapter: HTTPAdapter, request: Any, **options: Any) -> requests.Response:
            if proxy := requests.utils.select_proxy(request.url, options.get("proxies")):
                self._noting(vetted_addresses, urlsplit(request.url).hostname or "")
                self._proxies.add(urlsplit(proxy if "//" in proxy else f"//{proxy}").hostname)
            return plain_send(adapter, request, **options)

        plain_send = HTTPAdapter.send
        HTTPAdapter.send = send  # type: ignore[method-assign,assignment]
        socket.getaddrinfo = self._resolve
        # The scheduler's own logins are not for its users' hosts.
        requests.sessions.get_netrc_auth = lambda *_, **__: None  # type: ignore[attr-defined]

    def _noting(self, check: Any, *arguments: object) -> None:
        try:
            check(*arguments, self._hosts, self._is_admins)
        except Refused as refusal:
            self.refusal = refusal
            raise

    def _resolve(self, host: Any, *arguments: Any, **options: Any) -> Any:
        if host in self._proxies:
            return self._look_up(host, *arguments, **options)
        self._noting(lambda name, hosts, _: check_host(name, hosts), name := str(host).lower())
        found = self._look_up(host, *arguments, **options)
        self._noting(check_addresses, name, [str(entry[4][0]) for entry in found])
        return found


def _apprise(order: Order) -> None:
    import apprise

    (guard := _Guard(order["hosts"], order["is_admins"])).install()
    asset = apprise.AppriseAsset(
        app_id="mlsched",
        app_desc="mlsched",
        app_url="",
        image_url_mask="",
        image_url_logo="",
        async_mode=False,
    )
    if not (sender := apprise.Apprise(asset=asset)).add(order["url"]):
        raise Refused("Apprise cannot use its URL")
    if not sender.notify(order["body"], order["title"], body_format=apprise.NotifyFormat.TEXT):
        raise guard.refusal or OSError("the service did not take the message")


def main() -> int:
    order: Order = json.load(sys.stdin)
    try:
        if is_http(order["url"]):
            from .webhook_post import post

            post(order["url"], order["body"].encode(), order["hosts"], order["is_admins"])
        else:
            _apprise(order)
    except Exception as error:
        # Other messages may quote the URL, which is a secret.
        print(error if isinstance(error, Refused | OSError) else type(error).__name__)
        return REFUSED if isinstance(error, Refused) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
