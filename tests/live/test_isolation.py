"""What a job is confined to, what it inherits, and what it leaves behind."""

import os
import resource
import subprocess
import uuid
from pathlib import Path

import pytest

from mlsched_workers import confinement
from mlsched_workers.hardware import cgroups
from mlsched_workers.supervisor.cgroup import Cgroup
from mlsched_workers.supervisor.shm_leftovers import Leftovers
from tests.cluster import MLSCHED, gate, printed, python, reaches, until
from tests.gpus import Cards, card

needs_mounts = pytest.mark.skipif(not confinement.may_mount(), reason="needs root")


def parent_for(controller):
    if not (parent := cgroups.find_parents(Path("/proc/self/cgroup")).get(controller)):
        pytest.skip(f"this account may not make a {controller} cgroup")
    return parent


def output(cluster, script, **options):
    return reaches(cluster.submit(["sh", "-ec", script], **options), "succeeded").logs()


@pytest.fixture
def shm():
    """A name in /dev/shm."""
    yield (path := Path(f"/dev/shm/test-{uuid.uuid4().hex}"))
    subprocess.run(["rm", "-rf", path], check=True)


def test_taskset_cannot_leave_the_booked_cores(cluster):
    parent_for("cpuset")
    assert output(cluster, "env -u OMP_NUM_THREADS taskset ffffffff nproc") == "1\n"
    found = {each["check"]: each["status"] for each in cluster.json("doctor")}
    assert found["core limits"] == "ok"


def test_doctor_reports_the_node_and_not_its_own_shell(make_cluster):
    cluster = make_cluster().up("--set=cgroups=false")
    (found,) = (each for each in cluster.json("doctor") if each["check"] == "memory limits")
    assert (found["status"], "polling" in found["detail"]) == ("note", True)


def test_a_denied_device_cannot_be_opened(tmp_path):
    path = parent_for("devices") / f"test-{uuid.uuid4().hex}"
    cgroup = Cgroup([0], 0, {"devices": str(path)}, [os.stat("/dev/zero").st_rdev])
    script = "head -c 1 /dev/urandom >/dev/null && echo opened && head -c 1 /dev/zero"
    done = subprocess.run(script, shell=True, preexec_fn=cgroup.enter, capture_output=True)
    cgroup.close()
    assert (done.stdout, b"not permitted" in done.stderr) == (b"opened\n", True)
    assert not path.exists()


def test_a_job_on_a_gpu_that_it_was_not_given_is_ended(make_cluster, tmp_path):
    cards = Cards(tmp_path, card("GPU-a", 1), card("GPU-b", 2))
    cluster = make_cluster(env=cards.env).up("--cpus=2")
    owner, stray = (
        reaches(cluster.submit(gate(tmp_path / "open"), gpus=1), "running") for _ in range(2)
    )
    (own_gpu,) = owner.tasks[0]["gpus"]
    cards.run_on(own_gpu, *({"pid": job.tasks[0]["pid"], "mib": 900} for job in (owner, stray)))
    assert reaches(stray, "failed").reason == "wrong_gpu"
    assert f"used GPU {own_gpu}, which it was not given" in stray.message
    cards.run_on(own_gpu)
    (tmp_path / "open").touch()
    reaches(owner, "succeeded")


def test_each_attempt_has_a_tmpdir_that_is_removed(cluster):
    script = "echo $TMPDIR; ls $TMPDIR; mkdir $TMPDIR/a; touch $TMPDIR/a/b; chmod 500 $TMPDIR/a"
    first, second = (Path(output(cluster, script).strip()) for _ in range(2))
    assert first != second
    assert (first.exists(), second.exists()) == (False, False)


def test_tmpdir_goes_below_the_submitters_unless_it_is_given(cluster, tmp_path, monkeypatch):
    for inherited, parent in (
        (tmp_path, tmp_path),
        (tmp_path / "mlsched-0123456789", tmp_path),
        (tmp_path / "missing", Path("/tmp")),
    ):
        monkeypatch.setenv("TMPDIR", str(inherited))
        assert Path(output(cluster, "echo $TMPDIR").strip()).parent == parent
    output(cluster, "touch $TMPDIR/kept", env={"TMPDIR": str(tmp_path)})
    assert (tmp_path / "kept").exists()


