"""The settings with which Celery uses the cluster's Redis as its broker."""

import ssl
from typing import Any, NamedTuple
from urllib.parse import quote

from mlsched.model import urls
from mlsched.model.addresses import with_port
from mlsched.store import keys

SCHEDULER_QUEUE = keys.SCHEDULER_QUEUE
node_queue = keys.node_queue


class Broker(NamedTuple):
    """A cluster's URL as kombu wants it."""

    url: str
    transport_options: dict[str, Any]
    use_ssl: dict[str, Any] | None = None


def broker(url: str) -> Broker:
    server, sentinels = urls.parse(url)

    def spelled(scheme: str, address: str | tuple[str, int]) -> str:
        if isinstance(address, str):
            bare = f"redis+socket://{quote(address)}?virtual_host={server.db}"
        else:
            bare = f"{scheme}://{with_port(*address)}/{server.db}"
        if server.username or server.password:
            return urls.with_credentials(bare, server.username, server.password or "")
        return bare

    tls = None if server.tls is None else _tls_options(server.tls)
    if not sentinels:
        return Broker(spelled("redis", server.address), {}, tls)
    asking = {
        "socket_timeout": 1,
        "socket_connect_timeout": 1,
        **({"ssl": True, **tls} if tls else {}),
    }
    login = {"username": sentinels[0].username, "password": sentinels[0].password}
    options = {"master_name": server.address, "sentinel_kwargs": asking | login}
    return Broker(";".join(spelled("sentinel", each.address) for each in sentinels), options, tls)


def _tls_options(given: dict[str, str]) -> dict[str, Any]:
    """Set the TLS checks explicitly, since kombu's default accepts any certificate."""
    checks, checks_name = urls.tls_checks(given)
    mode = ssl.CERT_REQUIRED if checks else ssl.CERT_NONE
    return given | {"ssl_cert_reqs": mode, "ssl_check_hostname": checks_name}
