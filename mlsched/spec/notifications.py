"""Where a job's notifications may go: an HTTP endpoint, a chat service or an e-mail address."""

import re

from mlsched.model import values

#: The services of Apprise that only send over the network. Others write files or run programs.
SCHEMES = (
    *("discord", "gchat", "gotify", "gotifys", "json", "jsons", "mailto", "mailtos", "matrix"),
    *("matrixs", "mmost", "mmosts", "ntfy", "ntfys", "pover", "rocket", "rockets", "slack"),
    *("tgram", "workflows", "zulip"),
)
#: The parameters of their URLs that name no file on the scheduler's machine.
_PARAMETERS = (
    *("auth", "bcc", "botname", "cc", "channel", "from", "mode", "name", "pass", "priority"),
    *("reply", "smtp", "tags", "thread", "to", "token", "topic", "user", "verify"),
)
_ADDRESS = r"(?ia)(?:mailto:)?([\w.+-]{1,64}@[a-z0-9-]+(\.[a-z0-9-]+)*)"


def address_in(target: str) -> str | None:
    """The e-mail address, if the target is one."""
    return found[1] if (found := re.fullmatch(_ADDRESS, target)) else None


def is_http(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def parse_target(value: object) -> str:
    if address_in(url := values.text(2000)(value).strip()):
        return url
    form = re.fullmatch(r"([a-z]+)://[!-.0-~][!-~]*", url, re.I)
    if not (form and (is_http(url) or form[1].lower() in SCHEMES)):
        raise ValueError(
            "expected an e-mail address, or an http:// or https:// URL, in ASCII and without "
            f"spaces; or a URL of Apprise's for {', '.join(SCHEMES)}"
        )
    if is_http(url):
        _check_port(url)
    elif any(
        pair and pair.partition("=")[0].lower() not in _PARAMETERS
        for pair in re.split("[?&;]", url.partition("?")[2])
    ):
        raise ValueError(f"such a URL may have only the parameters {', '.join(_PARAMETERS)}")
    return url


def _check_port(url: str) -> None:
    from urllib.parse import urlsplit  # slow to import

    try:
        _ = urlsplit(url).port
    except ValueError:  # whose message may quote a password
        raise ValueError("the URL's host or port is not valid") from None
