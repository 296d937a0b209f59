"""What a job gets, and how its end is told."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlsched_workers.hardware import cgroups
from tests.cluster import gate, is_alive, printed, python, reaches, until

PRINT_SETTING = (
    "import json, os; print(json.dumps([sorted(os.sched_getaffinity(0)), os.getcwd(), "
    "dict(os.environ)]))"
)
#: Leaves a double-forked child in a session of its own, which ignores SIGTERM.
LEAVE_A_DAEMON = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print(os.getpid(), "left")
        os.execve("/bin/sleep", ["sleep", "600"], {})
    os._exit(0)
os.wait()
while not os.path.exists(os.environ["GATE"]):
    time.sleep(0.05)
"""


@pytest.mark.parametrize("cpus", [1, 2])
def test_a_job_sees_exactly_its_cores_and_as_many_threads(cluster, cpus, monkeypatch):
    for name in ("OMP", "MKL", "OPENBLAS"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    job = cluster.submit(python(PRINT_SETTING), cpus=cpus).wait(60)
    seen, _, env = json.loads(job.logs())
    assert seen == job.tasks[0]["cpus"]
    assert len(seen) == min(cpus, len(os.sched_getaffinity(0)))
    assert {env[f"{name}_NUM_THREADS"] for name in ("OMP", "MKL", "OPENBLAS")} == {str(len(seen))}
    assert (env["CUDA_VISIBLE_DEVICES"], env["MLSCHED_JOB_ID"], env["MLSCHED_ATTEMPT"]) == (
        "",
        job.id,
        "1",
    )


def test_two_jobs_get_different_cores(cluster, tmp_path):
    jobs = [reaches(cluster.submit(gate(tmp_path / "go")), "running") for _ in range(2)]
    cores = {core for job in jobs for core in os.sched_getaffinity(job.tasks[0]["pid"])}
    assert len(cores) == min(2, len(os.sched_getaffinity(0)))


def test_a_job_gets_the_submitters_folder_and_environment_which_are_never_shown(cluster, tmp_path):
    mine = {"CONDA_PREFIX": "/opt/s3cret-env", "RANK": "3", "MLSCHED_URL": cluster.url}
    command = ["--env", "TOKEN=s3cret-token", "--", *python(PRINT_SETTING)]
    job_id = cluster.run("submit", *command, env=mine, cwd=tmp_path).stdout.strip()
    _, cwd, env = json.loads(cluster.client.job(job_id).wait(60).logs())
    assert (cwd, env["CONDA_PREFIX"], env["TOKEN"]) == (
        str(tmp_path),
        "/opt/s3cret-env",
        "s3cret-token",
    )
    assert not {"RANK", "MLSCHED_URL"} & env.keys()
    quiet = cluster.run("submit", "--env", "TOKEN=s3cret", "--", "true", env=mine)
    shown = [
        cluster.run(*words).stdout
        for words in (["show", "--json", quiet.stdout.strip()], ["status", "--json"])
    ]
    assert "s3cret" not in "".join([*shown, quiet.stderr, cluster.daemon_logs()])


def test_node_env_leaves_the_submitters_variables_and_the_nodes_credentials_out(
    cluster, monkeypatch
):
    monkeypatch.setenv("ONLY_MINE", "1")
    _, _, env = json.loads(cluster.submit(python(PRINT_SETTING), node_env=True).wait(60).logs())
    assert "PATH" in env
    assert not {"ONLY_MINE", "MLSCHED_URL"} & env.keys()


def test_a_snapshot_runs_the_code_as_it_was_submitted(cluster, tmp_path):
    blocker = reaches(cluster.submit(gate(tmp_path / "go"), cpus=2), "running")
    script = tmp_path / "project" / "train.py"
    script.parent.mkdir()
    script.write_text("open('model.txt', 'w').write('old')")
    submitted = cluster.run("submit", "--snapshot", "--", sys.executable, script, cwd=script.parent)
    script.write_text("raise SystemExit('edited')")
    blocker.cancel()
    job = reaches(cluster.client.job(submitted.stdout.strip()), "succeeded")
    assert "outputs land" in submitted.stderr
    with open(os.path.join(job.tasks[0]["workdir"], "model.txt")) as output:
        assert output.read() == "old"


@pytest.mark.parametrize("ending", ["exit", "cancel"])
def test_nothing_of_a_job_outlives_it(cluster, tmp_path, ending):
    job = cluster.submit(python(LEAVE_A_DAEMON), env={"GATE": tmp_path / "go"}, grace="0.5s")
    pid = printed(job, "left").split()[0]
    assert is_alive(pid)
    job.cancel() if ending == "cancel" else (tmp_path / "go").touch()
    assert job.wait(60).state == ("cancelled" if ending == "cancel" else "succeeded")
    assert not is_alive(pid)


@pytest.mark.parametrize(
    ("command", "options", "reason", "message"),
    [
        (["sh", "-c", "exit 7"], {}, "exit_code", "status 7"),
        (["sh", "-c", "kill -SEGV $$"], {}, "exit_code", "signal 11"),
        (["pyhton", "train.py"], {}, "launch_failed", "command not found: pyhton"),
        (
            ["true"],
            {"cwd": "/no/such/folder"},
            "launch_failed",
            "folder /no/such/folder does not exist",
        ),
        (["/etc/passwd"], {}, "launch_failed", "chmod +x"),
        (["sleep", "600"], {"time": "0.3s"}, "time_limit", "limit of 0.3s"),
        (python("raise MemoryError"), {}, "out_of_memory", "ran out of memory"),
    ],
)
def test_each_kind_of_failure_is_told_apart(cluster, command, options, reason, message):
    job = cluster.submit(command, **options).wait(60)
    assert (job.state, job.reason) == ("failed", reason)
    assert message in job.message


def test_a_job_that_litters_its_control_folder_harms_nothing(cluster):
    code = (
        "import os; os.chdir(os.environ['MLSCHED_CONTROL_DIR'])\n"
        "for _ in range(1200): os.mkdir('d'); os.chdir('d')"
    )
    job = reaches(cluster.submit(python(code)), "succeeded")
    subprocess.run(
        ["rm", "-r", *cluster.home.glob(f"nodes/*/*/tasks/{job.id}.*/control")], check=True
    )


def test_show_has_the_last_lines_and_the_usage(cluster):
    code = (
        "import sys, time; held = b'x' * (80 << 20); print(*range(50), sep='\\n')\n"
        "while time.process_time() < 0.3: pass\nsys.exit('it broke')"
    )
    shown = cluster.json("show", cluster.submit(python(code)).wait(60).id)
    assert shown["log_tail"][-2:] == ["49", "it broke"]
    assert shown["tasks"][0]["usage"]["cpu_seconds"] >= 0.25
    assert shown["tasks"][0]["usage"]["mem_mib"] >= 80
    assert "it broke" in cluster.run("show", shown["id"]).stdout


@pytest.mark.parametrize("enforcement", ["cgroup", "polling"])
def test_a_memory_limit_ends_a_greedy_job_and_spares_one_that_shares(make_cluster, enforcement):
    if enforcement == "cgroup" and "memory" not in cgroups.find_parents(Path("/proc/self/cgroup")):
        pytest.skip("this account may not make cgroups")
    cluster = make_cluster().up(f"--set=cgroups={enforcement == 'cgroup'}")
    hold = "import os, time; held = b'x' * ({} << 20); os.fork(); os.fork(); time.sleep({})"
    greedy = cluster.submit(python(hold.format(300, 600)), mem="150M").wait(60)
    sharing = cluster.submit(python(hold.format(60, 1)), mem="150M").wait(60)
    assert (greedy.reason, greedy.tasks[0]["mem_enforcement"]) == ("out_of_memory", enforcement)
    assert sharing.state == "succeeded"


def test_a_job_gets_nothing_of_the_one_that_its_supervisor_had_before(cluster):
    heavy = "import time; kept = b'x' * 200_000_000\nwhile time.process_time() < 0.5: pass"
    light = ["sh", "-c", "echo $PPID $(ls /proc/$PPID/fd | wc -l) $SECRET; ls /proc/$$/fd"]
    first = cluster.submit(python(heavy), cpus=2, env={"SECRET": "x"})
    later = [cluster.submit(light, cpus=2) for _ in range(8)]
    assert first.wait(60).tasks[0]["usage"]["mem_mib"] > 150
    usages = [job.wait(60).tasks[0]["usage"] for job in later]
    assert all(usage["mem_mib"] < 100 and usage["cpu_seconds"] < 0.4 for usage in usages)
    supervisors, descriptors, *rest = zip(*(job.logs().split() for job in later), strict=True)
    assert len(set(supervisors)) < len(later)
    assert max(map(int, descriptors)) - min(map(int, descriptors)) <= 4
    assert all(int(word) <= 3 for words in rest for word in words)
    until(lambda: not any(map(is_alive, supervisors)))
