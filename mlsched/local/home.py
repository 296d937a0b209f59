"""The folder that holds a local cluster, and how a command finds its cluster."""

import json
import os
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlsched.errors import BadInput, Unreachable
from mlsched.model import ids
from mlsched.model.settings import Settings
from mlsched.store import urls


def host_name() -> str:
    return ids.tidy_name(socket.gethostname().partition(".")[0])


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def find(cls) -> "Home":
        """One per host by default, since home folders are often shared over NFS."""
        if given := os.environ.get("MLSCHED_HOME"):
            return cls(Path(given).expanduser().absolute())
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return cls(Path(state, "mlsched", host_name()).absolute())

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.logs.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise BadInput(f"cannot use {self.path} as MLSCHED_HOME: {error.strerror}") from None

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def node_folder(self, name: str) -> Path:
        return self.path / "nodes" / name

    def storage(self, settings: Settings) -> Path:
        return self.path / Path(settings.storage or "jobs").expanduser()

    def read(self, name: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self.path / f"{name}.json").read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise Unreachable(f"cannot read {error.filename}: {error.strerror}") from None

    def write(self, name: str, content: dict[str, Any]) -> None:
        draft = self.path / f"{name}.json.new"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump({"format": 1, **content}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / f"{name}.json")

    def secret(self, name: str) -> str:
        """A random password that is made on first use."""
        if (stored := self.read(name)) is None:
            self.write(name, stored := {"password": secrets.token_hex(24)})
        return str(stored["password"])

    def remove(self, name: str) -> None:
        (self.path / f"{name}.json").unlink(missing_ok=True)


def read_password(path: str | Path) -> str:
    try:
        password = Path(path).read_text(encoding="utf-8-sig").strip()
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
    home, url = Home.find(), given_url(url)
    if url and (not url.startswith("unix:") or urls.credentials(url)[1]):
        return url
    # `info` shows the local socket without its password, and that should work as a URL too.
    local = (home.read("running") or {}).get("url")
    if local and url in (None, urls.public_url(local)):
        return str(local)
    if url:
        return url
    raise Unreachable(
        f"no cluster is running from {home.path}; start one with `mlsched up --detach`, "
        "or name one with MLSCHED_URL"
    )
