"""The dashboard's request handlers: security headers, authentication and responses."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import msgspec
from tornado import web

from mlsched.api.display import printable
from mlsched.api.session import Session
from mlsched.errors import BadInput, MlschedError, NotAllowed, UnknownJob, Unreachable
from mlsched.web import prometheus
from mlsched.web.cluster_cache import ClusterCache
from mlsched.web.curves import CurveCache
from mlsched.web.logins import Logins, NotLoggedIn, credential, is_own_account, key_of
from mlsched.web.page_request import PageRequest
from mlsched.web.pages import PAGES

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_STATUSES = {NotLoggedIn: 401, NotAllowed: 403, UnknownJob: 404, BadInput: 400, Unreachable: 503}


@dataclass
class Dashboard:
    #: A session with the credential that the server was started with.
    own: Session
    cache: ClusterCache
    logins: Logins
    always_login: bool
    curves: CurveCache = field(default_factory=CurveCache)


class _Guarded(web.RequestHandler):
    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in _HEADERS.items():
            self.set_header(name, value)


class StaticFiles(_Guarded, web.StaticFileHandler):
    def get_content_type(self) -> str:
        """Ignore the machine's MIME tables, some of which have scripts as plain text."""
        kinds = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
        return (
            f"{kinds.get(str(self.absolute_path).rpartition('.')[2], 'text/html')}; charset=utf-8"
        )


class _Handler(_Guarded):
    def initialize(self, site: Dashboard) -> None:
        self.site = site

    async def answer(self, work: Callable[[], object]) -> None:
        """Respond with the result of `work`, run in a thread since it may wait for Redis."""
        try:
            self._check_origin()
            result = await asyncio.to_thread(work)
        except MlschedError as error:
            self.set_status(
                next((s for kind, s in _STATUSES.items() if isinstance(error, kind)), 500)
            )
            # The message would tell a stranger where Redis is.
            is_away = isinstance(error, Unreachable)
            result = {"error": "the cluster does not answer" if is_away else printable(str(error))}
        is_text = isinstance(result, bytes)
        self.set_header("Content-Type", prometheus.CONTENT_TYPE if is_text else "application/json")
        self.set_header("Cache-Control", "no-store")
        self.write(result if isinstance(result, bytes) else msgspec.json.encode(result))

    def _check_origin(self) -> None:
        headers = self.request.headers
        site, origin = headers.get("Sec-Fetch-Site"), headers.get("Origin")
        is_ours = site in ("same-origin", "none") if site else origin is None
        if not (is_ours or (not site and urlsplit(origin or "").netloc == self.request.host)):
            raise NotAllowed("requests from other sites are refused")
        # No form can send this, and a script elsewhere would have to ask first.
        is_json = headers.get("Content-Type", "").startswith("application/json")
        if self.request.method == "POST" and not is_json:
            raise NotAllowed("expected application/json")

    def is_local(self) -> bool:
        return not self.site.always_login and is_own_account(self.request)

    def session(self) -> Session:
        if token := credential(self.request, "bearer"):
            return self.site.logins.session(token)
        if self.is_local():
            return self.site.own
        raise NotLoggedIn("please log in")

    def fields(self) -> dict[str, str]:
        try:
            return msgspec.json.decode(self.request.body, type=dict[str, str])
        except ValueError:
            raise BadInput("expected a JSON object of texts") from None


def _as_text(data: Any) -> Any:
    """Escape control and direction characters in all strings, as in the terminal."""
    if isinstance(data, dict):
        return {key: value if key == "points" else _as_text(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_as_text, data))
    return printable(data) if isinstance(data, str) else data


class Pages(_Handler):
    async def get(self, name: str) -> None:
        query = {key: self.get_argument(key) for key in self.request.query_arguments}

        def read() -> object:
            session, cached = self.session(), self.site.cache.cached()
            request = PageRequest(session, cached, self.site.curves, query)
            data, cluster = PAGES[name](request), cached.cluster
            log = data.pop("log", None)
            about = {
                "user": session.user,
                "now": cluster.now,
                "policy": cluster.settings.policy,
                "problem": cluster.policy_error
                if cluster.scheduler_running
                else "The scheduler is not running, so these states may be out of date.",
            }
            return _as_text(data | {"about": about}) | {"log": log}

        await self.answer(read)


class Actions(_Handler):
    async def post(self, name: str) -> None:
        await self.answer(
            {"cancel": self._cancel, "login": self._login, "logout": self._logout}[name]
        )

    def _cancel(self) -> object:
        session = self.session()
        job = session.cancel(session.load(self.fields().get("id", "")))
        self.site.cache.expire()
        return {"state": job.state}

    def _login(self) -> object:
        given = self.fields()
        token = self.site.logins.log_in(given.get("name", ""), given.get("password", ""))
        return {"token": token, "key": key_of(token)}

    def _logout(self) -> object:
        self.site.logins.log_out(
            self.fields().get("key") or key_of(credential(self.request, "bearer"))
        )
        return {}


class Metrics(_Handler):
    async def get(self) -> None:
        await self.answer(self._read)
        if self.get_status() == _STATUSES[NotLoggedIn]:
            self.set_header("WWW-Authenticate", 'Basic realm="mlsched"')

    def _read(self) -> bytes:
        site = self.site
        if not self.is_local():
            site.logins.check_basic(self.request)
        return prometheus.exposition(site.own, site.cache.cached())
