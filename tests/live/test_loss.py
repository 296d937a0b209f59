"""Loss deciding who runs, and when to stop."""

import re
import sys

import pytest

from tests.cluster import gate, printed, python, reaches, until

#: Trains until its gate exists. It saves when asked, unless told to forget.
TRAINER = """
import os, sys, time, mlsched
shape, gate, *forgetful = sys.argv[1:]
saved = os.path.join(os.environ["MLSCHED_CHECKPOINT_DIR"], "step")
step = int(open(saved).read()) if os.path.exists(saved) and not forgetful else 0
print("from", step)
while not os.path.exists(gate):
    step += 1
    mlsched.report(step=step, loss=max(0.5, 3 - step / 2) if shape == "flat" else 1e5 - 100 * step)
    if mlsched.should_stop():
        with open(saved, "w") as file:
            file.write(str(step))
        print("saved", step)
        break
    time.sleep(0.02)
"""
QUICK = ("--set=min_run=0.5s", "--set=min_run_startups=0")


def trainer(*arguments):
    return [*python(TRAINER), *map(str, arguments)]


@pytest.mark.parametrize("shapes", [("flat", "falling"), ("falling", "flat")])
def test_of_two_equal_jobs_the_one_that_has_stopped_learning_gives_way(
    make_cluster, tmp_path, shapes
):
    cluster = make_cluster().up("--cpus=2", *QUICK)
    jobs = {
        shape: cluster.submit(trainer(shape, tmp_path / "go"), preemptible=True) for shape in shapes
    }
    flat, falling = jobs["flat"], jobs["falling"]
    until(lambda: falling.refresh().priority > flat.refresh().priority + 1)
    newcomer = reaches(cluster.submit(gate(tmp_path / "go")), "running")
    assert (flat.refresh().state, falling.refresh().state) == ("queued", "running")

    newcomer.cancel()
    step = printed(flat, "saved").split("saved ")[1].split()[0]
    printed(flat, f"from {step}")
    (tmp_path / "go").touch()
    assert [(job.wait(60).state, job.attempts) for job in (flat, falling)] == [
        ("succeeded", 2),
        ("succeeded", 1),
    ]
    steps = [point["step"] for point in flat.metrics()]
    assert steps == list(range(1, len(steps) + 1))


