"""The patterns in the names of output files, such as `%x-%j.out`."""

import re
from collections.abc import Mapping

#: Slurm's value for the array index of a job that is in no array.
_NO_INDEX = "4294967294"


def usual(is_array: bool) -> str:
    return "slurm-%A_%a.out" if is_array else "slurm-%j.out"


def fill(pattern: str, variables: Mapping[str, str], host: str) -> str:
    """`variables` are those of the script, or of the task."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    job, step = variables["SLURM_JOB_ID"], variables.get("SLURM_STEP_ID")
    meanings = {
        "%": "%",
        "j": job,
        "J": f"{job}.{step}" if step else job,
        "n": variables.get("SLURM_NODEID", "0"),
        "t": variables.get("SLURM_PROCID", "0"),
        "s": step or "batch",
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", _NO_INDEX),
        "x": variables["SLURM_JOB_NAME"].replace("/", "_"),
        "u": variables["SLURM_JOB_USER"],
        "N": host.partition(".")[0] or "%N",
    }

    def meaning(field: re.Match[str]) -> str:
        text = meanings.get(field[2], field[0])
        return text.zfill(min(10, int(field[1] or 0))) if text.isdigit() else text

    name = re.sub(r"%([0-9]{0,2})(.)", meaning, pattern)
    return "/dev/null" if name.lower() == "none" else name
