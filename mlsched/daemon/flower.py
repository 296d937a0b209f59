"""Flower, read-only, on the cluster's broker."""

import os

from flower.app import Flower
from flower.urls import settings as web_settings
from tornado.options import options

from mlsched.daemon import logs
from mlsched.daemon.celery_app import make_app
from mlsched.daemon.process import await_store
from mlsched.errors import BadInput, MlschedError
from mlsched.model.addresses import is_loopback

USER = "mlsched"
MAX_TASKS = 5000


def run(url: str, host: str, port: int, password: str | None) -> None:
    if not password and not is_loopback(host):
        raise BadInput(f"Flower on {host} is open to the network; give it a --password-file")
    logs.configure("flower")
    await_store(url).close()
    options.address, options.port = host, port
    options.read_only = True
    options.max_tasks = MAX_TASKS
    options.enable_events = False  # our workers always send them
    options.purge_offline_workers = 600
    options.basic_auth = [f"{USER}:{password}"] if password else []
    # Without a password Flower closes its API even to loopback, where it only reads.
    os.environ["FLOWER_UNAUTHENTICATED_API"] = "true"
    web_settings["cookie_secret"] = options.cookie_secret
    flower = Flower(capp=make_app(url), options=options, **web_settings)
    try:
        flower.start_http_server()
    except OSError as error:
        raise MlschedError(f"Flower cannot listen on {host}:{port}: {error.strerror}") from None
    flower.start()
