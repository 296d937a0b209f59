"""Reading the files that users supply: job files, plans, settings and model weights."""

import re
import tomllib
from pathlib import Path
from typing import Any

from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.spec.options import parse_options

MAX_BYTES = 1024 * 1024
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


def read_document(
    path: Path, *, is_yaml: bool = False, max_bytes: int = MAX_BYTES
) -> dict[str, Any]:
    """The file's top-level table, with its keys folded to one spelling."""
    text = read_text(path, max_bytes)
    try:
        content = _parse_yaml(text) if is_yaml else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not valid {'YAML' if is_yaml else 'TOML'}: {error}") from None
    if not isinstance(content, dict):
        raise BadInput(f"{path}: expected names and their values")
    folded: dict[str, Any] = {}
    for key, value in content.items():
        if (name := values.key_name(key)) in folded:
            raise BadInput(f"{path}: {name} is given twice")
        folded[name] = value
    return folded


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise BadInput(f"{path}: larger than the limit of {max_bytes >> 20}M")
    return decode(path, data)


def decode(path: Path, data: bytes) -> str:
    """Decode a file's bytes as UTF-8, and normalise its line endings."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def _parse_yaml(text: str) -> object:
    import yaml

    class Loader(yaml.BaseLoader):
        """Leaves every value as text, so that `no` and `1:30` reach their parsers as written."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            names = [key.value for key, _ in node.value]
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise ValueError(f"{twice} is given twice")
            return super().construct_mapping(node, deep)

        def construct_scalar(self, node: Any) -> Any:
            is_null = node.style is None and node.value in ("null", "~")
            return None if is_null else super().construct_scalar(node)

        def compose_node(self, parent: Any, index: Any) -> Any:
            if self.check_event(yaml.AliasEvent):
                raise ValueError("aliases (*name) are not supported")
            return super().compose_node(parent, index)

    try:
        return yaml.load(text, Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(
            f"{', '.join(filter(None, (error.context, error.problem)))}{line}"
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def read_model(path: Path) -> bytes:
    """Read the weights file of a learned policy."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the model {path}: {error.strerror}") from None
    if not data:
        raise BadInput(f"the model {path} is empty")
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is no model of mlsched: it is larger than {MAX_BYTES >> 20}M")
    return data
