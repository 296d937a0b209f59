"""Admitting a server's callers, programs and browsers alike."""

import hmac

from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from mlsched.serving.gateway import access
from mlsched.serving.protocol import Refusal
from mlsched.serving.servers.forwarding import end_to_end

#: A browser gives the token once as this parameter, and then in a cookie that starts with it.
TOKEN_NAME = "mlsched_token"


def _same(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="surrogateescape"), token.encode())


def _check_origin(request: web.BaseRequest) -> None:
    """A browser adds its cookie, or its account, to what any web page makes it send."""
    origin = request.headers.get("Origin")
    if origin and origin.partition("://")[2].lower() != request.host.lower():
        raise Refusal(403, "a page of another site may call this service only with its token")


class Callers:
    def __init__(self, token: str, port: int) -> None:
        # Browsers share cookies between the ports of a host.
        self._token, self._cookie = token, f"{TOKEN_NAME}_{port}"
        self._pass = hmac.digest(token.encode(), b"cookie", "sha256").hex()

    def sign_in(self, request: web.BaseRequest) -> web.Response | None:
        """If the URL has the token: a redirect to the same URL without it, which sets a cookie."""
        if not (self._token and _same(request.query.get(TOKEN_NAME, ""), self._token)):
            return None
        query = [(name, value) for name, value in request.query.items() if name != TOKEN_NAME]
        path = URL("/" + request.rel_url.raw_path.lstrip("/\\"), encoded=True)
        response = web.Response(status=303, headers={"Location": str(path.with_query(query))})
        response.set_cookie(
            self._cookie, self._pass, httponly=True, samesite="Lax", secure=request.secure
        )
        return response

    def admit(self, request: web.BaseRequest) -> CIMultiDict[str]:
        """Return the headers to pass on, which hold none of the service's secrets."""
        headers, transport = end_to_end(request.headers), request.transport
        if not self._token:
            ends = (transport and transport.get_extra_info(end) for end in ("peername", "sockname"))
            access.check_account(request.host, *(end and end[:2] for end in ends))
            _check_origin(request)
        elif _same(request.cookies.get(self._cookie, ""), self._pass):
            _check_origin(request)
        else:
            given = headers.pop("Authorization", "").encode(errors="surrogateescape")
            access.check_token(given, self._token.encode())
        cookies = (
            each.strip() for line in headers.popall("Cookie", []) for each in line.split(";")
        )
        if theirs := [each for each in cookies if not each.startswith(TOKEN_NAME)]:
            headers["Cookie"] = "; ".join(theirs)
        headers["X-Forwarded-For"], headers["X-Forwarded-Host"] = request.remote or "", request.host
        headers["X-Forwarded-Proto"] = request.scheme
        return headers
