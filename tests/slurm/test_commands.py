"""What Slurm's commands do here that cannot be compared with Slurm."""

import os
import shutil
import subprocess
import sys

import pytest

from mlsched.model.urls import credentials
from tests.cluster import printed, reaches, until
from tests.live.test_terminals import Terminal
from tests.slurm import comparison

FALLING = """
import time, mlsched
for step in range(1, 10_000):
    print(f"step {step} loss {1 / step}")
    if mlsched.should_stop():
        break
    time.sleep(0.05)
"""
SAVER = """
import os, signal, time, mlsched
mlsched.should_stop()  # so that it is restarted, and not suspended
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
if "SLURM_RESTART_COUNT" not in os.environ:
    print("ready")
    signal.sigwait({signal.SIGUSR1})
    time.sleep(1)
    print("saved")
"""
FORGERY = """
import os
from mlsched.model import events
from mlsched.store import keys, relay
node = relay.NodeConnection(os.environ["MLSCHED_CONTROL_DIR"], "bob-1")
node.ask(changes=(events.CancelRequested("bob-1"),))
for command in [("HGETALL", keys.assigned(os.environ["MLSCHED_NODE"])), ("DEL", keys.JOBS)]:
    try:
        node.call(*command)
    except ValueError as error:
        print(error)
"""


@pytest.fixture
def shell(lab, tmp_path):
    """Runs a script as the cases are run, and returns its lines."""

    def run(script, **variables):
        result, errors = comparison.outcome(script, tmp_path, lab.variables | variables)
        assert "Traceback" not in errors
        assert result["status"] == 0, (result, errors)
        return result["output"]

    yield run
    lab.cancel_all()


