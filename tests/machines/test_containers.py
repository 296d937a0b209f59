"""`--image`, under each engine."""

import pytest

from tests.machines.guests import eventually
from tests.machines.stories import add_user, install_head

TRAINER = """
import time, mlsched
for step in range(10_000):
    print(f"step {step} loss {1 / (step + 1)}")
    if mlsched.should_stop():
        open("saved", "w").close()
        break
    time.sleep(0.1)
"""
IMPORT = "import --change 'ENV PYTHONPATH=/of-image' /srv/small.tar"


@pytest.fixture(scope="module")
def machine(boot):
    with boot("trixie") as (guest,):
        guest.run(f"docker {IMPORT} for-docker; podman {IMPORT} for-podman", seconds=900)
        install_head(guest)
        add_user(guest, "ann")
        guest.write("train.py", TRAINER, "ann")
        yield guest
        left = "docker ps -aq; podman ps -aq; find /run/mlsched-mounts /dev/shm -name 'mlsched-*-*'"
        eventually(lambda: not guest.run(left))


@pytest.fixture(params=["for-docker", "for-podman", "/srv/small.sif"])
def image(request):
    return f"--image {request.param}"


def test_a_job_runs_in_the_image_as_its_owner(machine, image):
    machine.run("install -d -o ann /srv/data; echo rows > /srv/data/train")
    script = """
        set -e; ls /etc/in-image; id -u; pwd; cat /srv/data/train; echo "$TOKEN"
        touch made $MLSCHED_CHECKPOINT_DIR/kept $TMPDIR/a /dev/shm/a
        taskset -c 0-1 nproc; grep -E 'CapEff|NoNewPrivs' /proc/self/status | cut -f 2
    """
    options = f"{image} --mount /srv/data --env 'TOKEN=$a b'"
    assert machine.output(script, options, "ann").splitlines() == [
        *("/etc/in-image", "1000", "/home/ann", "rows", "$a b", "1", "0" * 16, "1")
    ]
    assert machine.run("stat -c %U made; rm made", "ann") == "ann"


def test_a_short_job_may_print_much_and_keeps_a_strict_umask(machine, image):
    command = f"umask 077; mlsched run {image} -- sh -c 'seq 40000; umask' | tail -n 2"
    assert machine.run(command, "ann").split() == ["40000", "0077"]


def test_it_gets_the_input_of_run(machine, image):
    assert machine.run(f"seq 30000 | mlsched run {image} -- wc -l", "ann") == "30000"


def test_a_stop_rule_reads_its_loss_and_lets_it_save(machine, image):
    job = machine.submit("python train.py", f"{image} --stop target --target 0.05", "ann")
    assert machine.reaches(job, "succeeded")["reason"] == "target"
    machine.run("rm saved", "ann")


def test_its_memory_is_limited(machine, image):
    job = machine.submit("python -c 'b\"x\" * (400 << 20)'", f"{image} --mem 150M", "ann")
    assert machine.reaches(job, "failed")["reason"] == "out_of_memory"


def test_it_is_adopted_after_a_restart_and_can_be_cancelled(machine, image):
    script = "trap 'touch told; exit 1' TERM; echo began; sleep 987 & wait"
    job = machine.submit(script, image, "ann")
    eventually(lambda: machine.logs(job) == "began\n")
    machine.run("systemctl restart mlsched")
    eventually(lambda: machine.succeeds(f"mlsched cancel {job}"))
    machine.reaches(job, "cancelled")
    machine.run("rm /home/ann/told")
    assert not machine.succeeds("pgrep -f 'slee[p] 987'")


def test_exec_runs_in_its_container_as_its_owner(machine, image):
    job = machine.submit(
        "echo mine > $TMPDIR/a; echo began; sleep 986", f"{image} --env A=b", "ann"
    )
    eventually(lambda: machine.logs(job) == "began\n")
    script = "ls /etc/in-image; id -u; pwd; nproc; echo $A; cat $TMPDIR/a -; exit 7"
    done = machine.attempt(f"mlsched exec {job} -- sh -c '{script}'", "ann", text="typed")
    machine.run(f"mlsched cancel {job}")
    machine.reaches(job, "cancelled")
    expected = ["/etc/in-image", "1000", "/home/ann", "1", "b", "mine", "typed"]
    assert (done.returncode, done.stdout.split()) == (7, expected), done.stderr


def test_exec_shares_the_cgroup_of_a_job_with_no_image_and_its_supervisor_does_not(machine):
    job = machine.submit("cat /proc/self/cgroup /proc/$PPID/cgroup; sleep 985", "", "ann")
    eventually(lambda: len(machine.logs(job).split()) == 2)
    own, supervisors = machine.logs(job).split()
    inside = machine.run(f"mlsched exec {job} -- sh -c 'id -un; cat /proc/self/cgroup'", "ann")
    machine.run(f"mlsched cancel {job}")
    machine.reaches(job, "cancelled")
    assert inside.split() == ["ann", own]
    assert job in own
    assert job not in supervisors


def test_it_does_not_outlive_a_killed_supervisor(machine, image):
    job = machine.submit("echo began; sleep 987", image, "ann")
    eventually(lambda: machine.logs(job) == "began\n")
    first = machine.json(f"show {job}")["tasks"][0]["pid"]
    machine.run(f"kill -9 $(ps -o ppid= -p {first})")
    assert machine.reaches(job, "failed")["reason"] == "supervisor_lost"
    assert not machine.succeeds("pgrep -f 'slee[p] 987'")


def test_a_folder_that_its_owner_cannot_reach_is_not_mounted(machine, image):
    machine.run("mkdir -p /root/open; echo secret > /root/open/file; ln -sfn /root/open /srv/link")
    job = machine.submit("cat /srv/link/file", f"{image} --mount /srv/link", "ann")
    machine.reaches(job, "failed")
    assert "secret" not in machine.logs(job)


@pytest.mark.parametrize("name", ["localhost:1/missing", "missing.sif"])
def test_a_missing_image_fails_the_launch(machine, name):
    failed = machine.reaches(machine.submit("true", f"--image {name}", "ann"), "failed")
    assert failed["reason"] == "launch_failed"
    assert "cannot get the image" in failed["message"]


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_laptops_user_needs_no_root(machine, engine):
    name = f"with{engine}"
    groups = "-G docker" * (engine == "docker")
    machine.run(f"systemctl stop mlsched; useradd -m -p '*' -s /bin/bash {groups} {name}")
    machine.run(f"podman {IMPORT} for-podman" * (engine == "podman"), name)
    machine.run("mlsched up --detach", name)
    script = 'touch made; id -u; nproc; echo "${PYTHONPATH##*:}"'
    # Rootless Podman takes minutes to make its first container here.
    printed = machine.output(script, f"--image for-{engine} --mem 200M", name, seconds=1200)
    assert printed.split() == [machine.run("stat -c %u made", name), "1", "/of-image"]
    machine.run("mlsched down", name)
