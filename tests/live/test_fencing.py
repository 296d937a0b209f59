"""An attempt that was given up has stopped writing before the next one starts."""

import os
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from tests.cluster import frozen, is_alive, reaches, until

SOON = ("--set=node_timeout=4s", "--set=requeue_after=4s")
WRITER = (
    "until [ $MLSCHED_ATTEMPT = 2 ] && [ -e go ]; do echo $MLSCHED_ATTEMPT >> log; sleep 0.05; done"
)


def writers(folder):
    return (folder / "log").read_text().split() if (folder / "log").exists() else []


@pytest.mark.parametrize("fault", ["stopped", "frozen, other storage", "supervisor killed too"])
def test_two_attempts_never_write_at_once(make_cluster, tmp_path, fault):
    cluster = make_cluster().up("--nodes=0", *SOON)

    def join(name):
        storage = tmp_path / (name if "other storage" in fault else "shared")
        return cluster.join(cluster.url, name, "--cpus=1", f"--set=storage={storage}")

    first = join("a")
    job = reaches(cluster.submit(["sh", "-c", WRITER], cwd=tmp_path, preemptible=True), "running")
    stale = job.tasks[0]["pid"]
    join("b")
    with ExitStack() as stack:
        if fault == "stopped":
            first.terminate()
        else:
            stack.enter_context(frozen(first.pid))
        if fault == "supervisor killed too":
            psutil.Process(stale).parent().kill()
            until(lambda: list(tmp_path.glob("shared/*/.mlsched-stop-*")))
            count = len(writers(tmp_path))
            until(lambda: len(writers(tmp_path)) > count + 200)  # longer than the fixed wait
            os.killpg(stale, signal.SIGKILL)
        until(lambda: writers(tmp_path).count("2") > 10)
        assert not is_alive(stale)
    (tmp_path / "go").touch()
    assert job.wait(60).state == "succeeded"
    assert writers(tmp_path) == sorted(writers(tmp_path))
    assert bool(list(tmp_path.glob(".mlsched-*"))) == ("other storage" in fault)


def test_a_job_is_held_still_while_its_files_do_not_answer(monkeypatch, tmp_path):
    from mlsched_workers.supervisor import fence
    from mlsched_workers.supervisor.launch import Launch

    places = {"checkpoint_dir": f"{tmp_path}/job/checkpoints", "workdir": str(tmp_path)}
    fields = dict.fromkeys(Launch._fields) | places | {"may_restart": True, "submitted_at": 0}
    guard, now = fence.Fence(Launch(**fields), "ann-1.1.0"), fence._now()

    def stale_handle(folder, name):
        raise OSError(116, "Stale file handle")

    with subprocess.Popen(["sleep", "600"]) as job, monkeypatch.context() as outage:
        monkeypatch.setattr(fence.process_tree, "descendants", lambda _: [job.pid])
        monkeypatch.setattr(fence, "_now", lambda: now + 100)
        outage.setattr(fence, "_has", stale_handle)
        guard.watch()
        until(lambda: psutil.Process(job.pid).status() == "stopped")
        outage.undo()
        until(lambda: guard.watch() or psutil.Process(job.pid).status() != "stopped")
        job.kill()
