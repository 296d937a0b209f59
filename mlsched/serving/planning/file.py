"""Reading a plan file."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.model.wording import excerpt
from mlsched.serving.catalogue import MAX_SIZE, parse_source
from mlsched.serving.packing import MOST_KINDS, Demand, DeviceType, ProfilePoint
from mlsched.spec.documents import read_document

MAX_BYTES, MAX_MODELS, MAX_POINTS = 16 << 20, 5000, 1000
_Fields = Mapping[str, Callable[[Any], Any]]


def _name(value: object) -> str:
    return values.text(200)(value.strip() if isinstance(value, str) else value)


def _share(value: object) -> float:
    """Parse a percentage. Above 100 is allowed, and just never fits; 0 is raised slightly."""
    return max(1e-3, values.between(0, 1e6)(str(value).strip().removesuffix("%")))


_positive = values.between(1e-6, 1e9)
_FIGURES: _Fields = {"tflops": _positive, "bandwidth_gb_s": _positive, "memory": values.size_mib}
_DEVICE: _Fields = {
    "name": _name,
    "price": values.between(0, 1e9),
    "count": values.whole(0, 10**9),
    "interference": values.between(0, 1000),
    **_FIGURES,
}
_POINT: _Fields = {
    "device": _name,
    "batch": values.whole(1, MAX_SIZE),
    "latency_ms": _positive,
    "compute": _share,
    "memory": _share,
}
_MODEL: _Fields = {
    "name": _name,
    "rate": _positive,
    "slo_ms": _positive,
    "min_rate": _positive,
    "source": values.text(4096),
    "profile": lambda entries: entries,
}


class PlanFile(NamedTuple):
    devices: tuple[DeviceType, ...]
    #: A model that has only a source has an empty profile.
    models: tuple[Demand, ...]
    #: What the file says of each device's speed and size, by its name.
    figures: dict[str, dict[str, float]]


def _tables(
    given: object, where: str, fields: _Fields, needed: int, most: int
) -> list[dict[str, Any]]:
    """Parse an array of tables. The first `needed` of `fields` are required."""
    tables = [given] if isinstance(given, dict) else given
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise BadInput(
            f"{where}: expected one or more, each with {', '.join(list(fields)[:needed])}"
        )
    if len(tables) > most:
        raise BadInput(f"{where}: the limit is {most:,}")
    return [
        _table(table, f"{where} {excerpt(table.get('name', number))}", fields, needed)
        for number, table in enumerate(tables, start=1)
    ]


def _table(table: dict[str, Any], where: str, fields: _Fields, needed: int) -> dict[str, Any]:
    parsed = {}
    for spelling, value in table.items():
        if (key := spelling if spelling in fields else values.key_name(spelling)) not in fields:
            raise BadInput(f"{where}: unknown key {excerpt(key)}; {values.suggest(key, fields)}")
        if key in parsed:
            raise BadInput(f"{where}: {key} is given twice")
        try:
            parsed[key] = fields[key](value)
        except ValueError as error:
            raise BadInput(f"{where}: {key} = {excerpt(value)}: {error}") from None
    if missing := [key for key in list(fields)[:needed] if key not in parsed]:
        raise BadInput(f"{where}: {missing[0]} is missing")
    return parsed


def _check_distinct(names: Iterable[str], what: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise BadInput(f"{what} {excerpt(name)} is given twice")
        seen.add(name)


def _demand(table: dict[str, Any], devices: Mapping[str, str]) -> Demand:
    where, entries = f"[[model]] {excerpt(table['name'])}", table.pop("profile", None)
    if not (entries or "source" in table):
        raise BadInput(f"{where}: expected a source or a profile")
    if "source" in table:
        try:
            parse_source(table["source"])
        except BadInput as error:
            raise BadInput(f"{where}: {error}") from None
    points = _tables(entries, f"{where}, profile entry", _POINT, 5, MAX_POINTS) if entries else []
    for point in points:
        if not (device := devices.get(point["device"].lower())):
            hint = values.suggest(point["device"], devices.values())
            raise BadInput(f"{where}: no [[device]] is called {excerpt(point['device'])}; {hint}")
        point["device"] = device
    return Demand(**table, profile=tuple(ProfilePoint(**point) for point in points))


def read_plan_file(path: Path) -> PlanFile:
    kinds = ("device", "model")
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    document = read_document(path, is_yaml=is_yaml, max_bytes=MAX_BYTES)
    try:
        if unknown := next((key for key in document if key not in kinds), None):
            raise BadInput(f"unknown key {excerpt(unknown)}; {values.suggest(unknown, kinds)}")
        devices = _tables(document.get("device"), "[[device]]", _DEVICE, 2, MOST_KINDS)
        models = _tables(document.get("model"), "[[model]]", _MODEL, 3, MAX_MODELS)
        _check_distinct((device["name"].lower() for device in devices), "[[device]]")
        _check_distinct((model["name"] for model in models), "[[model]]")
        names = {device["name"].lower(): device["name"] for device in devices}
        demands = tuple(_demand(model, names) for model in models)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    figures = {d["name"]: {key: d.pop(key) for key in _FIGURES if key in d} for d in devices}
    return PlanFile(tuple(DeviceType(**device) for device in devices), demands, figures)
