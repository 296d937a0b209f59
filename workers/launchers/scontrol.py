"""`scontrol` in a batch script, which nearly always wants only the names of its nodes."""

import os
import sys


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["show"] and "".join(arguments[1:2]).startswith("hostname"):
        listed = arguments[2] if len(arguments) > 2 else os.environ["SLURM_JOB_NODELIST"]
        print(listed.replace(",", "\n"), flush=True)
        return 0
    print(f"mlsched: ignored: scontrol {' '.join(arguments)}", file=sys.stderr, flush=True)
    # Scripts call `show job` only to log it. Any other command should have an effect, so it fails.
    return int(arguments[:1] != ["show"])
