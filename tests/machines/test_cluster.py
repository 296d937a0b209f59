"""Three machines over TLS. Two share their storage over NFS, and the third does not."""

import pytest

from tests.machines.guests import eventually
from tests.machines.stories import add_user, finish, gated, install_head, join, nodes_are_up

ALL_REDUCE = """
import socket, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print("sum", total.item(), "on", socket.gethostname())
dist.destroy_process_group()
"""
MPI = """
import socket
from mpi4py import MPI
hosts = MPI.COMM_WORLD.allgather(socket.gethostname())
if MPI.COMM_WORLD.rank == 0:
    print("hosts", *sorted(hosts))
"""
BATCH = "#!/bin/bash\n#SBATCH --nodes=3 --cpus-per-task=1\nsrun hostname\n"
#: Goes on from its last line, and so shows whether two attempts ever write at once.
WRITER = """
until [ -e /shared/enough ]; do
    echo $MLSCHED_ATTEMPT $(hostname) >> $MLSCHED_CHECKPOINT_DIR/lines; sync; sleep 1
done
uniq $MLSCHED_CHECKPOINT_DIR/lines
"""
EXPORT = "/shared 10.1.0.0/24(rw,no_root_squash,no_subtree_check,fsid=1)"


@pytest.fixture(scope="module")
def machines(boot):
    with boot("lab", 3, cores=1) as guests:
        head, node2, node3 = guests
        head.write("/etc/exports", f"{EXPORT}\n")
        head.run("mkdir -m 1777 /shared; systemctl restart nfs-server")
        head.run("echo Y > /proc/fs/nfsd/v4_end_grace || true")
        node2.run("mkdir /shared; mount -t nfs4 head:/shared /shared; date -s '+3 hours'")
        node3.run("date -s '-20 minutes'")
        join_url = install_head(head, "--nodes 0")
        assert "rediss://" in join_url
        for guest in guests:
            storage = "--set storage=/shared/jobs --label nfs=yes" * (guest is not node3)
            join(guest, join_url, f"--label is={guest.name} {storage}")
        add_user(head, "ann", *guests)
        add_user(head, "bob", *guests)
        nodes_are_up(head, 3)
        yield guests


def logs_of_all(guest, job, tasks):
    return "".join(guest.run(f"mlsched logs {job} --task {n}", "ann") for n in range(tasks))


def test_torchrun_spans_machines_that_share_no_files(machines):
    head = machines[0]
    head.run("mkdir project", "ann")
    head.write("project/reduce.py", ALL_REDUCE, "ann")
    options = "--workers 3 --snapshot --cwd project"
    job = head.run(f"mlsched submit {options} -- /srv/torch/bin/torchrun reduce.py", "ann")
    head.run(f"mlsched wait {job}", seconds=2400)  # importing torch takes minutes here
    assert all(f"sum 6 on {guest.name}" in logs_of_all(head, job, 3) for guest in machines)


def test_mpi_spans_machines_without_ssh(machines):
    for guest in machines:
        guest.write("hosts.py", MPI, "ann")
    printed = machines[0].run("mlsched run --launcher mpi -- mpirun -np 3 python3 hosts.py", "ann")
    assert "hosts head node2 node3" in printed


def test_a_batch_script_runs_a_step_on_each_machine(machines):
    machines[0].write("job.sbatch", BATCH, "ann")
    printed = machines[0].run("mlsched run job.sbatch", "ann")
    assert sorted(printed.split()) == ["head", "node2", "node3"]


def test_slurms_commands_work_between_machines_and_inside_a_job(machines):
    node3 = machines[2]
    node3.run("mlsched slurm-commands bin", "ann")
    script = (
        "echo $(hostname) $(id -un) $(cat) $(getent hosts $(scontrol show hostnames | head -n 1))"
    )
    printed = node3.run(f"echo in | bin/srun -w head,node2 sh -c '{script}'", "ann")
    assert sorted(printed.splitlines()) == [
        f"{name} ann in 10.1.0.1 head" for name in ("head", "node2")
    ]
    inner = "sbatch -W -w node3 -o out --wrap 'id -un'"
    node3.run(f'bin/sbatch -W -w node2 --wrap "{inner}"', "ann")
    assert node3.run("cat out", "ann") == "ann"


def test_each_user_runs_as_their_account_and_cannot_touch_the_others_job(machines):
    head, node2, _ = machines
    job = gated(node2, "own", "--require is=node2 --env TOKEN=secret", "ann")
    folder = head.json(f"show {job}")["tasks"][0]["checkpoint_dir"]
    script = f"id -un; ls {folder} || echo closed; cat /proc/*/environ | grep -ac TOKEN=sec[r]et"
    assert head.output(f"({script}) 2>/dev/null; true", "--require is=head", "bob").split() == [
        *("bob", "closed", "0")
    ]
    for command in ("cancel", "logs"):
        assert not node2.succeeds(f"mlsched {command} {job}", "bob")
    finish(node2, "own", job, "ann")


def test_a_cut_cable_moves_only_the_job_that_allows_it(machines):
    head, node2, node3 = machines
    steady = gated(node3, "cable", "--require is=node3", "ann")
    head.run("mlsched drain head")
    mover = head.submit(WRITER, "--preemptible --require nfs=yes", "ann")
    eventually(lambda: head.succeeds(f"grep -q node2 /shared/jobs/*/{mover}/checkpoints/lines"))
    head.run("mlsched resume head")
    node2.cut_cable()
    node3.cut_cable()
    eventually(lambda: head.succeeds(f"grep -q head /shared/jobs/*/{mover}/checkpoints/lines"))
    assert head.json(f"show {steady}")["unreachable"]
    node2.mend_cable()
    node3.mend_cable()
    nodes_are_up(head, 3)
    eventually(lambda: not node2.succeeds("pgrep -f 'share[d]/enough'"))
    head.run("touch /shared/enough")
    head.reaches(mover, "succeeded")
    assert head.logs(mover).splitlines() == ["1 node2", "2 head"]
    finish(node3, "cable", steady, "ann")


@pytest.mark.parametrize("jump", ["+2 days", "-2 days"])
@pytest.mark.parametrize("whose", [0, 1])
def test_a_clock_that_jumps_disturbs_no_job(machines, whose, jump):
    head, node2, node3 = machines
    name = f"clock{whose}{jump[0]}"
    job = gated(node2, name, "--require is=node2 --preemptible --time 1h", "ann")
    machines[whose].run(f"date -s '{jump}'")
    assert head.output("sleep 20; echo served", "--require is=head", "ann") == "served"
    finish(node2, name, job, "ann")
    assert 20 < head.json(f"show {job}")["run_seconds"] < 600

    node3.cut_cable()
    nodes_are_up(head, 2)
    node3.mend_cable()
    nodes_are_up(head, 3)
