"""Writing a file that holds a secret."""

import os
from pathlib import Path


def write_private(path: Path, text: str, owner: int | None = None) -> None:
    """It is whole or absent after a crash. Only root can give it to another `owner`."""
    draft = path.with_name(f"{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    if owner is not None and os.geteuid() == 0:
        os.chown(draft, owner, owner)
    draft.replace(path)
