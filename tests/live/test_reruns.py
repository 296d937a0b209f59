"""Reruns with other options, in their old order, from their old checkpoints; and frozen code."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import gate, printed, reaches, until

COUNT = 'cd "$MLSCHED_CHECKPOINT_DIR"; echo "$KEPT$CHANGED" >> turns; cat turns'


def rerun(cluster, *arguments, **options):
    done = cluster.run("rerun", *arguments, **options)
    return [cluster.client.job(each) for each in done.stdout.split()], done.stderr


def test_options_override_the_old_ones_and_resume_keeps_the_folder(cluster):
    first = cluster.submit(COUNT, env={"KEPT": "a", "CHANGED": "1"}, urgency=2).wait(60)
    (second,), _ = rerun(cluster, first.id, "--resume", "--env=CHANGED=2", "--name=again", "--hold")
    assert "already" in rerun(cluster, first.id, "--resume", status=2)[1]
    assert (second.release().wait(60).logs(), second.name) == ("a1\na2\n", "again")
    assert cluster.json("show", second.id)["urgency"] == 2
    assert second.rerun(resume=True).wait(60).logs() == "a1\na2\na2\n"
    assert second.rerun().wait(60).logs() == "a2\n"
    assert "--time" in rerun(cluster, first.id, "--time=soon", status=2)[1]


def test_each_job_of_an_array_resumes_in_its_own_folder(cluster):
    array = cluster.submit(COUNT, sweep="n=1,2", env={"KEPT": "{n}"}).wait(60)
    again = array.rerun(all=True, resume=True).wait(60)
    assert [job.logs() for job in again.jobs()] == ["1\n1\n", "2\n2\n"]


@pytest.mark.parametrize("at_once", [True, False])
def test_a_rerun_waits_for_the_rerun_of_what_it_came_after(cluster, tmp_path, at_once):
    (opened := tmp_path / "open").touch()
    train = cluster.submit(gate(opened)).wait(60)
    evaluate = cluster.submit(["true"], after=train.id).wait(60)
    opened.unlink()
    if at_once:
        (training, evaluating), _ = rerun(cluster, evaluate.id, train.id)
    else:
        training, evaluating = train.rerun(), evaluate.rerun()
    reaches(training, "running")
    until(lambda: evaluating.why()["waiting"] == f"after {training.id}")
    opened.touch()
    assert evaluating.wait(60).started_at >= training.refresh().finished_at


def test_the_order_holds_across_a_job_that_is_left_out(cluster):
    first = cluster.submit(["true"]).wait(60)
    last = cluster.submit(["true"], after=cluster.submit(["true"], after=first.id).id).wait(60)
    (head, tail), said = rerun(cluster, first.id, last.id, "--hold")
    assert f"after {head.id}" in said.splitlines()[-1]
    assert tail.id in said.splitlines()[-1]


def test_what_came_after_a_failure_is_not_rerun_alone(cluster):
    train = cluster.submit(["false"], hold=True)
    evaluate = cluster.submit(["true"], after=train.id)
    train.release()
    assert f"{train.id} did not succeed" in rerun(cluster, evaluate.wait(60).id, status=2)[1]


def test_a_rerun_says_when_it_gets_other_code(cluster, tmp_path):
    (tmp_path / "train.py").write_text("import model")
    (tmp_path / "model.py").write_text("open('results.yaml', 'w')")
    jobs = [
        cluster.submit([sys.executable, "train.py"], cwd=tmp_path, snapshot=each)
        for each in (False, True)
    ]
    live, frozen = (job.wait(60).id for job in jobs)
    assert "changed" not in rerun(cluster, live, "--hold")[1]
    (tmp_path / "model.py").write_text("print('new')")
    assert "gets the new code: model.py\n" in rerun(cluster, live)[1]
    (old,), said = rerun(cluster, frozen)
    assert ("changed" in said, old.wait(60).logs()) == (False, "")
    (new,), said = rerun(cluster, frozen, "--snapshot")
    assert ("changed" in said, new.wait(60).logs()) == (True, "new\n")


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, capture_output=True, check=True
    )
    return done.stdout.decode().strip()


@pytest.mark.parametrize("layout", ["src", "."], ids=["path", "finder"])
def test_a_snapshot_freezes_an_editable_install_and_records_its_commit(cluster, tmp_path, layout):
    project, venv = tmp_path / "project", tmp_path / "venv"
    (package := project / layout / "net").mkdir(parents=True)
    (project / "scripts").mkdir()
    (project / "scripts/train.py").write_text("import net, net.built; print(net.WIDTH)")
    (project / ".gitignore").write_text("built.py\n*.egg-info\n")
    (project / "pyproject.toml").write_text(
        '[project]\nname = "net"\nversion = "1"\n'
        f'[tool.setuptools.packages.find]\nwhere = ["{layout}"]\ninclude = ["net"]\n'
    )
    (package / "__init__.py").write_text("WIDTH = 'committed'\n")
    (package / "built.py").touch()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install = [
        "install",
        "-q",
        "--no-index",
        "--no-build-isolation",
        "--prefix",
        venv,
        "-e",
        project,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    for command in (("init",), ("add", "."), ("commit", "-m", "First")):
        git(project, *command)
    (package / "__init__.py").write_text("WIDTH = 'submitted'\n")
    (project / "new.txt").write_text("not tracked")
    command = [venv / "bin/python", "scripts/train.py"]
    job = cluster.submit(command, cwd=project, snapshot=True, hold=True)
    (package / "__init__.py").write_text("WIDTH = 'edited later'\n")
    assert printed(job.release(), "\n") == "submitted\n"
    shown = cluster.json("show", job.wait(60).id)
    assert shown["snapshot"] == {"commit": git(project, "rev-parse", "HEAD"), "has_edits": True}
    git(project, "reset", "--hard")
    (project / "new.txt").unlink()
    git(project, "apply", Path(shown["tasks"][0]["workdir"], "mlsched-snapshot.diff"))
    assert (package / "__init__.py").read_text() == "WIDTH = 'submitted'\n"
    assert (project / "new.txt").read_text() == "not tracked"
