"""The same Redis as Celery's broker."""

from urllib.parse import parse_qs, quote, urlsplit

from mlsched.store import keys

SCHEDULER_QUEUE = keys.SCHEDULER_QUEUE
node_queue = keys.node_queue


def broker_url(url: str) -> str:
    """Spell a cluster's URL as kombu wants it."""
    parts = urlsplit(url)
    if parts.scheme == "unix":
        credentials = f"{parts.netloc}" if "@" in parts.netloc else ""
        database = parse_qs(parts.query).get("db", ["0"])[0]
        return f"redis+socket://{credentials}{quote(parts.path, safe='/%')}?virtual_host={database}"
    if parts.scheme == "rediss" and "ssl_cert_reqs" not in parts.query:
        # kombu would otherwise accept any certificate.
        return f"{url}{'&' if parts.query else '?'}ssl_cert_reqs=required"
    return url
