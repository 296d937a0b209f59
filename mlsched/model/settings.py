"""The settings of a cluster: the keys of `config.toml` and of `--set`."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Struct

from mlsched.errors import BadInput
from mlsched.model import values, wording


class SettingKey(NamedTuple):
    key: str
    parse: Callable[[object], object]


_weight = values.between(0, 100)


def _thresholds(value: object) -> tuple[float, ...]:
    parts = value if isinstance(value, list | tuple) else re.split(r"[,/;]", str(value).strip("[]"))
    parsed = tuple(map(values.positive_seconds, parts))
    if not 0 < len(parsed) <= 20 or sorted(set(parsed)) != list(parsed):
        raise ValueError("expected up to 20 rising GPU times, as in 1h,10h")
    return parsed


class Settings(Struct, frozen=True):
    policy: Annotated[str, SettingKey("policy", values.text(64))] = "auto"
    placement: Annotated[str | None, SettingKey("placement", values.text(64))] = None
    migration: Annotated[bool, SettingKey("migration", values.boolean)] = True
    turn_seconds: Annotated[float, SettingKey("turn", values.positive_seconds)] = 3600.0
    overload_after_seconds: Annotated[float, SettingKey("overload_after", values.seconds)] = 60.0
    reserve_after_seconds: Annotated[float, SettingKey("reserve_after", values.seconds)] = 3600.0
    min_run_seconds: Annotated[float, SettingKey("min_run", values.seconds)] = 10.0
    min_run_startups: Annotated[float, SettingKey("min_run_startups", _weight)] = 5.0
    grace_seconds: Annotated[float, SettingKey("grace", values.seconds)] = 30.0
    node_timeout_seconds: Annotated[float, SettingKey("node_timeout", values.positive_seconds)] = (
        20.0
    )
    requeue_after_seconds: Annotated[
        float, SettingKey("requeue_after", values.positive_seconds)
    ] = 45.0
    gang_timeout_seconds: Annotated[float, SettingKey("gang_timeout", values.positive_seconds)] = (
        20.0
    )
    retry_delay_seconds: Annotated[float, SettingKey("retry_delay", values.seconds)] = 2.0
    queue_limit: Annotated[int, SettingKey("queue_limit", values.whole(1, 10**9))] = 200_000
    upload_limit_mib: Annotated[int, SettingKey("upload_limit", values.size_mib)] = 2048
    output_cache_mib: Annotated[int, SettingKey("output_cache", values.size_mib)] = 256
    history_jobs: Annotated[int, SettingKey("history", values.whole(1, 10**9))] = 100_000
    snapshot: Annotated[bool, SettingKey("snapshot", values.boolean)] = False
    snapshot_limit_mib: Annotated[int, SettingKey("snapshot_limit", values.size_mib)] = 100
    node_env: Annotated[bool, SettingKey("node_env", values.boolean)] = False

    alpha: Annotated[float, SettingKey("mlf.alpha", values.between(0, 1))] = 0.3
    deadline_weight: Annotated[float, SettingKey("mlf.deadline_weight", _weight)] = 0.3
    remaining_weight: Annotated[float, SettingKey("mlf.remaining_weight", _weight)] = 0.3
    waiting_weight: Annotated[float, SettingKey("mlf.waiting_weight", _weight)] = 0.35
    gamma: Annotated[float, SettingKey("mlf.gamma", values.between(0, 1))] = 0.8
    traffic_weight: Annotated[float, SettingKey("mlf.traffic_weight", _weight)] = 1.0
    thresholds: Annotated[tuple[float, ...], SettingKey("tiresias.thresholds", _thresholds)] = (
        3600.0,
        4 * 3600.0,
        16 * 3600.0,
        64 * 3600.0,
        256 * 3600.0,
    )
    preempt_margin: Annotated[float, SettingKey("auto.preempt_margin", values.between(1, 1000))] = (
        1.5
    )
    long_wait_seconds: Annotated[float, SettingKey("auto.long_wait", values.positive_seconds)] = (
        30 * 86400.0
    )
    half_life_seconds: Annotated[float, SettingKey("auto.half_life", values.seconds)] = 7 * 86400.0

    profile_age_seconds: Annotated[
        float, SettingKey("profile.max_age", values.positive_seconds)
    ] = 30 * 86400.0
    profile_window_seconds: Annotated[
        float, SettingKey("profile.window", values.positive_seconds)
    ] = 5.0
    bandwidth_mib: Annotated[int | None, SettingKey("memory_bandwidth", values.size_mib)] = None
    resctrl: Annotated[bool, SettingKey("resctrl", values.boolean)] = True

    learn_every_seconds: Annotated[float, SettingKey("learn.every", values.seconds)] = 0.0
    learn_policy: Annotated[
        str, SettingKey("learn.policy", values.choice("mlf-rl", "mlfs", "dl2"))
    ] = "mlf-rl"
    learn_iterations: Annotated[int, SettingKey("learn.iterations", values.whole(1, 10**5))] = 30
    learn_python: Annotated[str | None, SettingKey("learn.python", values.text(4096))] = None

    storage: Annotated[str | None, SettingKey("storage", values.text(4096))] = None
    address: Annotated[str | None, SettingKey("address", values.text(255))] = None
    log_limit_mib: Annotated[int, SettingKey("log_limit", values.size_mib)] = 64
    node_log_limit_mib: Annotated[int, SettingKey("node_log_limit", values.size_mib)] = 10 * 1024
    spool: Annotated[str, SettingKey("spool", values.text(4096))] = "/var/lib/mlsched-jobs"
    owner: Annotated[str | None, SettingKey("owner", values.text(64))] = None
    trust_all: Annotated[bool, SettingKey("trust_all", values.boolean)] = False
    cgroups: Annotated[bool, SettingKey("cgroups", values.boolean)] = True
    foreign_gpu_mem_mib: Annotated[int, SettingKey("foreign_gpu_mem", values.size_mib)] = 600
    flower_port: Annotated[int, SettingKey("flower.port", values.whole(1, 65535))] = 5555
    web_port: Annotated[int, SettingKey("web.port", values.whole(1, 65535))] = 8470
    webhook_hosts: Annotated[str, SettingKey("webhook.hosts", values.text(4096))] = "*"
    tls_cert: Annotated[str | None, SettingKey("tls.cert", values.text(4096))] = None
    tls_key: Annotated[str | None, SettingKey("tls.key", values.text(4096))] = None
    tls_ca: Annotated[str | None, SettingKey("tls.ca", values.text(4096))] = None


#: Each key's field and parser.
KEYS: dict[str, tuple[str, Callable[[object], object]]] = {
    hint.__metadata__[0].key: (field, hint.__metadata__[0].parse)
    for field, hint in Settings.__annotations__.items()
}


def parse_settings(given: Mapping[str, object], source: str) -> dict[str, Any]:
    """Fields of `Settings` from keys and values. `source` says where those came from."""
    fields = {}
    for spelling, value in given.items():
        if (key := values.key_name(spelling)) not in KEYS:
            raise BadInput(
                f"{source}: unknown setting {wording.excerpt(key)}; {values.suggest(key, KEYS)}"
            )
        field, parse = KEYS[key]
        try:
            fields[field] = parse(value)
        except ValueError as error:
            raise BadInput(f"{source}: {key} = {wording.excerpt(value)}: {error}") from None
    return fields
