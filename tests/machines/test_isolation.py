"""cgroup v2, on a machine with two NUMA nodes and two threads in each core."""

import json

import pytest

from tests.gpus import card
from tests.machines.guests import eventually
from tests.machines.stories import (
    add_user,
    cgroup_of,
    findings,
    finish,
    gated,
    install_head,
    pid_of,
)

#: Opening a stand-in for a card finds no driver, unless the filter refuses it first.
OPENS = """
for n in 0 1 2; do cat /dev/nvidia$n 2>&1 | grep -q 'not permitted' || printf $n; done
echo " $CUDA_VISIBLE_DEVICES"
"""


def fill(mib):
    return f"python3 -c 'kept = [bytearray(b\"x\") * (1 << 20) for _ in range({mib})]'"


@pytest.fixture(scope="module")
def machine(boot):
    with boot("bookworm", cores=4, numa=True) as (guest,):
        cards = [card(f"GPU-{n}", bus=n, minor=minor) for n, minor in enumerate((2, 0, 1))]
        guest.write("/srv/cards.json", json.dumps(cards))
        guest.run(
            "for n in 0 1 2; do mknod -m 666 /dev/nvidia$n c 195 $n; done\n"
            "mkdir /etc/systemd/system/mlsched.service.d"
        )
        fakes = "Environment=FAKE_NVML=/srv/cards.json PYTHONPATH=/opt/src/tests/fakes"
        guest.write("/etc/systemd/system/mlsched.service.d/nvml.conf", f"[Service]\n{fakes}\n")
        install_head(guest)
        add_user(guest, "ann")
        add_user(guest, "bob")
        yield guest


def test_doctor_tells_a_user_what_the_node_enforces(machine):
    checks = ("core limits", "memory limits", "process limits", "GPU limits", "/dev/shm")
    found = findings(machine, "ann")
    assert [found[check] for check in checks] == ["ok"] * 5


def test_a_job_cannot_leave_its_core_or_take_another_nodes_memory(machine):
    script = "taskset -c 0-3 grep _allowed_list /proc/self/status | cut -f 2"
    assert machine.output(script, "--cpus 2", "ann").split() in (["0-1", "0"], ["2-3", "1"])


def test_a_job_may_outgrow_its_memory_node(machine):
    script = f"{fill(2300)}; grep Mems_allowed_list /proc/self/status | cut -f 2"
    assert machine.output(f"set -e; {script}", user="ann") == "0-1"


def test_a_job_without_options_has_a_cgroup_apart_from_the_daemons(machine):
    job = gated(machine, "plain", user="ann")
    cgroup = cgroup_of(machine, pid_of(machine, "plain", "ann"))
    assert cgroup.startswith("/sys/fs/cgroup/mlsched.slice/")
    assert machine.run(f"cat {cgroup}/memory.max") == "max"
    assert machine.run(f"cat {cgroup}/pids.max").isdigit()
    finish(machine, "plain", job, "ann")
    assert not machine.succeeds(f"test -e {cgroup}")


def test_the_memory_limit_counts_shared_memory_too(machine):
    for script in (fill(300), "head -c 300M /dev/zero > /dev/shm/large"):
        job = machine.submit(script, "--mem 100M", "ann")
        assert machine.reaches(job, "failed")["reason"] == "out_of_memory"
    assert machine.run("ls /dev/shm") == ""


def test_a_job_opens_only_its_own_cards_and_counts_them_from_zero(machine):
    assert machine.output(OPENS, user="ann") == ""
    holder = gated(machine, "card", "--gpus 1", "bob")
    assert machine.json(f"show {holder}")["tasks"][0]["gpus"] == [0]
    assert machine.output(OPENS, "--gpus 1", "ann") == "0 0"
    assert machine.output(OPENS, "--gpus 2 --cpus 1", "ann") == "01 0,1"
    gang = machine.submit(OPENS, "--workers 2 --gpus 1", "ann")
    machine.reaches(gang, "succeeded")
    seen = {machine.run(f"mlsched logs {gang} --task {rank}") for rank in (0, 1)}
    assert seen == {"01 0", "01 1"}
    finish(machine, "card", holder, "bob")


def test_a_paused_job_is_frozen_so_that_no_signal_wakes_it(machine):
    job = gated(machine, "frozen", user="ann")
    cgroup = cgroup_of(machine, pid := pid_of(machine, "frozen", "ann"))
    machine.run(f"mlsched pause {job}", "ann")
    eventually(lambda: machine.succeeds(f"grep -q 'frozen 1' {cgroup}/cgroup.events"))
    machine.run(f"kill -CONT {pid}; grep -q 'frozen 1' {cgroup}/cgroup.events")
    machine.run(f"mlsched release {job}", "ann")
    finish(machine, "frozen", job, "ann")


def test_nothing_escapes_when_a_supervisor_is_killed(machine):
    script = (
        "touch /dev/shm/a $TMPDIR/b; (env -i setsid sleep 987 &); echo $PPID > above; sleep 987"
    )
    job = machine.submit(script, user="ann")
    eventually(lambda: machine.succeeds("test -s /home/ann/above"))
    machine.run("kill -9 $(cat /home/ann/above)")
    assert machine.reaches(job, "failed")["reason"] == "supervisor_lost"
    assert not machine.succeeds("pgrep -f 'slee[p] 987'")
    assert machine.run("find /dev/shm /tmp /sys/fs/cgroup/mlsched.slice/*/ -user ann") == ""


def test_users_see_staged_data_and_none_of_each_others_scratch(machine):
    machine.run("mkdir /dev/shm/data; echo rows > /dev/shm/data/train", "ann")
    job = machine.submit("touch /dev/shm/own $TMPDIR/own; sleep 600", user="ann")
    eventually(lambda: machine.succeeds("ls /tmp/mlsched-*/own"))
    script = "cat /dev/shm/data/train; ls /dev/shm; ls /tmp/mlsched-*/own 2>/dev/null || true"
    assert machine.output(script, user="bob").split() == ["rows", "data"]
    machine.run(f"mlsched cancel {job}; rm -r /dev/shm/data", "ann")


@pytest.mark.parametrize("lingers", [False, True])
def test_a_laptop_without_root_enforces_what_it_can(machine, lingers):
    name = f"own{lingers}".lower()
    machine.run(f"systemctl stop mlsched; useradd -m -p '*' -s /bin/bash {name}")
    machine.run(f"loginctl enable-linger {name}" * lingers)
    machine.run("mlsched up --detach", name)
    found = findings(machine, name)
    assert (found["memory limits"], found["/dev/shm"]) == ("ok" if lingers else "note", "note")
    job = machine.submit(f"exec 3> /dev/shm/left; {fill(300)}; sleep 60", "--mem 100M", name)
    failed = machine.reaches(job, "failed", name)
    assert failed["reason"] == "out_of_memory"
    assert failed["tasks"][0]["mem_enforcement"] == ("cgroup" if lingers else "polling")
    assert machine.run("mlsched down; ls /dev/shm", name) == ""
