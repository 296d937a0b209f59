"""The job of the chaos benchmark. It leaves evidence that owes nothing to the scheduler's records.

It locks one file for each core and GPU that it was given, out of as many as its node has. A lock
that is taken means that the node is overbooked. A detached child keeps the locks, so a process
that outlives its job shows the same way. A lock for each attempt shows two that overlap.
"""

import fcntl
import glob
import os
import re
import sys
import time

folder, name, cores, node_cores, seconds = sys.argv[1:]
node, gpu = os.environ["MLSCHED_NODE"], os.environ["CUDA_VISIBLE_DEVICES"]


def record(what: str) -> None:
    with open(f"{folder}/evidence", "a") as file:
        file.write(f"{name} {what} {time.time()}\n")


def take(device: str) -> bool:
    try:
        fcntl.flock(
            os.open(f"{folder}/{device}", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
    except BlockingIOError:
        return False
    return True


rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
record(f"start{rank or ''}")
record(f"size={workers}")
attempt = f"{folder}/{name}.attempt{os.environ['MLSCHED_ATTEMPT']}"
fcntl.flock(os.open(attempt, os.O_CREAT | os.O_RDWR), fcntl.LOCK_SH)
# Any process of another attempt would show in the kernel's table of locks.
others = {
    os.stat(path).st_ino for path in glob.glob(f"{folder}/{name}.attempt*") if path != attempt
}
with open("/proc/locks") as locks:
    if others & set(map(int, re.findall(r"FLOCK .*:(\d+) ", locks.read()))):
        record("overlap")
held = 0
for core in range(int(node_cores)):
    held += held < int(cores) and take(f"{node}-core-{core}")
if held < int(cores) or (gpu and not take(f"{node}-gpu-{gpu}")):
    record("overbooked")
if os.fork() == 0:
    os.setsid()
    time.sleep(3600)
if float(seconds) < 1.5:
    time.sleep(float(seconds))
else:
    # Work that is shared out, reported and resumed, so that the scheduler will resize the job.
    saved = f"{folder}/{name}.step"
    with (
        open(saved, "a") as steps,
        open(f"{os.environ['MLSCHED_CONTROL_DIR']}/reports", "w") as pipe,
    ):
        for step in range(os.path.getsize(saved), round(float(seconds) * 10)):
            time.sleep(0.1 / workers)
            print("." * (rank == 0), end="", file=steps, flush=True)
            print(f'{{"step": {step + 1}}}', file=pipe, flush=True)
record(f"end{rank or ''}")
os._exit(0)
