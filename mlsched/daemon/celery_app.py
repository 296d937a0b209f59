"""Celery as mlsched uses it: short tasks, which may be lost or repeated."""

import os
import socket
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, cast

import redis
from celery import Celery
from celery.worker.consumer import Consumer
from kombu import Connection, Producer
from kombu.transport import virtual
from kombu.utils.json import dumps

from mlsched.model.urls import public_url
from mlsched.store.broker import broker
from mlsched.store.resp import check_fingerprint

LAUNCH = "mlsched.node.launch"
STOP = "mlsched.node.stop"
UPDATE = "mlsched.node.update"
MONITOR = "mlsched.node.monitor"
JOB_FOLDERS = "mlsched.node.job_folders"
FETCH_OUTPUT = "mlsched.node.fetch_output"
ATTACH = "mlsched.node.attach"

#: Task events, which are for Flower, wait this long for others to be sent with.
_GATHERING_SECONDS = 0.25
#: Only Flower listens, and it goes by the interval that a heartbeat states.
_HEARTBEAT_SECONDS = 10.0

#: A peer that has vanished is noticed in half a minute, not in two hours.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 15, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}


#: What Celery's configuration holds in place of the broker's URL.
_PLACEHOLDER = "redis://mlsched"


class _PinnedConnection(redis.SSLConnection):
    def __init__(self, ssl_fingerprint: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._fingerprint = ssl_fingerprint

    def _connect(self) -> Any:
        secure = super()._connect()  # type: ignore[no-untyped-call]
        check_fingerprint(secure, self._fingerprint)
        return secure


def _connection_class(url: str) -> type[Connection]:
    """A connection class that keeps the URL's secrets to itself.

    Celery shows its connection's details to Flower, and kombu cannot mask socket or Sentinel URLs.
    """
    address, transport_options, use_ssl = broker(url)

    if "ssl_fingerprint" in (use_ssl or ()):
        import_module("kombu.transport.redis").Channel.connection_class_ssl = _PinnedConnection

    class DiscreetConnection(Connection):
        def __init__(self, hostname: str = _PLACEHOLDER, *args: Any, **options: Any) -> None:
            if hostname == _PLACEHOLDER:
                hostname, options["ssl"] = address, use_ssl or False
                options["transport_options"] = {**options["transport_options"], **transport_options}
            super().__init__(hostname, *args, **options)

        def as_uri(self, include_password: bool = False, *args: Any, **options: Any) -> str:
            return super().as_uri(True, *args, **options) if include_password else public_url(url)

        def info(self) -> Any:
            return {"transport": "redis", "hostname": public_url(url)}

        def ensure_connection(self, *args: Any, **options: Any) -> Any:
            # kombu would wait up to 30 s between tries, and Celery has no setting for that.
            backoff: dict[str, Any] = {
                "interval_start": 0.2,
                "interval_step": 0.2,
                "interval_max": 1,
            }
            return super().ensure_connection(*args, **backoff | options)

    return DiscreetConnection


def make_app(url: str) -> Celery:
    # Celery lets these override any configuration, and they may belong to the user's own project.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("mlsched", fixups=[])
    app.amqp.Connection = _connection_class(url)
    app.conf.update(
        broker_url=_PLACEHOLDER,
        broker_transport_options={
            # With emulated acks, Celery 5.7 crashes if Redis stops while a message is unacked.
            "ack_emulation": False,
            "socket_timeout": 10,
            "socket_connect_timeout": 2,
            "socket_keepalive": not url.startswith("unix:"),
            "socket_keepalive_options": _KEEPALIVE,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        task_publish_retry=False,
        task_ignore_result=True,
        task_serializer="json",
        accept_content=["json"],
        worker_send_task_events=True,
        worker_hijack_root_logger=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        result_expires=None,
    )
    app.set_default()  # the pool's threads look for tasks in the default app
    return app


def add_task(app: Celery, name: str, function: Callable[..., object]) -> None:
    def run(*args: object) -> object:
        return function(*args)

    app.task(name=name, shared=False, lazy=False)(run)


class _OutboxChannel(virtual.Channel):
    def _put(self, queue: str, message: object, **_: object) -> None:
        cast(_OutboxTransport, self.connection).messages.append((queue, dumps(message)))


class _OutboxTransport(virtual.Transport):
    Channel = _OutboxChannel
    messages: list[tuple[str, str]]


class Outbox:
    """Sends tasks through a transport that holds them back, to go out with the next commit.

    So a task is never sent for a change that was not stored, and it costs no second sync to disk.
    """

    def __init__(self, app: Celery) -> None:
        self._app, connection = app, Connection(transport=cast(Any, _OutboxTransport))
        self._transport = cast(_OutboxTransport, connection.transport)
        self._transport.messages = []
        self._producer = Producer(connection.default_channel, auto_declare=False)

    def send_task(self, name: str, queue: str, *args: object) -> None:
        options: dict[str, Any] = {"queue": queue, "declare": [], "ignore_result": True}
        options |= {"argsrepr": repr(args)[:1024], "kwargsrepr": "{}"}  # quicker than Celery's own
        self._app.send_task(name, args, producer=self._producer, **options)

    def take(self) -> list[tuple[str, str]]:
        messages, self._transport.messages = self._transport.messages, []
        return messages


class _GatheringConsumer(Consumer):
    """Sends task events in batches. Celery would send each of a task's three alone, delaying it."""

    _flush_at = 0.0

    def on_send_event_buffered(self: Any) -> Any:
        if (now := time.monotonic()) >= self._flush_at:
            self._flush_at = now + _GATHERING_SECONDS
            self.hub.call_later(_GATHERING_SECONDS, self._flush_events)


def run_worker(app: Celery, hostname: str, queue: str, threads: int) -> None:
    """Consume one queue, for ever. Signals stay with the caller."""
    controller: Any = app.WorkController
    controller(
        hostname=hostname,
        queues=[queue],
        pool_cls="threads",
        consumer_cls=_GatheringConsumer,
        concurrency=threads,
        without_gossip=True,
        without_mingle=True,
        heartbeat_interval=_HEARTBEAT_SECONDS,
    ).start()
