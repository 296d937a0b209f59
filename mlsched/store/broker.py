"""The same Redis as Celery's broker."""

import ssl
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from mlsched.model.addresses import with_port
from mlsched.store import keys, urls

SCHEDULER_QUEUE = keys.SCHEDULER_QUEUE
node_queue = keys.node_queue


class Broker(NamedTuple):
    """A cluster's URL as kombu wants it."""

    url: str
    transport_options: dict[str, Any]
    use_ssl: dict[str, Any] | None = None


def broker(url: str) -> Broker:
    if watched := urls.parse_sentinel(url):
        return _through_sentinels(watched)
    parts = urlsplit(url)
    if parts.scheme == "unix":
        login = parts.netloc if "@" in parts.netloc else ""
        database = parse_qs(parts.query).get("db", ["0"])[0]
        return Broker(f"redis+socket://{login}{parts.path}?virtual_host={database}", {})
    if parts.scheme == "rediss" and "ssl_cert_reqs" not in parts.query:
        # kombu would otherwise accept any certificate.
        url += f"{'&' if parts.query else '?'}ssl_cert_reqs=required"
    return Broker(url, {})


def _through_sentinels(watched: urls.SentinelUrl) -> Broker:
    master = watched.master_options
    each = [f"sentinel://{with_port(*address)}/{master['db']}" for address in watched.sentinels]
    if master["password"]:
        each = [urls.with_credentials(url, master["username"], master["password"]) for url in each]
    quick = {"socket_timeout": 1, "socket_connect_timeout": 1}
    options = {"master_name": watched.name, "sentinel_kwargs": quick | watched.sentinel_options}
    tls = {key: value for key, value in master.items() if key.startswith("ssl_")}
    return Broker(
        ";".join(each),
        options,
        {"ssl_cert_reqs": ssl.CERT_REQUIRED, **tls} if "ssl" in master else None,
    )
