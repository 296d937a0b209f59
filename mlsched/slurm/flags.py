"""The options of `sbatch`, `salloc` and `srun`, by what becomes of them here."""

from collections.abc import Iterator

from mlsched.slurm.options import Flags, Options

_HONOURED = """
    b/begin= D/chdir= M/clusters= comment= C/constraint= cpus-per-gpu= c/cpus-per-task=
    d/dependency= m/distribution= x/exclude= exclusive? gpu-bind= G/gpus= gpus-per-node=
    gpus-per-task= gres= h/help H/hold J/job-name= mem= mem-per-cpu= mem-per-gpu= mincpus= nice?
    w/nodelist= N/nodes= n/ntasks= ntasks-per-gpu= ntasks-per-node= O/overcommit p/partition=
    Q/quiet signal= t/time= usage v/verbose V/version wckey=
    tasks-per-node>ntasks-per-node tasks>ntasks workdir>chdir cluster>clusters
"""
#: These ask for something that only another cluster can have.
ELSEWHERE = "L/licenses= reservation="
#: These change at most a job's speed, its turn or who is told of it.
_HARMLESS = """
    A/account= acctg-freq= B/extra-node-info= cluster-constraint= contiguous S/core-spec=
    cores-per-socket= cpu-freq= delay-boot= extra= get-user-env? gpu-freq= gres-flags= hint=
    mail-type= mail-user= mcs-label= mem-bind= network= k/no-kill? ntasks-per-core=
    s/oversubscribe power= prefer= priority= profile= propagate? q/qos= sockets-per-node=
    spread-job switches= thread-spec= threads-per-core= time-min= tmp= use-min-nodes
    wait-all-nodes=
"""
_REFUSED = """
    bb= bbf= container= deadline= gid= gpus-per-socket= F/nodefile= ntasks-per-socket= reboot
    tres-bind= tres-per-task= uid=
"""
_FILES = "e/error= export= i/input= open-mode= o/output= test-only"
#: By command: its own options that are honoured, harmless and refused.
_OWN = {
    "sbatch": (
        f"{_FILES} a/array= no-requeue parsable requeue W/wait wrap=",
        "ignore-pbs kill-on-invalid-dep=",
        "batch= export-file=",
    ),
    "salloc": ("I/immediate? K/kill-command? no-shell", "bell no-bell", "x11?"),
    "srun": (
        f"""{_FILES} cpu-bind= exact external-launcher I/immediate? jobid= K/kill-on-bad-exit?
        l/label mpi= multi-prog overlap pty r/relative= u/unbuffered W/wait= whole""",
        """accel-bind= compress? X/disable-status msg-timeout= quit-on-interrupt resv-ports?
        slurmd-debug= T/threads=""",
        """bcast? epilog= het-group= Z/no-allocate E/preserve-env prolog= task-epilog= task-prolog=
        x11?""",
    ),
}
_FROM_VARIABLES = """
    account constraint cpus-per-gpu error exclusive export gpu-bind gpus gpus-per-node
    gpus-per-task gres input job-name mem-per-cpu mem-per-gpu no-requeue open-mode output partition
    qos requeue reservation signal wait
"""


def flags_of(command: str) -> Flags:
    return Flags(" ".join([_HONOURED, ELSEWHERE, _HARMLESS, _REFUSED, *_OWN[command]]))


def honoured(command: str) -> Flags:
    return Flags(f"{_HONOURED} {_OWN[command][0]}")


def variables_of(command: str) -> dict[str, str]:
    """By variable, the option that it gives to a new job."""
    known, prefix = set(flags_of(command)), "SLURM" if command == "srun" else command.upper()
    names = {name.upper().replace("-", "_"): name for name in _FROM_VARIABLES.split()}
    names |= {"MEM_PER_NODE": "mem", "TIMELIMIT": "time", "ARRAY_INX": "array"}
    return {f"{prefix}_{name}": option for name, option in names.items() if option in known}


def review(command: str, options: Options) -> Iterator[str]:
    """Refuse the options that cannot be honoured, and yield a note for each that is ignored."""
    _, harmless, refused = _OWN[command]
    ignored, impossible = set(Flags(f"{_HARMLESS} {harmless}")), set(Flags(f"{_REFUSED} {refused}"))
    for given in options:
        if given.name in impossible:
            raise given.fail("mlsched cannot do this, and the job would differ without it")
        if given.name in ignored:
            yield f"{given.place}ignored: {given.text}"
