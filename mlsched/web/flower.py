"""Flower, read-only, on the cluster's broker."""

import os
from contextlib import suppress
from typing import Any

from flower.app import Flower
from flower.urls import settings as web_settings
from tornado.httputil import HTTPServerRequest
from tornado.options import options
from tornado.web import RequestHandler

from mlsched.daemon import logs
from mlsched.daemon.celery_app import make_app
from mlsched.daemon.process import await_store
from mlsched.errors import BadInput, MlschedError
from mlsched.model.addresses import is_loopback
from mlsched.web.logins import Logins, is_own_account

USER = "mlsched"
MAX_TASKS = 5000


class _LogIn(RequestHandler):
    def prepare(self) -> None:
        self.set_status(401)
        self.set_header("WWW-Authenticate", 'Basic realm="mlsched"')
        self.finish("Log in with the name and password of your MLSCHED_URL.\n")


class _GuardedFlower(Flower):  # type: ignore[misc]
    """Flower with the same logins as the dashboard."""

    logins: Logins

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> Any:
        with suppress(MlschedError):
            if not is_own_account(request):
                self.logins.check_basic(request)
            return super().find_handler(request, **kwargs)
        return self.get_handler_delegate(request, _LogIn)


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
    # Without a password Flower closes its API even to those whom we let in.
    os.environ["FLOWER_UNAUTHENTICATED_API"] = "true"
    web_settings["cookie_secret"] = options.cookie_secret
    kind = Flower if password else _GuardedFlower
    flower = kind(capp=make_app(url), options=options, **web_settings)
    flower.logins = Logins(url)
    try:
        flower.start_http_server()
    except OSError as error:
        raise MlschedError(f"Flower cannot listen on {host}:{port}: {error.strerror}") from None
    flower.start()
