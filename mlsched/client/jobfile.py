"""Job files: the options of `submit` and a `command`, in TOML or YAML."""

from pathlib import Path
from typing import Any

from mlsched.errors import BadInput
from mlsched.local.documents import read_document
from mlsched.model.options import parse_options

SUFFIXES = (".toml", ".yaml", ".yml")


def read_job_file(path: Path) -> tuple[object, dict[str, Any]]:
    """The file's command, if it has one, and its checked options."""
    options = read_document(path, is_yaml=path.suffix.lower() != ".toml")
    command = options.pop("command", None)
    try:
        parse_options(options)
    except BadInput as error:
        raise BadInput(f"{path}: {str(error).removeprefix('--')}") from None
    return command, options
