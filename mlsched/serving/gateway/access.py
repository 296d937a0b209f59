"""Who may call a service."""

import hmac
import re
from typing import Any

from mlsched.local.peers import is_trusted_account
from mlsched.model.addresses import is_loopback
from mlsched.serving.protocol import Refusal
from mlsched.serving.service import TOKEN_VARIABLE


def check_token(authorization: bytes, token: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if not (scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token)):
        raise Refusal(401, "this service needs its token, as `Authorization: Bearer TOKEN`")


def check_account(host: str, client: Any, server: Any) -> None:
    """Admit only the owner's account. The Host check keeps out web pages in the owner's browser."""
    is_local = is_loopback(re.sub(r":\d+$", "", host).strip("[]"))
    if not (is_local and client and is_trusted_account(client, server)):
        raise Refusal(
            401,
            "this service answers only its own Unix account, on loopback; "
            f"to let others in, start it with {TOKEN_VARIABLE} set",
        )