def test_a_job_that_restarts_from_zero_is_suspended_from_then_on(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=1", *QUICK)
    job = cluster.submit(trainer("flat", tmp_path / "go", "forgetful"), preemptible=True)
    until(job.metrics)
    reaches(cluster.submit(["true"], urgency=10), "succeeded")
    until(lambda: job.why()["restarts_from_zero"])
    reaches(cluster.submit(["true"], urgency=10), "succeeded")
    (tmp_path / "go").touch()
    assert (job.wait(60).state, job.attempts, job.suspensions) == ("succeeded", 2, 1)


def test_a_young_job_that_cannot_be_suspended_is_signalled_and_keeps_its_snapshot(
    make_cluster, tmp_path
):
    cluster = make_cluster().up("--cpus=1", *QUICK)
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(
        "import os, signal, sys, time\n"
        "with open('/proc/self/comm', 'w') as name: name.write('pt_nccl_watchdg')\n"
        "if os.path.exists('saved'): sys.exit(print('resumed'))\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(time.sleep(0.5) or open('saved', "
        "'w').close()))\n"
        "print('ready'); time.sleep(600)\n"
    )
    wrapper = ["sh", "-c", '"$0" train.py; true', sys.executable]
    job = cluster.submit(wrapper, cwd=project, snapshot=True, preemptible=True)
    printed(job, "ready")
    cluster.submit(["true"], urgency=10)
    assert (job.wait(60).state, job.attempts) == ("succeeded", 2)
    assert job.logs() == "ready\n[mlsched: attempt 1 ended here: preempted]\nresumed\n"


def test_a_converged_job_is_asked_and_saves(cluster, tmp_path):
    job = cluster.submit(trainer("flat", tmp_path / "never"), stop="converged").wait(60)
    assert (job.state, job.reason, job.exit_code) == ("succeeded", "converged", 0)
    assert "saved" in job.logs()


def test_a_job_that_crashes_while_saving_has_failed(cluster):
    code = (
        "import mlsched, time\nwhile not mlsched.should_stop(): mlsched.report(loss=0.1); "
        "time.sleep(0.05)\n1 / 0"
    )
    job = cluster.submit(python(code), stop="target", target=1).wait(60)
    assert (job.state, job.reason) == ("failed", "exit_code")


def test_a_printed_validation_loss_decides_the_target(cluster):
    code = (
        "import time\nfor e in range(1, 9999): print(f'epoch {e} loss 0.01 val_loss {10 / e}'); "
        "time.sleep(0.02)"
    )
    job = cluster.submit(python(code), stop="target", target=0.5, stop_unsaved=True).wait(60)
    assert job.reason == "target"
    assert job.metrics()[-1]["val_loss"] <= 0.5


def test_nans_end_only_a_job_with_a_stop_rule(cluster, tmp_path):
    code = "import time\nwhile True: print('step 1 loss nan'); time.sleep(0.02)"
    ruled, free = cluster.submit(python(code), stop="converged"), cluster.submit(python(code))
    assert (ruled.wait(60).state, ruled.reason) == ("failed", "diverged")
    until(lambda: len(free.metrics()) > 30)
    assert free.refresh().state == "running"


def test_status_names_the_metric_with_its_own_step_and_shows_progress_and_nan(cluster, tmp_path):
    script = (
        "echo 'step 10/200 loss 0.9 val_loss 0.8'; echo 'step 50/200 loss 0.7'; "
        "until [ -e go ]; do sleep 0.05; done; echo 'step 60/200 loss nan'; sleep 600"
    )
    job = cluster.submit(["sh", "-c", script], cwd=tmp_path)

    def row_at(step):
        until(lambda: cluster.json("show", job.id)["step"] == step)
        return next(r for r in cluster.run("status").stdout.splitlines() if f"{job.id} " in r)

    assert re.search(r"25%.* 10 +val_loss 0\.8 ", row_at(50))
    (tmp_path / "go").touch()
    assert re.search(r"30%.* 60 +loss NaN ", row_at(60))
    shown = cluster.json("show", job.id)
    assert (shown["value"], shown["best"], shown["progress"]) == (None, 0.8, 0.3)


def test_best_covers_the_reports_that_a_flood_loses(cluster):
    flood = "for n in range(200_000): mlsched.report(n, loss=0.25 if n == 123_457 else 1 + n % 7)"
    job = cluster.submit(python(f"import mlsched\n{flood}")).wait(60)
    assert len(job.metrics()) < 50_000
    assert cluster.json("show", job.id)["best"] == 0.25


def test_a_bar_gives_the_total_and_so_the_time_left(cluster):
    bar = r"\r{n // 10}%|#| {n}/1000 [00:01<00:09, 9it/s, loss={1 / n:.4f}]"
    loop = f"for n in range(1, 101): print(f'{bar}', end=''); time.sleep(0.02)"
    job = cluster.submit(python(f"import time\n{loop}\nprint(); time.sleep(600)"))
    shown = until(lambda: (s := cluster.json("show", job.id))["step"] == 100 and s)
    assert shown["progress"] == 0.1
    assert shown["remaining_seconds"] > 9


def test_a_script_that_reports_its_rate_is_stopped_only_once_that_is_spent(cluster):
    code = """
import time, mlsched
for step in range(1, 1001):
    mlsched.report(step=step, loss=max(0.5, 3 - step / 2), lr=0.1 if step < 150 else 0.001)
    time.sleep(0.01)
    if mlsched.should_stop():
        break
"""
    job = cluster.submit(python(code), stop="converged", steps=1000, family="rates").wait(60)
    shown = cluster.json("show", job.id)
    assert (job.reason, 150 < shown["step"] < 1000) == ("converged", True)
    assert "saved about" in cluster.run("show", job.id).stdout
    (used,) = cluster.json("usage")
    assert used["saved_core_hours"] >= shown["saved_seconds"] / 3601 > 0
    assert "stop rules saved about" in cluster.run("usage").stdout


def test_show_says_what_a_rule_would_have_saved(cluster):
    code = "for n in range(1, 101): print(f'epoch {n}/100 loss {max(0.5, 3 - n / 2)}')"
    job = cluster.submit(python(code), family="hindsight").wait(60)
    assert 5 < cluster.json("show", job.id)["hindsight"]["step"] < 80
    assert "--stop converged would have ended it near step" in cluster.run("show", job.id).stdout
