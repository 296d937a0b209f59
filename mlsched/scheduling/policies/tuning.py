"""The settings of `auto` that training may change, and the file that holds them."""

import tomllib

from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model.settings import KEYS, Settings, parse_settings

#: The values that training tries. Settings that weigh urgency or fairness are people's to choose.
CHOICES = {
    "auto.size_power": (1.0, 1.25, 1.6),
    "auto.patience": (0.25, 1.0, 4.0),
    "auto.recall": (600.0, 3600.0, 86400.0),
    "auto.preempt_margin": (1.1, 1.5, 3.0),
}
_DEFAULTS = Settings()

#: Values by the keys of settings.
Tuning = dict[str, float]


def parse(data: bytes, source: str) -> Tuning:
    try:
        table = tomllib.loads(data.decode("utf-8-sig"))
    except ValueError:
        raise BadInput(f"{source} is not a file from `mlsched policy train auto`") from None
    given = table.pop("auto") if isinstance(table.get("auto"), dict) else {}
    given = table | {f"auto.{name}": value for name, value in given.items()}
    if unknown := given.keys() - CHOICES.keys():
        raise BadInput(f"{source}: {min(unknown)[:100]} is not one of {', '.join(CHOICES)}")
    fields = parse_settings(given, source)
    return {key: fields[KEYS[key][0]] for key in given}


def dump(tuning: Tuning) -> bytes:
    lines = (f"{key} = {value:g}\n" for key, value in tuning.items())
    return "".join(["# The settings of auto that differ from its defaults.\n", *lines]).encode()


def describe(tuning: Tuning) -> str:
    return " ".join(f"{key}={value:g}" for key, value in tuning.items())


def is_free(key: str, settings: Settings) -> bool:
    """Whether the setting is at its default. One that an admin has chosen is never tuned."""
    return bool(getattr(settings, KEYS[key][0]) == getattr(_DEFAULTS, KEYS[key][0]))


def apply(tuning: Tuning, settings: Settings) -> Settings:
    return replace(settings, **{KEYS[k][0]: v for k, v in tuning.items() if is_free(k, settings)})