def test_a_real_slurm_is_never_overwritten(lab, tmp_path):
    (tmp_path / "srun").write_text("real")
    assert "not mlsched's" in lab.run("slurm-commands", tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["srun"]
    for _ in range(2):
        assert len(lab.json("slurm-commands", tmp_path / "a b")["commands"]) == 8


@pytest.mark.parametrize(
    "command",
    [
        "job <<< $'#MLSCHED --stop target --target 0.1\\nsrun -o step.txt '$PYTHON' train.py'",
        "MLSCHED_STOP=target MLSCHED_TARGET=0.1 srun $PYTHON train.py",
    ],
)
def test_a_stop_rule_reads_a_steps_loss_and_ends_it_as_a_success(lab, shell, tmp_path, command):
    (tmp_path / "train.py").write_text(FALLING)
    shell(command, PYTHON=sys.executable)
    job = lab.client.jobs()[-1].wait(60)
    assert (job.state, job.reason) == ("succeeded", "target")


def test_sacct_never_says_suspended(shell):
    script = """
        id=$(submit --wrap 'echo > began; sleep 100'); appears began; scontrol suspend $id
        squeue -h -j $id -o %T; sacct -nXP -o State -j $id
    """
    assert shell(script) == ["SUSPENDED", "RUNNING"]


def test_a_trap_at_the_time_limit_may_requeue(shell):
    script = """job -t 0:02 -N 2 <<'END' | grep leg
echo leg ${SLURM_RESTART_COUNT:-0}
trap 'scontrol requeue $SLURM_JOB_ID' TERM
[ -n "$SLURM_RESTART_COUNT" ] || { sleep 100 & wait; }
END"""
    assert shell(script) == ["leg 0", "leg 1"]


def test_a_running_jobs_limit_can_be_changed(shell):
    script = """
        id=$(submit --wrap 'echo > began; sleep 100'); appears began
        scontrol update jobid=$id TimeLimit=0:01; verdict $id
    """
    assert shell(script) == ["TIMEOUT|0:0"]


def test_a_job_that_runs_out_of_memory_says_so(shell):
    assert shell("verdict $(submit --mem=80M --wrap 'head -c 900M /dev/zero | sort')") == [
        "OUT_OF_MEMORY|0:125"
    ]


def test_each_task_may_read_its_own_file(shell):
    script = "echo a > in0; echo b > in1; job -N 2 <<< 'srun -i in%t cat | sort; srun -i in0 cat'"
    assert shell(script) == [*"abaa"]


def test_a_script_that_sets_its_own_path_still_has_the_commands(shell):
    assert shell("job <<< 'PATH=/nowhere; srun /bin/echo found'") == ["found"]


def test_a_task_on_any_node_can_ask_for_the_queue_and_reach_the_first(shell):
    task = "squeue -h -j $SLURM_JOB_ID -o %T; getent hosts $(scontrol show hostnames | head -n 1)"
    lines = shell(f"job -N 2 <<'END'\nsrun -N1 -n1 -r1 sh -c '{task}'\nEND")
    assert (lines[0], lines[1].split()[0]) == ("RUNNING", "127.0.0.1")


def test_a_killed_srun_takes_its_tasks_along_and_frees_their_cores(shell):
    script = """job -N 2 <<'END'
srun sh -c 'echo $$ > $SLURM_PROCID.pid; exec sleep 100' &
until [ -s 0.pid -a -s 1.pid ]; do sleep 0.1; done
disown; kill -9 $!
for pid in $(cat *.pid); do while kill -0 $pid 2> /dev/null; do sleep 0.1; done; done
srun echo free
END"""
    assert shell(script) == ["free", "free"]


def test_what_would_change_results_is_refused(shell):
    script = (
        "job -n 2 <<< 'for o in --mpi=pmix --task-prolog=x -mplane=2; do srun $o echo ran; done'"
    )
    assert [line.split(":")[:2] for line in shell(script)] == [["srun", " error"]] * 3


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Open MPI")
def test_mpirun_spreads_its_ranks_through_srun(shell):
    command = "mpirun.openmpi --allow-run-as-root --bind-to none printenv MLSCHED_NODE | sort"
    assert shell(f"job -N 2 --ntasks-per-node=2 <<< '{command}'") == ["n1", "n1", "n2", "n2"]


def test_names_stay_text(shell):
    script = "id=$(held -J $'a\\e[2J\\n$(b)'); squeue -h -j $id -o %j; sacct -nP -j $id -o JobName"
    assert shell(script) == ["a\\x1b[2J\\n$(b)"] * 2


def test_an_empty_filter_cancels_nothing(shell):
    assert shell("id=$(held); scancel -n '' --me || squeue -h -j $id -o %t") == ["PD"]


def test_a_shell_in_an_allocation_has_a_terminal(lab, tmp_path):
    path = f"PATH={lab.variables['PATH']}"
    program = ("env", path, "PS1=ready>", "salloc", "-N2")
    screen = Terminal(lab, "srun", "--pty", "-w", "n2", "bash", "--norc", program=program)
    screen.expect("ready>")
    screen.type("stty size; sh -c 'echo $SLURMD_NODENAME-$((6*7)); exec sleep 600'\r")
    screen.expect("30 100")
    screen.expect("n2-42")
    screen.type("\x03")
    screen.expect("ready>")
    screen.type("exit 5\r")
    assert screen.process.wait(60) == 5


def test_srun_outlasts_restarts_of_its_node_and_of_redis(make_cluster, tmp_path):
    cluster = make_cluster().up()
    cluster.run("slurm-commands", tmp_path / "bin")
    command = [tmp_path / "bin/srun", "sh", "-c", "while read x; do squeue -h -o $x%T; done"]
    terms = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=cluster.env, **terms) as srun:
        for role in ("node", "redis", "scheduler"):
            print(role, file=srun.stdin)
            assert srun.stdout.readline() == f"{role}RUNNING\n"
            cluster.kill(role)
        assert (srun.communicate("last\n")[0], srun.returncode) == ("lastRUNNING\n", 0)


