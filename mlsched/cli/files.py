"""Writing a result to a file that the user names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from mlsched.errors import BadInput, MlschedError


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """The file changes only if the block succeeds. A path that cannot be written fails first."""
    in_place = path.exists() and not path.is_file()  # a pipe or a device
    draft = path if in_place else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        file = draft.open("w", encoding="utf-8", newline="")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        if not in_place:
            draft.replace(path)
    except OSError as error:
        raise MlschedError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if not in_place:
            draft.unlink(missing_ok=True)
