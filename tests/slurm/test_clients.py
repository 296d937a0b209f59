"""Slurm's clients, unmodified, in an environment without mlsched."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CLIENTS = Path(__file__).parent / "clients"
PROGRAMS = Path(__file__).parents[2] / ".venv-clients/bin"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def client(lab, tmp_path):
    """Runs a command. Returns what it printed, and the jobs that it submitted, once ended."""
    shutil.copytree(CLIENTS, tmp_path, dirs_exist_ok=True)
    path = os.pathsep.join([str(PROGRAMS), lab.variables["PATH"]])
    variables = lab.variables | {"PATH": path, "HOME": str(tmp_path), "LANG": "C.UTF-8"}

    def run(command, status=0):
        before = {job.id for job in lab.client.jobs(all=True)}
        terms = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True}
        done = subprocess.run(command.split(), stdin=subprocess.DEVNULL, timeout=500, **terms)
        assert done.returncode == status, done.stdout + done.stderr
        jobs = [job.wait(60) for job in lab.client.jobs(all=True) if job.id not in before]
        return done.stdout.splitlines(), jobs

    yield run
    lab.cancel_all()


@pytest.mark.parametrize(
    ("story", "said", "ends"),
    [
        ("array", "[4, 9, 16] True", [("succeeded", 1)] * 3),
        ("ranks", "[(0, 4, 0, 2), (1, 4, 0, 2), (2, 4, 1, 2), (3, 4, 1, 2)]", [("succeeded", 1)]),
        ("failure", "True FAILED", [("failed", 1)]),
        ("cancel", "True CANCELLED", [("cancelled", 1)]),
        ("timeout", "(2, True)", [("succeeded", 2)]),
        ("interruption", "(2, True)", [("succeeded", 2)]),
    ],
)
def test_submitit(client, story, said, ends):
    lines, jobs = client(f"python with_submitit.py {story}")
    assert lines == ["slurm", said]
    assert [(job.state, job.attempts) for job in jobs] == ends


def test_a_hydra_multirun_has_its_losses_read(client, tmp_path):
    _, jobs = client("python with_hydra.py -m hydra/launcher=submitit_slurm +rate=0.1,0.2")
    assert [job.id for job in jobs] == [(tmp_path / f"{r}.result").read_text() for r in (0.1, 0.2)]
    assert [job.metrics()[0]["loss"] for job in jobs] == [0.1, 0.2]


def test_a_snakemake_workflow_goes_on_beside_a_failing_rule(client, tmp_path):
    quickly = "--slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    _, jobs = client(f"snakemake --executor slurm --jobs 4 --keep-going {quickly}", status=1)
    assert (tmp_path / "total.txt").read_text() == "a 2\nb 2\nn2\n"
    assert sorted(job.state for job in jobs) == ["failed", *["succeeded"] * 3]


def test_dask_jobqueue_scales_up_and_leaves_nothing(client):
    lines, jobs = client("python with_dask.py")
    assert lines == ["4950", "2"]
    assert [bool(job.finished_at) for job in jobs] == [True, True]


def test_parsl(client):
    lines, jobs = client("python with_parsl.py")
    assert (lines, len(jobs)) == (["2 RUNNING"], 1)


def test_psij(client):
    assert client("python with_psij.py")[0] == ["COMPLETED FAILED CANCELED 0 1 2 3"]
