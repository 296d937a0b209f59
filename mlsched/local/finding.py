"""How a command finds its cluster. Every command pays for this, so it does without `pathlib`."""

import os
import socket
from typing import Any

import msgspec

from mlsched.errors import BadInput, Unreachable
from mlsched.model import ids, urls


def host_name() -> str:
    return ids.tidy_name(socket.gethostname().partition(".")[0])


def home_folder() -> str:
    """Return the home's path. The default is per host, since $HOME is often shared over NFS."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    folder = os.environ.get("MLSCHED_HOME") or os.path.join(state, "mlsched", host_name())
    folder = os.path.expanduser(folder)
    return folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)


def read_note(home: str, name: str) -> dict[str, Any] | None:
    try:
        with open(os.path.join(home, f"{name}.json"), "rb") as file:
            return msgspec.json.decode(file.read(), type=dict[str, Any])
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        raise Unreachable(f"cannot read {error.filename}: {error.strerror}") from None


def read_password(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            password = file.read().strip()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot read a password from {path}: {error}") from None
    if not password:
        raise BadInput(f"the password file {path} is empty")
    return password


def given_url(url: str | None) -> str | None:
    """`url`, or else MLSCHED_URL, with the password from MLSCHED_PASSWORD_FILE if that is set."""
    if not (url := url or os.environ.get("MLSCHED_URL")):
        return None
    user, password = urls.credentials(url)
    if (path := os.environ.get("MLSCHED_PASSWORD_FILE")) and not password:
        return urls.with_credentials(url, user, read_password(path))
    return url


def find_url(url: str | None) -> str:
    home, url = home_folder(), given_url(url)
    if url and (not url.startswith("unix:") or urls.credentials(url)[1]):
        return url
    # `info` shows the local socket without its password, and that should work as a URL too.
    local = (read_note(home, "running") or {}).get("url")
    if local and url in (None, urls.public_url(local)):
        return str(local)
    if url:
        return url
    raise Unreachable(
        f"no cluster is running from {home}; start one with `mlsched up --detach`, "
        "or name one with MLSCHED_URL"
    )
