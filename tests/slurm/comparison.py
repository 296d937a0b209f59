"""The shell scripts that go to both Slurm and mlsched, and what is compared of their results.

Each case in `cases/` begins with `### NAME`, and runs in an empty folder after `prelude.sh`. Its
output and exit status are compared, without ids, times and the folder's path.
"""

import json
import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
RECORDED = HERE / "recorded.json"
#: Both clusters count from here, so that ids have one width and are easy to find.
FIRST_ID = 7001
#: The cases of this file look at the whole cluster, so nothing else may run meanwhile.
ALONE = "cluster"
_VOLATILE = {
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d": "YYYY-MM-DDTHH:MM:SS",
    r"(?<![0-9])(0*)7[0-9]{3}(?![0-9])": r"\g<1>7xxx",
}


def cases():
    found = {}
    for path in sorted(HERE.glob("cases/*.sh")):
        _, *parts = re.split(r"^### (.*)\n", path.read_text(), flags=re.M)
        found |= {
            f"{path.stem}/{name}": text for name, text in zip(parts[::2], parts[1::2], strict=True)
        }
    return found


def outcome(script, folder, variables):
    """Run a case. Returns what is compared, and its stderr."""
    plain = {"PATH": os.defpath, "HOME": str(folder), "USER": "root", "LANG": "C.UTF-8"}
    done = subprocess.run(
        ["bash", "-c", (HERE / "prelude.sh").read_text() + script],
        cwd=folder,
        env=plain | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=400,
    )
    text = done.stdout.replace(str(folder), "FOLDER")
    for pattern, stand_in in _VOLATILE.items():
        text = re.sub(pattern, stand_in, text)
    return {"status": done.returncode, "output": text.splitlines()}, done.stderr


def recorded():
    return json.loads(RECORDED.read_text())
