"""Settings from `config.toml` and `--set`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlsched.errors import BadInput
from mlsched.local.home import Home
from mlsched.model import wording
from mlsched.model.settings import Settings, parse_settings
from mlsched.registry import PLACEMENTS, POLICIES, known_name
from mlsched.spec.documents import read_document


def _flatten(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise BadInput(f"--set {wording.excerpt(override)}: expected KEY=VALUE")
        fields |= parse_settings({key: value}, "--set")
    return fields


def load_settings(home: Home, overrides: Sequence[str]) -> Settings:
    fields = {}
    if home.config.exists():
        fields = parse_settings(dict(_flatten(read_document(home.config))), str(home.config))
    fields |= parse_overrides(overrides)
    for key, known in ("policy", POLICIES), ("placement", PLACEMENTS):
        if key in fields:
            fields[key] = known_name(fields[key], known, key)
    return Settings(**fields)
