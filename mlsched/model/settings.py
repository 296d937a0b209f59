"""The settings of a cluster: the keys of `config.toml` and of `--set`."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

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


#: What cards count as, by a part of their names.
GpuWeights = tuple[tuple[str, float], ...] | None


def _gpu_weights(value: object) -> GpuWeights:
    given = re.split("[,;]", "".join(value.split())) if isinstance(value, str) else value
    weight = values.between(0.01, 1000)
    return tuple((name, weight(each)) for name, each in values.pairs(given).items())


def _mail_url(value: object) -> str:
    if not re.fullmatch(r"mailtos?://[!-~]+", url := values.text(2000)(value)):
        raise ValueError("expected a mailto:// or mailtos:// URL, without spaces")
    return url


def _domain(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9-]+(\.[a-z0-9-]+)*", name := values.text(255)(value).lower()):
        raise ValueError("expected a domain such as example.org")
    return name


class Settings(Struct, frozen=True):
    """`make docs` copies each comment into the manual. The brackets say who reads the setting."""

    #: [scheduler] The scheduling policy.
    policy: Annotated[str, SettingKey("policy", values.text(64))] = "auto"
    #: [scheduler] A placement to use in place of the policy's own.
    placement: Annotated[str | None, SettingKey("placement", values.text(64))] = None
    #: [scheduler] Whether jobs are moved off overloaded and drained nodes, and to other GPUs.
    migration: Annotated[bool, SettingKey("migration", values.boolean)] = True
    #: [scheduler] What GPUs count as in shares, quotas and usage, as in `a100=4,t4=1`.
    gpu_weights: Annotated[GpuWeights, SettingKey("gpu_weights", _gpu_weights)] = None
    #: [scheduler] The length of a turn, under policies where jobs take turns.
    turn_seconds: Annotated[float, SettingKey("turn", values.positive_seconds)] = 3600.0
    #: [scheduler and node] How long contention must last before a node is overloaded.
    overload_after_seconds: Annotated[float, SettingKey("overload_after", values.seconds)] = 60.0
    #: [scheduler] The wait after which a reservation is kept. By default, an hour or more, by cost.
    reserve_after_seconds: Annotated[float | None, SettingKey("reserve_after", values.seconds)] = (
        None
    )
    #: [scheduler] How long a job runs before it can be preempted.
    min_run_seconds: Annotated[float, SettingKey("min_run", values.seconds)] = 10.0
    #: [scheduler] That minimum in multiples of the job's time to its first report, if longer.
    min_run_startups: Annotated[float, SettingKey("min_run_startups", _weight)] = 5.0
    #: [scheduler] The default of `--preemptible`.
    preemptible: Annotated[bool, SettingKey("preemptible", values.boolean)] = False
    #: [scheduler] The default of `--grace`.
    grace_seconds: Annotated[float, SettingKey("grace", values.seconds)] = 30.0
    #: [scheduler] How long a job does nothing before it is flagged as idle.
    idle_after_seconds: Annotated[float, SettingKey("idle_after", values.positive_seconds)] = 900.0
    #: [scheduler] The idle time after which a GPU job is suspended for waiting jobs. 0 means never.
    idle_timeout_seconds: Annotated[float, SettingKey("idle_timeout", values.seconds)] = 0.0
    #: [scheduler] The silence after which a node is unreachable.
    node_timeout_seconds: Annotated[float, SettingKey("node_timeout", values.positive_seconds)] = (
        20.0
    )
    #: [scheduler] The silence after which a node's restartable jobs are queued again.
    requeue_after_seconds: Annotated[
        float, SettingKey("requeue_after", values.positive_seconds)
    ] = 45.0
    #: [scheduler] How long the nodes of a distributed job may take to get ready.
    gang_timeout_seconds: Annotated[float, SettingKey("gang_timeout", values.positive_seconds)] = (
        20.0
    )
    #: [scheduler] The wait before a first retry. It doubles each time, up to 10 minutes.
    retry_delay_seconds: Annotated[float, SettingKey("retry_delay", values.seconds)] = 2.0
    #: [scheduler] The most unfinished jobs per user.
    queue_limit: Annotated[int, SettingKey("queue_limit", values.whole(1, 10**9))] = 200_000
    #: [scheduler] The space for each user's snapshots and environments.
    upload_limit_mib: Annotated[int, SettingKey("upload_limit", values.size_mib)] = 2048
    #: [scheduler] The space in Redis for finished jobs' logs and metrics.
    output_cache_mib: Annotated[int, SettingKey("output_cache", values.size_mib)] = 256
    #: [scheduler] How many finished jobs are kept.
    history_jobs: Annotated[int, SettingKey("history", values.whole(1, 10**9))] = 100_000
    #: [scheduler] The default of `--snapshot`.
    snapshot: Annotated[bool, SettingKey("snapshot", values.boolean)] = False
    #: [scheduler] The largest snapshot, before compression.
    snapshot_limit_mib: Annotated[int, SettingKey("snapshot_limit", values.size_mib)] = 100
    #: [scheduler] The default of `--node-env`.
    node_env: Annotated[bool, SettingKey("node_env", values.boolean)] = False

    #: [scheduler] The weight of learning progress in a priority, against the other terms.
    alpha: Annotated[float, SettingKey("mlf.alpha", values.between(0, 1))] = 0.3
    #: [scheduler] The weight of a near deadline.
    deadline_weight: Annotated[float, SettingKey("mlf.deadline_weight", _weight)] = 0.3
    #: [scheduler] The weight of having little work left.
    remaining_weight: Annotated[float, SettingKey("mlf.remaining_weight", _weight)] = 0.3
    #: [scheduler] The weight of time in the queue.
    waiting_weight: Annotated[float, SettingKey("mlf.waiting_weight", _weight)] = 0.35
    #: [scheduler] The weight of a task's children in a graph of tasks.
    gamma: Annotated[float, SettingKey("mlf.gamma", values.between(0, 1))] = 0.8
    #: [scheduler] The weight of traffic in the placement `ideal-point`.
    traffic_weight: Annotated[float, SettingKey("mlf.traffic_weight", _weight)] = 1.0
    #: [scheduler] The GPU times at which a job drops to the next queue.
    thresholds: Annotated[tuple[float, ...], SettingKey("tiresias.thresholds", _thresholds)] = (
        3600.0,
        4 * 3600.0,
        16 * 3600.0,
        64 * 3600.0,
        256 * 3600.0,
    )
    #: [scheduler] A job preempts those whose priority is lower by the logarithm of this.
    preempt_margin: Annotated[float, SettingKey("auto.preempt_margin", values.between(1, 1000))] = (
        1.5
    )
    #: [scheduler] How long a job waits for each hour by which it would delay its owner's others.
    patience: Annotated[float, SettingKey("auto.patience", _weight)] = 1.0
    #: [scheduler] The power of a job's GPUs in its work. Above 1, large jobs yield more.
    size_power: Annotated[float, SettingKey("auto.size_power", values.between(0, 3))] = 1.25
    #: [scheduler] The gap in submission at which another job counts half in predicting a length.
    recall_seconds: Annotated[float, SettingKey("auto.recall", values.positive_seconds)] = 3600.0
    #: [scheduler] The wait after which the oldest jobs go before all their owner's younger ones.
    long_wait_seconds: Annotated[float, SettingKey("auto.long_wait", values.positive_seconds)] = (
        30 * 86400.0
    )
    #: [scheduler] How fast fair-share usage fades. 0 turns fair share off.
    half_life_seconds: Annotated[float, SettingKey("auto.half_life", values.seconds)] = 7 * 86400.0

    #: [scheduler] The age at which a cache profile is measured again.
    profile_age_seconds: Annotated[
        float, SettingKey("profile.max_age", values.positive_seconds)
    ] = 30 * 86400.0
    #: [node] The length of one sample of a cache profile.
    profile_window_seconds: Annotated[
        float, SettingKey("profile.window", values.positive_seconds)
    ] = 5.0
    #: [node] The size that each cache domain can move in a second. By default it is measured.
    bandwidth_mib: Annotated[int | None, SettingKey("memory_bandwidth", values.size_mib)] = None
    #: [node] `false` books cache ways without enforcing them.
    resctrl: Annotated[bool, SettingKey("resctrl", values.boolean)] = True

    #: [scheduler] The pause between retrainings of the policy. 0 means never.
    learn_every_seconds: Annotated[float, SettingKey("learn.every", values.seconds)] = 0.0
    #: [scheduler] The policy to retrain. By default, the one in use if it can be, or else `mlf-rl`.
    learn_policy: Annotated[
        str | None, SettingKey("learn.policy", values.choice("auto", "mlf-rl", "mlfs", "dl2"))
    ] = None
    #: [scheduler] The iterations of one retraining.
    learn_iterations: Annotated[int, SettingKey("learn.iterations", values.whole(1, 10**5))] = 30
    #: [scheduler] A Python on the nodes that has `mlsched[all]`. By default, the scheduler's own.
    learn_python: Annotated[str | None, SettingKey("learn.python", values.text(4096))] = None

    #: [node] The folder for checkpoints and snapshots. By default, `jobs` in the home.
    storage: Annotated[str | None, SettingKey("storage", values.text(4096))] = None
    #: [node] The address at which ranks on other nodes reach this one.
    address: Annotated[str | None, SettingKey("address", values.text(255))] = None
    #: [node] The log kept per task. The middle of a longer one is dropped.
    log_limit_mib: Annotated[int, SettingKey("log_limit", values.size_mib)] = 64
    #: [node] The space for finished tasks' logs and metrics. Each counts as at least 100K.
    node_log_limit_mib: Annotated[int, SettingKey("node_log_limit", values.size_mib)] = 10 * 1024
    #: [node] Where a root node without `storage` puts the folders of other accounts' jobs.
    spool: Annotated[str, SettingKey("spool", values.text(4096))] = "/var/lib/mlsched-jobs"
    #: [node] Take only this user's jobs, as `--owner` does.
    owner: Annotated[str | None, SettingKey("owner", values.text(64))] = None
    #: [node] If not root, run everyone's jobs as this account, as `--trust-all` does.
    trust_all: Annotated[bool, SettingKey("trust_all", values.boolean)] = False
    #: [node] `false` makes no cgroups: jobs are only pinned, and `--mem` is polled.
    cgroups: Annotated[bool, SettingKey("cgroups", values.boolean)] = True
    #: [node] The GPU memory from which an outside process keeps jobs off its GPU.
    foreign_gpu_mem_mib: Annotated[int, SettingKey("foreign_gpu_mem", values.size_mib)] = 600
    #: [`up`] Flower's port. If it is taken, a free one is used, and `info` gives the URL.
    flower_port: Annotated[int, SettingKey("flower.port", values.whole(1, 65535))] = 5555
    #: [`up`] The dashboard's port, with the same fallback.
    web_port: Annotated[int, SettingKey("web.port", values.whole(1, 65535))] = 8470
    #: [scheduler] The hosts that webhooks may call, as in `*.example.org,10.0.0.5`.
    webhook_hosts: Annotated[str, SettingKey("webhook.hosts", values.text(4096))] = "*"
    #: [scheduler] The server that sends e-mail, as in `mailtos://USER:PASSWORD@smtp.example.org`.
    mail_url: Annotated[str | None, SettingKey("mail.url", _mail_url)] = None
    #: [scheduler] Owners of idle jobs get an e-mail to their account's name at this domain.
    mail_domain: Annotated[str | None, SettingKey("mail.domain", _domain)] = None
    #: [`up`] Your own certificate for `--listen`.
    tls_cert: Annotated[str | None, SettingKey("tls.cert", values.text(4096))] = None
    #: [`up`] That certificate's key.
    tls_key: Annotated[str | None, SettingKey("tls.key", values.text(4096))] = None
    #: [`up`] The path of the authority's file on clients, to put in the printed URLs.
    tls_ca: Annotated[str | None, SettingKey("tls.ca", values.text(4096))] = None

    @property
    def public(self) -> "Settings":
        """The settings as every user may read them."""
        return replace(self, mail_url=self.mail_url and "hidden")

    @property
    def least_wait_seconds(self) -> float:
        """The wait after which a reservation is kept against other users' jobs."""
        return 3600.0 if self.reserve_after_seconds is None else self.reserve_after_seconds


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
            shown = "" if key == "mail.url" else f" = {wording.excerpt(value)}"
            raise BadInput(f"{source}: {key}{shown}: {error}") from None
    return fields
