"""Other people's kind of script, in an environment that has their frameworks and no mlsched."""

import json
import os
import subprocess
from pathlib import Path

from tests.cluster import gate, reaches, until

ROOT = Path(__file__).parents[2]
#: `make test-trainers` installs it.
PYTHON = os.environ.get("TRAINERS_PYTHON", str(ROOT / ".venv-trainers/bin/python"))
#: For a script that imports our callbacks.
WITH_MLSCHED = {"PYTHONPATH": str(ROOT)}
SCRIPTS = Path(__file__).with_name("scripts")
EAGER = ("--set=min_run=1s", "--set=min_run_startups=0")
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SECONDS = 240


class Training:
    def __init__(self, kind, folder):
        """`kind` is the script's framework, and for Keras also its backend."""
        self.framework, _, backend = kind.partition("-")
        self.folder, self.env = folder, {"KERAS_BACKEND": backend}
        self.validation = "eval_loss" if kind == "transformers" else "val_loss"
        folder.mkdir(parents=True)

    def command(self, *arguments, launcher=()):
        script = "with_" * (self.framework not in ("plain", "sized")) + f"{self.framework}.py"
        return [PYTHON, *launcher, str(SCRIPTS / script), *arguments]

    def submit(self, cluster, *arguments, launcher=(), env=None, **options):
        command = self.command(*arguments, launcher=launcher)
        return cluster.submit(command, cwd=self.folder, env=self.env | (env or {}), **options)

    def run_outside(self, *arguments):
        env = {name: value for name, value in os.environ.items() if not name.startswith("MLSCHED_")}
        # As in a job with one core, so that sums round alike.
        env |= self.env | {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}
        subprocess.run(
            self.command(*arguments), env=env, cwd=self.folder, check=True, timeout=SECONDS
        )
        return self

    def fetch_for_offline_use(self):
        """The hub cannot be reached from a network namespace. Returns the job's variables."""
        if self.framework == "transformers":
            code = f"import transformers as t; t.pipeline('feature-extraction', {MODEL!r})"
            subprocess.run([PYTHON, "-c", code], check=True, timeout=SECONDS)
        return {"HF_HUB_OFFLINE": "1"}

    def _lines(self, name):
        path = self.folder / f"{name}.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def steps(self, run=0, rank=0):
        return [step for number, step in self._lines(f"steps-{rank}") if number == run]

    def models(self):
        """The last one of each run."""
        return list({model["run"]: model for model in self._lines("models-0")}.values())

    def results(self):
        return [(model["weights"], model["score"]) for model in self.models()]

    def hold(self):
        (self.folder / "hold").touch()

    def release_once_asked(self, cluster, job, tasks=1):
        homes, pattern = cluster.home.parent, f"*/nodes/*/*/tasks/{job.id}.*/control/stop"
        until(lambda: len(list(homes.glob(pattern))) == tasks or job.refresh().finished_at)
        (self.folder / "hold").unlink()

    def holds(self, job):
        until(lambda: (self.folder / "holding").exists() or job.refresh().finished_at, SECONDS)
        assert not job.finished_at, job.logs()

    def preempt(self, cluster, job, cpus=1, tasks=1):
        """Returns what lets the job run again."""
        self.holds(job)
        urgent = cluster.submit(gate(self.folder / "open"), urgency=10, cpus=cpus)
        self.release_once_asked(cluster, job, tasks)
        reaches(urgent, "running")
        until(lambda: job.refresh().state != "stopping")
        assert job.state == "queued", job.logs()
        return (self.folder / "open").touch


def succeeds(job):
    assert job.wait(SECONDS).state == "succeeded", (job.reason, job.logs())
    assert "is left alone" not in job.logs()
    return job


def series(job, name):
    return [(point["step"], point[name]) for point in job.metrics() if name in point]


def from_one_to(last):
    return list(range(1, last + 1))
