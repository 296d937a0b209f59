"""`mlsched web`: the dashboard's routes and its server."""

import asyncio
import ssl
from pathlib import Path
from typing import Any

import structlog
from tornado import web

from mlsched.api.session import Session
from mlsched.daemon import logs
from mlsched.daemon.process import await_store
from mlsched.errors import MlschedError
from mlsched.model.addresses import is_loopback, with_port
from mlsched.web.cluster_cache import ClusterCache
from mlsched.web.handlers import Actions, Dashboard, Metrics, Pages, StaticFiles
from mlsched.web.logins import Logins
from mlsched.web.pages import PAGES

log = structlog.get_logger()

_MAX_BODY_BYTES = 64 * 1024


def routes(site: Dashboard) -> list[Any]:
    given = {"site": site}
    files = {"path": Path(__file__).with_name("static"), "default_filename": "index.html"}
    return [
        (f"/api/({'|'.join(PAGES)})", Pages, given),
        ("/api/(cancel|login|logout)", Actions, given),
        ("/metrics", Metrics, given),
        (r"/(\w+\.\w+|)", StaticFiles, files),
    ]


def run(url: str, host: str, port: int, always_login: bool, tls: ssl.SSLContext | None) -> None:
    logs.configure("web")
    await_store(url).close()
    own, is_exposed = Session(url), not is_loopback(host)
    site = Dashboard(own, ClusterCache(own), Logins(url), always_login or is_exposed)
    application = web.Application(
        routes(site), compress_response=True, log_function=lambda handler: None
    )

    async def serve() -> None:
        try:
            application.listen(port, host, ssl_options=tls, max_body_size=_MAX_BODY_BYTES)
        except OSError as error:
            raise MlschedError(
                f"cannot listen on {with_port(host, port)}: {error.strerror}"
            ) from None
        log.info("serving the dashboard", url=f"http{'s' * bool(tls)}://{with_port(host, port)}")
        await asyncio.Event().wait()

    asyncio.run(serve())
