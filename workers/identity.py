"""Telling one home, or one storage, from another."""

import os
import uuid
from pathlib import Path


def identity(path: Path, mode: int = 0o600) -> str:
    """A random name that the first to ask gives a folder, and that everyone after reads."""
    if not path.exists():
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            draft.touch(mode)
            draft.write_text(uuid.uuid4().hex)
            try:
                os.link(draft, path)
            except FileExistsError:
                pass
            except OSError:  # a file system without hard links
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return path.read_text()
