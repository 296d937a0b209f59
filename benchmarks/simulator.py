"""The simulator's time and memory on the Philly trace, found through MLSCHED_REFERENCE_DATA."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(trace: Path, cluster: str) -> float:
    command = [
        sys.executable,
        "-m",
        "mlsched",
        "simulate",
        str(trace),
        "--cluster",
        cluster,
        "--json",
    ]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.monotonic() - began
        assert status == 0
        assert child.stdout
        (result,) = json.load(child.stdout)
    print(
        f"{result['jobs']} jobs on {cluster}: {seconds:.1f} s, {usage.ru_maxrss >> 10} MiB; "
        f"mean wait {result['avg_wait']:.0f} s, {result['preemptions']} preemptions"
    )
    return seconds


def main() -> None:
    if not (data := os.environ.get("MLSCHED_REFERENCE_DATA")):
        sys.exit("skipped: MLSCHED_REFERENCE_DATA does not name the folder of reference data")
    philly = Path(data, "pollux/traces/philly.csv")
    header, *rows = philly.read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        tenth, earliest, large = (Path(folder, name) for name in ("tenth", "earliest", "large"))
        tenth.write_text("\n".join([header, *sorted(rows)[::10]]))
        earliest.write_text("\n".join([header, *sorted(rows)[: len(rows) // 10]]))
        # The paper's 550 nodes and 2,474 GPUs.
        nodes = [f"{gpus}000,262144,{gpus}" for gpus in [8] * 69 + [4] * 480 + [2]]
        large.write_text("\n".join(["cpu_milli,memory_mib,gpu", *nodes]))
        for cluster in (str(large), "100x4"):
            whole = measure(philly, cluster)
            for part in (earliest, tenth):
                print(f"  {whole / measure(part, cluster):.1f} times that of the {part.name}")


if __name__ == "__main__":
    main()
