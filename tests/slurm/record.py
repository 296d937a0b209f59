"""Records the cases from a real Slurm: `python -m tests.slurm.record [PART-OF-A-NAME...]`.

Needs root, and Debian's slurm-wlm, slurmdbd, munge and mariadb-server. The daemons run in a
network namespace of their own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.slurm import comparison

_CLUSTER = """
ClusterName=mlsched
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.sock
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
DependencyParameters=kill_invalid_depend
EnforcePartLimits=ALL
KillWait=5
ReturnToService=2
FirstJobId={first_id}
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={root}/munge.sock
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment
NodeName=DEFAULT Sockets=1 CoresPerSocket=8 RealMemory=8000 Gres=gpu:4
NodeName=n1 NodeAddr=127.0.0.1 Port=17001 Features=fast
NodeName=n2 NodeAddr=127.0.0.1 Port=17002 Features=big
PartitionName=main Nodes=ALL Default=YES
PartitionName=small Nodes=n2
"""
_ACCOUNTING = """
AuthInfo=socket={root}/munge.sock
DbdHost=localhost
SlurmUser=root
PidFile={root}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
#: Slurm's daemons look up no address unless the machine has one beside loopback's.
_NETWORK = "ip link set lo up; ip address add 192.0.2.1/32 dev lo"


def _configure(root):
    root.chmod(0o755)
    for name in ("state", "spool-n1", "spool-n2"):
        (root / name).mkdir()
    (root / "slurm.conf").write_text(_CLUSTER.format(root=root, first_id=comparison.FIRST_ID))
    (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-3]\n")
    for index in range(4):
        os.mknod(root / f"gpu{index}", 0o20666, os.makedev(240, index))
    private = {"slurmdbd.conf": _ACCOUNTING.format(root=root), "munge.key": os.urandom(64).hex()}
    for name, text in private.items():
        (root / name).touch(0o600)
        (root / name).write_text(text)


@contextmanager
def real_slurm():
    """Two nodes, each with 8 cores and 4 stand-in GPUs. Gives the clients' variables."""
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _configure(root)
        variables = {"SLURM_CONF": str(root / "slurm.conf")}
        terms = {"env": os.environ | variables, "stderr": subprocess.STDOUT, "cwd": root}
        log = stack.enter_context(open(root / "log", "w"))

        def start(command, ready):
            daemon = stack.enter_context(subprocess.Popen(command.split(), stdout=log, **terms))
            stack.callback(daemon.terminate)
            while subprocess.run(ready, shell=True, stdout=subprocess.DEVNULL, **terms).returncode:
                assert daemon.poll() is None, (root / "log").read_text()
                time.sleep(0.5)

        database = f"--no-defaults --user=root --datadir={root}/database"
        subprocess.run(["mariadb-install-db", *database.split()], stdout=log, check=True, **terms)
        files = (f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "log", "pid", "seed"))
        munge = f"--socket={root}/munge.sock"
        start(f"munged -F --origin=127.0.0.1 {munge} {' '.join(files)}", f"munge -n {munge}")
        start(
            f"mariadbd {database} --skip-grant-tables --socket={root}/database.sock",
            "mariadb-admin --host=127.0.0.1 ping",
        )
        start("slurmdbd -D", "sacctmgr list cluster")
        start("slurmctld -D", "scontrol ping | grep UP")
        for node in ("n1", "n2"):
            start(f"slurmd -D -N {node}", f"sinfo -h -n {node} -o %t | grep -x idle")
        stack.callback(subprocess.run, "scancel --me; sleep 3", shell=True, **terms)
        yield variables


def main(parts):
    cases = comparison.cases()
    earlier = comparison.recorded()["cases"] if parts else {}
    names = [name for name in cases if any(part in name for part in parts or [""])]
    with real_slurm() as variables:

        def run(name):
            with tempfile.TemporaryDirectory() as folder:
                result, errors = comparison.outcome(cases[name], folder, variables)
            print(f"### {name}: {result['status']}", *result["output"], errors, sep="\n", end="")
            assert result["status"] != 99, f"{name} waited in vain"
            return name, result

        results = dict(run(name) for name in names if name.startswith(comparison.ALONE))
        with ThreadPoolExecutor(8) as pool:
            results |= pool.map(run, [name for name in names if name not in results])
        version = subprocess.check_output(["sinfo", "-V"], env=os.environ | variables, text=True)
    whole = {"version": version.strip(), "cases": {n: (earlier | results)[n] for n in cases}}
    comparison.RECORDED.write_text(json.dumps(whole, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] != ["--isolated"]:
        again = [sys.executable, "-m", __spec__.name, "--isolated", *sys.argv[1:]]
        os.execvp(
            "unshare", ["unshare", "--net", "sh", "-ec", f'{_NETWORK}; exec "$@"', "-", *again]
        )
    main(sys.argv[2:])