def test_a_job_acts_as_its_owner_alone_and_holds_no_credential(make_cluster, tmp_path):
    cluster = make_cluster().up("--nodes=0")
    node_url = cluster.run("user", "add", "n1", "--role=node").stdout.strip()
    cluster.join(node_url, "n1", "--cpus=2", "--gpus=0")
    cluster.run("slurm-commands", tmp_path / "bin")

    def run(user, script):
        variables = {"PATH": f"{tmp_path}/bin:{os.defpath}", "MLSCHED_URL": cluster.url}
        variables["USER"] = user  # by which name an admin goes
        return comparison.outcome(script, tmp_path, variables)[0]["output"]

    (bobs,) = run("bob", "held")
    inside = f"""env; scancel {bobs}; scontrol release {bobs}; sbatch -Q -H --wrap true
        squeue -h -t PD -S i -o 'job %u %r'"""
    lines = run("ann", f"job <<'END'\n{inside}\nEND")
    assert lines[-2:] == ["job bob JobHeldUser", "job ann JobHeldUser"]
    assert sum("Access/permission denied" in line for line in lines) == 2
    assert not any(credentials(url)[1] in "".join(lines) for url in (cluster.url, node_url))

    # Nor does the node or the scheduler take the job's word for whose it is.
    (forgery := tmp_path / "forgery.py").write_text(FORGERY)
    lines = run("ann", f"job <<< '{sys.executable} -E {forgery}'")
    assert lines == ["a job may read only the queue and the nodes"] * 2
    assert cluster.client.job("bob-1").state == "queued"

    assert "reader+n1" in cluster.redis.acl_users()
    cluster.kill("scheduler")
    until(lambda: "reader+n1" not in cluster.redis.acl_users())


def test_a_finished_job_of_an_array_can_be_requeued_and_then_counts(shell):
    script = """
        id=$(submit -a 0-1 --wrap 'test $SLURM_ARRAY_TASK_ID = 0 -o -n "$SLURM_RESTART_COUNT"')
        verdict $id; scontrol requeuehold ${id}_1; squeue -h -j $id -o %t
        next=$(submit -d afterok:$id --wrap true); scontrol release $id; verdict $id; verdict $next
    """
    assert shell(script) == ["COMPLETED|0:0", "FAILED|1:0", "PD", *["COMPLETED|0:0"] * 3]


def test_before_a_preemption_every_node_gets_the_jobs_own_signal(make_cluster, tmp_path):
    eager = ("--set=min_run=1s", "--set=min_run_startups=0")
    cluster = make_cluster().up("--nodes=2", "--cpus=1", "--gpus=0", *eager)
    cluster.run("slurm-commands", tmp_path / "bin")
    (tmp_path / "saver.py").write_text(SAVER)
    options = ("-N2", "--requeue", "--signal=USR1@60", f"--wrap=srun {sys.executable} saver.py")
    cluster.run(*options, program=[tmp_path / "bin/sbatch"])
    assert printed(job := cluster.client.job(1), "ready\nready\n")
    cluster.submit(["true"], urgency=10).wait(60)
    assert (job.wait(60).state, job.attempts, job.logs().count("saved")) == ("succeeded", 2, 2)


def test_a_removed_users_job_can_change_nothing(make_cluster, tmp_path):
    cluster = make_cluster(env={"USER": "ann", "LOGNAME": "ann"}).up()
    waiting = "until [ -e gate ]; do sleep 0.1; done"
    (tmp_path / "job.sbatch").write_text(f"{waiting}; scancel $SLURM_JOB_ID")
    job = reaches(cluster.client.job(cluster.run("submit", "job.sbatch").stdout.strip()), "running")
    cluster.run("user", "add", "ann", "--account=nobody")
    cluster.run("user", "remove", "ann")
    (tmp_path / "gate").touch()
    assert (job.wait(60).state, "has been removed" in job.logs()) == ("failed", True)
