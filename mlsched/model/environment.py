"""A job's variables. They are stored apart from its public record, and never displayed."""

import json
import re
import resource
from collections.abc import Mapping
from typing import NamedTuple

#: What describes the submitter's own process, cluster or credentials, and would mislead a job.
_NOT_INHERITED = re.compile(
    r"MLSCHED_(?!(HOME|HOOKS|SAVE_EVERY)$).*|(CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    r"|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|(CROSS_RANK|CROSS_SIZE|LOCAL_SIZE)"
    r"|ROLE_NAME|MASTER_(ADDR|PORT)|TF_CONFIG"
    r"|(PET|TORCHELASTIC|SLURMD?|OMPI_COMM_WORLD|PMI|PMIX)_.*|GOMP_CPU_AFFINITY|OLDPWD|_"
    r"|BASH_FUNC_command_not_found_handle%%"
)

#: The shared secret of a launcher's tasks, or of a plan's jobs. The client generates it.
SECRET_VARIABLE = "MLSCHED_LAUNCHER_SECRET"
#: Carries the text of a batch script. The script's driver removes it.
SCRIPT_VARIABLE = "MLSCHED_SCRIPT"
#: The resource limits that carry over to a job.
LIMITS = ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "stack")


def own_limits() -> dict[str, tuple[int, int]]:
    """This process's soft and hard limits."""
    return {n: resource.getrlimit(getattr(resource, f"RLIMIT_{n.upper()}")) for n in LIMITS}


def inheritable(variables: Mapping[str, str]) -> dict[str, str]:
    threads = variables.get("MLSCHED_THREADS")  # set if the submitter is itself a job
    return {
        name: value
        for name, value in variables.items()
        if not (_NOT_INHERITED.fullmatch(name) or (value == threads and name.endswith("_THREADS")))
    }


class Environment(NamedTuple):
    inherited: dict[str, str]
    #: From `--env`.
    explicit: dict[str, str]
    umask: int | None = None
    #: The submitter's soft limits, by the names in `LIMITS`. -1 is no limit.
    limits: Mapping[str, int] = {}

    def encode(self) -> bytes:
        # The standard library's JSON, unlike msgspec's, carries values that are not valid UTF-8.
        return json.dumps(self._asdict(), sort_keys=True).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Environment":
        """Raises ValueError if the data is not an environment."""
        try:
            stored = json.loads(data)
            inherited, explicit = (
                {str(k): str(v) for k, v in stored[part].items()} for part in cls._fields[:2]
            )
            umask = stored.get("umask")
            limits = {
                k: max(-1, int(v)) for k, v in stored.get("limits", {}).items() if k in LIMITS
            }
            return cls(inherited, explicit, None if umask is None else umask & 0o777, limits)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise ValueError("the job's stored environment is missing or damaged") from None
