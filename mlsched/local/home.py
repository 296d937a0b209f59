"""The folder that holds a local cluster."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlsched.errors import BadInput
from mlsched.local.finding import home_folder, read_note
from mlsched.model.settings import Settings


class Home(NamedTuple):
    path: Path

    @classmethod
    def find(cls) -> "Home":
        return cls(Path(home_folder()))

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

    @property
    def manager_lock(self) -> Path:
        return self.path / "keeper.lock"

    def node_folder(self, name: str) -> Path:
        return self.path / "nodes" / name

    def storage(self, settings: Settings) -> Path:
        return self.path / Path(settings.storage or "jobs").expanduser()

    def read(self, name: str) -> dict[str, Any] | None:
        return read_note(str(self.path), name)

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_private(self.path / f"{name}.json", json.dumps({"format": 1, **content}))

    def secret(self, name: str) -> str:
        """A random password that is made on first use."""
        if (stored := self.read(name)) is None:
            self.write(name, stored := {"password": os.urandom(24).hex()})
        return str(stored["password"])

    def remove(self, name: str) -> None:
        (self.path / f"{name}.json").unlink(missing_ok=True)


def write_private(path: Path, text: str, owner: int | None = None) -> None:
    """Write a file atomically, with mode 600. `owner` applies only when run as root."""
    draft = path.with_name(f"{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    if owner is not None and os.geteuid() == 0:
        os.chown(draft, owner, owner)
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make the folder's entries survive a power cut. Not every file system can be asked to."""
    with suppress(OSError):
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
