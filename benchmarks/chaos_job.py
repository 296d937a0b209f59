"""The job of the chaos benchmark. It leaves evidence that owes nothing to the scheduler's records.

It lists its cores and its GPU in a file that it keeps locked. Whenever it starts or wakes, it adds
up those of the jobs that are not frozen, to see if the node is overbooked. A detached child keeps
the lock, so a process that outlives its job shows too. A lock for each attempt shows an overlap.
"""

import fcntl
import glob
import os
import re
import signal
import sys
import time
from contextlib import suppress

folder, name, cores, node_cores, seconds = sys.argv[1:]
node, gpu = os.environ["MLSCHED_NODE"], os.environ["CUDA_VISIBLE_DEVICES"]


def record(what: str) -> None:
    with open(f"{folder}/evidence", "a") as file:
        file.write(f"{name} {what} {time.time()}\n")


def is_running(path: str) -> bool:
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return not any(map(is_frozen, file.read().split()))
    return False


def is_frozen(pid: str) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/status") as status:
        return "State:\tT" in status.read()
    return False


def is_overbooked() -> bool:
    held = [p.split("+")[1:3] for p in glob.glob(f"{folder}/{node}+*") if is_running(p)]
    gpus = [each for _, each in held if each]
    return sum(int(each) for each, _ in held) > int(node_cores) or len(set(gpus)) < len(gpus)


def check(*signalled: object) -> None:
    if signalled:
        time.sleep(0.3)  # a job that is woken only to be ended gets no further
        record("woken")
    # Jobs come and go while the files are read, so one look may count a job and its successor.
    if is_overbooked() and is_overbooked():
        record("overbooked")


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
with open(f"{folder}/{node}+{cores}+{gpu}+{name}.{os.getpid()}", "w") as listing:
    fcntl.flock(os.dup(listing.fileno()), fcntl.LOCK_EX)
    print(os.getpid(), file=listing)
signal.signal(signal.SIGCONT, check)
check()
if os.fork() == 0:
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    os.setsid()
    time.sleep(3600)
if float(seconds) < 1.5:
    time.sleep(float(seconds))
elif workers == 1 and name.endswith("-long"):
    for _ in range(round(float(seconds) * 10)):
        time.sleep(0.1)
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