def test_the_tasks_of_an_attempt_share_their_scratch_until_the_last_ends(cluster, shm):
    script = f"""
        touch $TMPDIR/$RANK; [ $RANK = 1 ] || {{ echo $$ > {shm}; }}
        until [ -e $TMPDIR/0 ] && [ -e $TMPDIR/1 ] && [ -s {shm} ]; do sleep 0.05; done
        [ $RANK = 1 ] || exit 0
        while kill -0 $(cat {shm}) 2>/dev/null; do sleep 0.05; done; sleep 0.3; ls $TMPDIR
    """
    job = reaches(cluster.submit(["sh", "-ec", script], workers=2), "succeeded")
    assert job.logs(task=1).split() == ["0", "1"]


def test_tmpdir_may_be_in_memory_and_of_any_depth(cluster, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    script = "import os; os.chdir(top := os.environ['TMPDIR']); print(top)\n"
    script += "for _ in range(1100): os.mkdir('a'); os.chdir('a')"
    folder = Path(reaches(cluster.submit(python(script)), "succeeded").logs().strip())
    assert (folder.parent, folder.exists()) == (Path("/dev/shm"), False)


def test_srun_keeps_the_tmpdir_that_a_script_exports(cluster, tmp_path):
    (script := tmp_path / "job.sbatch").write_text(
        f"#!/bin/sh\n#SBATCH -N 2\nexport TMPDIR={tmp_path}\nsrun printenv TMPDIR\n"
    )
    assert cluster.run("run", script, cwd=tmp_path).stdout.split() == [str(tmp_path)] * 2


@needs_mounts
def test_dev_shm_is_private(cluster, shm):
    first = cluster.submit(["sh", "-c", f"touch {shm}; echo made; sleep 600"])
    printed(first, "made")
    assert not shm.exists()
    assert output(cluster, f"ls {shm} 2>/dev/null || echo unseen") == "unseen\n"


@needs_mounts
def test_data_that_was_put_in_dev_shm_before_is_seen_and_kept(cluster, shm):
    shm.mkdir()
    (shm / "rows").write_text("rows\n")
    assert output(cluster, f"cat {shm}/rows; touch {shm}/result") == "rows\n"
    assert sorted(path.name for path in shm.iterdir()) == ["result", "rows"]


def test_without_privileges_only_what_the_task_wrote_and_nobody_uses_is_removed(shm):
    own, read, shared = paths = [shm.with_name(f"{shm.name}-{n}") for n in range(3)]
    leftovers = Leftovers()
    read.touch()
    script = f"exec 3> {own} 4< {read} 5> {shared}; read line"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE) as task:
        until(lambda: os.path.exists(f"/proc/{task.pid}/fd/5") and shared.exists())
        leftovers.note([task.pid])
    with shared.open():
        leftovers.remove()
    left = [path.exists() for path in paths]
    subprocess.run(["rm", "-f", *paths], check=True)
    assert left == [False, True, True]


def test_the_submitters_soft_limits_carry_over(cluster):
    limited = ("sh", "-c", 'ulimit -Ss 4096; ulimit -Sn 300; exec "$@"', "-", *MLSCHED)
    done = cluster.run("run", "--", "sh", "-c", "ulimit -Ss; ulimit -Sn", program=limited)
    assert done.stdout.split() == ["4096", "300"]


def test_a_login_machines_own_limit_on_cpu_time_does_not(cluster):
    for flag, expected in (("-t", "unlimited"), ("-St", "900")):
        limited = ("sh", "-c", f'ulimit {flag} 900; exec "$@"', "-", *MLSCHED)
        done = cluster.run("run", "--", "sh", "-c", "ulimit -St", program=limited)
        assert done.stdout.strip() == expected


def test_limits_stay_within_the_nodes_and_locked_memory_is_never_lowered():
    locked, files = map(resource.getrlimit, (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE))
    limits = confinement.resource_limits({"memlock": 0, "nofile": -1})
    assert (limits["memlock"], limits["nofile"]) == (locked, (files[1], files[1]))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--image=-v=/:/host"], "expected an image's name"),
        (["--image=oci:../root"], "expected an image's name"),
        (["--image=a", "--mount=data"], "full path"),
        (["--image=a", "--mount=/data:/mnt"], "same path"),
        (["--mount=/data"], "needs --image"),
        (["--image=a", "--launcher=mpi"], "not for a batch script or --launcher"),
    ],
)
def test_a_bad_container_is_refused(cluster, options, complaint):
    assert complaint in cluster.run("submit", *options, "--", "true", status=2).stderr


def test_an_image_that_cannot_be_had_fails_the_launch(cluster):
    job = reaches(cluster.submit(["true"], image="missing.sif"), "failed")
    assert (job.reason, "missing.sif" in job.message) == ("launch_failed", True)
