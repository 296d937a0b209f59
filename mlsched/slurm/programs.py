"""The small programs that stand under the names of Slurm's commands."""

import shlex
import sys

NAMES = ("sbatch", "srun", "salloc", "squeue", "sacct", "scancel", "sinfo", "scontrol")
MARK = "# Written by mlsched."
#: The files through which a batch script's launcher learns of its job, in the control folder.
SCRIPT_FILE, JOB_FILE = "slurm_script", "job.json"


def text(code: str, flags: str) -> str:
    """A Python program. No shell comes first, since `sh` would drop exported functions."""
    python = sys.executable
    is_plain = len(python) < 120 and len(python.split()) == 1
    start = python if is_plain else f"/usr/bin/env -S {shlex.quote(python)}"
    return f"#!{start} {flags}\n{MARK}\n{code}\n"


def front(name: str) -> list[str]:
    """The command itself. It ignores PYTHONPATH, on which a job has a smaller `mlsched`."""
    code = f"from mlsched.slurm.main import main; raise SystemExit(main({name!r}))"
    return [sys.executable, "-EP", "-c", code]


def command_text(name: str) -> str:
    return text(front(name)[-1], front(name)[1])
