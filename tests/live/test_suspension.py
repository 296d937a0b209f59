"""Suspending real processes."""

import os
import signal
import sys

import psutil

from tests.cluster import gate, is_alive, printed, python, reaches, until

#: It never saves until its end, and knows nothing of mlsched. It pauses at each gate in argv.
TRAINING = """
import hashlib, os, sys, time, torch
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(640, 8), torch.randn(640, 1))
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    for step, (x, y) in enumerate(torch.utils.data.DataLoader(data, 8, True, num_workers=1)):
        optimizer.zero_grad()
        ((model(x) - y) ** 2).mean().backward()
        optimizer.step()
        if step == 10 and sys.argv[1:]:
            print("midway", epoch, flush=True)
            while not os.path.exists(f"{sys.argv[1]}/{epoch}"):
                time.sleep(0.02)
weights = torch.cat([each.detach().flatten() for each in model.parameters()])
print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest())
"""


def tree(job):
    top = psutil.Process(job.tasks[0]["pid"])
    return [top, *top.children(recursive=True)]


def is_frozen(job):
    return {each.status() for each in tree(job)} <= {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}


def test_a_torch_script_gives_way_three_times_and_ends_with_the_same_weights(
    make_cluster, tmp_path
):
    cluster = make_cluster().up("--cpus=1", "--gpus=0", "--set=min_run=0", "--set=preemptible=true")
    job = cluster.submit([*python(TRAINING), tmp_path])
    for epoch in range(3):
        printed(job, f"midway {epoch}", 120)
        go = tmp_path / f"urgent-{epoch}"
        urgent = reaches(cluster.submit(gate(go), urgency=10, preemptible=False), "running")
        assert (job.refresh().state, is_frozen(job)) == ("suspended", True)
        assert not urgent.why()["preemptible"]
        (tmp_path / str(epoch)).touch()
        go.touch()
    undisturbed = cluster.submit(python(TRAINING), preemptible=False)
    weights = [each.wait(120).logs().partition("weights ")[2] for each in (job, undisturbed)]
    assert weights[0] == weights[1] != ""
    assert (job.state, job.attempts, job.suspensions) == ("succeeded", 1, 3)


def test_a_paused_job_frees_its_cores_and_its_time_does_not_run(cluster, tmp_path):
    job = reaches(cluster.submit(gate(tmp_path / "go"), cpus=2, time="8s"), "running")
    assert "is suspended" in cluster.run("pause", job.id).stderr
    assert "paused until" in cluster.run("status").stdout
    assert cluster.submit(["sleep", "8"], cpus=2).wait(60).state == "succeeded"
    os.kill(job.refresh().tasks[0]["pid"], signal.SIGCONT)
    until(lambda: is_frozen(job))
    (tmp_path / "go").touch()
    cluster.run("release", job.id)
    assert job.wait(60).state == "succeeded"
    assert cluster.json("show", job.id)["run_seconds"] < job.finished_at - job.started_at - 8


def test_it_goes_on_with_whichever_core_is_free(cluster):
    job = reaches(cluster.submit(["sh", "-c", "sleep 600 & sleep 600"]), "running")
    before = job.tasks[0]["cpus"]
    job.pause()
    assert reaches(cluster.submit(["sleep", "600"]), "running").tasks[0]["cpus"] == before
    after = reaches(job.release(), "running").tasks[0]["cpus"]
    assert after != before or len(os.sched_getaffinity(0)) == 1
    assert {tuple(each.cpu_affinity()) for each in tree(job)} == {tuple(after)}


def test_a_gang_is_paused_and_cancelled_as_one(cluster):
    job = reaches(cluster.submit(["sleep", "600"], workers=2), "running").pause()
    pids = [task["pid"] for task in job.tasks]
    assert {psutil.Process(pid).status() for pid in pids} == {psutil.STATUS_STOPPED}
    assert job.cancel().wait(60).state == "cancelled"
    assert not any(map(is_alive, pids))


def test_it_stays_suspended_through_the_loss_of_each_daemon_and_a_restart(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=1", "--gpus=0")
    job = reaches(cluster.submit(gate(tmp_path / "go")), "running").pause()
    (tmp_path / "go").touch()
    for role in "node", "scheduler", "redis":
        cluster.kill(role)
    cluster.run("restart")
    assert cluster.submit(["true"]).wait(60).state == "succeeded"
    job = cluster.client.job(job.id)
    assert (job.state, is_frozen(job)) == ("suspended", True)
    assert (job.release().wait(60).state, job.attempts) == ("succeeded", 1)


def test_torch_distributed_is_left_running_as_it_would_time_out(isolated, tmp_path):
    cluster = isolated("--cpus=1")
    code = (
        "import time, torch.distributed as d; "
        f"d.init_process_group('gloo', 'file://{tmp_path}/meet', world_size=1, rank=0); "
        "print('ready', flush=True); time.sleep(600)"
    )
    job = cluster.submit([sys.executable, "-c", code], preemptible=True)
    printed(job, "ready", 120)
    assert "torch.distributed" in cluster.run("pause", job.id, status=1).stderr
    assert (job.refresh().state, is_frozen(job)) == ("running", False)
    assert "torch.distributed" in job.why()["unsuspendable"]
