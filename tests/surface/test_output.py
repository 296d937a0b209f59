"""What commands print, jobs are given and monitors are sent has the names in the listing."""

import csv
import json
import os
import re
from unittest.mock import patch

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from mlsched.api.forecasts import hindsight_view
from mlsched.api.nodes import gpu_types, node_view
from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.api.why import why_view
from mlsched.cache import cli
from mlsched.cli.cluster import demo
from mlsched.cli.main import main
from mlsched.model.cache import CacheDomain, CachePoint, CacheProfile, CacheShare
from mlsched.model.family import Family, Speed
from mlsched.model.node import ForeignProcess, GpuReading, GpuSlot, Reading
from mlsched.model.progress import Curve, Progress
from mlsched.model.settings import Settings
from mlsched.serving.cli import tune
from mlsched.serving.latency import Profile
from mlsched.serving.service import Service, with_service
from mlsched.serving.tuning.search import Search
from mlsched.serving.tuning.simulation import Costs, SimulatedServer
from mlsched.serving.tuning.sizes import parse_sizes
from mlsched.web import prometheus
from mlsched.web.cluster_cache import CachedCluster
from mlsched_beat import webhooks
from tests.cluster import free_port, reaches, until
from tests.scenario import flattened
from tests.surface.listing import LISTED, ROOT, check, check_all, check_json, fields, listed

#: These take a service or torch, so the tests that have one at hand call `check_json`.
ELSEWHERE = (
    "Jupyter",
    "Tuned",
    "Served",
    "Load",
    "Calibration",
    "Estimate",
    "Deployment",
    "Applied",
    "Training",
)
PLAN = """
device = [{name = "t4", price = 1}]
[[model]]
name = "fits"
rate = 1
slo_ms = 100
profile = [{device = "t4", batch = 1, latency_ms = 12, compute = 40, memory = 20}]
[[model]]
name = "late"
rate = 1
slo_ms = 1
profile = [{device = "t4", batch = 1, latency_ms = 12, compute = 40, memory = 20}]
"""


class Witness:
    """Runs commands in this process, and remembers which objects they have shown."""

    def __init__(self, capsys):
        self.met, self._capsys = set(), capsys

    def see(self, name, content):
        self.met |= check_json(name, content)
        return content

    def printed(self, name):
        return self.see(name, json.loads(self._capsys.readouterr().out))

    def run(self, name, command, *words, status=0):
        assert main([command, "--json", *map(str, words)]) == status, self._capsys.readouterr()
        return self.printed(name)


def richer(node):
    """With the hardware that this machine may lack."""
    cards = (GpuSlot(0, "a", "T4", capability="7.5"), GpuSlot(1, "b", "A100"))
    spec = replace(node.spec, gpus=cards, caches=(CacheDomain(0, 8, 8.0),))
    gpu = GpuReading(percent=1, foreign=(ForeignProcess(1, "eve", "python", 1),))
    return replace(node, spec=spec, reading=Reading(gpus={"a": gpu}))


def see_jobs(witness, folder):
    run = witness.run
    (folder / "code").mkdir()
    job = run("Job", "submit", "--hold", "--", "echo", "step=1 loss=2")["id"]
    for command in ("hold", "status", "release", "wait", "cancel"):
        run("Job", command, *[job] * (command != "status"))
    again = run("Job", "rerun", job)[0]["id"]
    run("Job", "wait", again)
    run("Details", "show", job)
    run("Log", "logs", job)
    run("Why", "why", job)
    run("Point", "metrics", job)
    (folder / "past.log").write_text("step=1 loss=2")
    run("Replay", "replay", folder / "past.log")
    frozen = run("Job", "submit", "--snapshot", f"--cwd={folder / 'code'}", "--", "true")["id"]
    run("Fetched", "fetch", frozen, folder / "fetched")
    array = run("Job", "submit", "--sweep=x=1,2", "--hold", "--", "echo", "{x}")["id"]
    run("Job", "update", array, "--urgency=6")
    run("Array", "show", array)
    run("Trial", "leaderboard", array)
    run("Top", "top")
    run("Job", "cancel", array)
    saver = run("Job", "submit", "--", "sh", "-c", "touch $MLSCHED_CHECKPOINT_DIR/a")["id"]
    run("Job", "wait", saver)
    run("Folder", "clean")
    run("Use", "usage")
    run("Export", "history", "export", folder / "past.csv")
    run("Result", "simulate", folder / "past.csv", "--per-job", folder / "jobs.csv")
    for group, name in ("a history", "past.csv"), ("--per-job", "jobs.csv"):
        check(f"columns of {group}", next(csv.reader((folder / name).read_text().splitlines())))


def see_rare_parts(witness, session, job_id):
    """A real job and node, given what only other hardware or a long run would bring."""
    job, cluster = session.load(job_id), session.overview()
    (node,) = map(richer, cluster.nodes.values())
    mixed = cluster._replace(nodes={node.spec.name: node})
    witness.see("Node", node_view(node, mixed, gpu_types(mixed)))
    witness.see("Webhook", json.loads(webhooks._json_body(job_view(job, cluster), "", "end")))
    demo._summarise([demo._result(session, job)], 1.0, as_json=True)
    witness.printed("Demo")
    sweep = CacheProfile((CachePoint(1, 1, 1),))
    witness.see("Profile", cli._view("a", sweep, Family(profiles=(sweep,)), Settings(), 0))

    job.progress = Progress(Curve(flattened(49), last=0.5, best=0.5, step=49), step=49)
    job.spec = replace(job.spec, gpus=1)
    witness.see("Why", why_view(job, mixed, Family(speeds=(Speed(1, 0, 1, None, 1, "T4", 1),))))
    witness.see("Hindsight", hindsight_view(job, Family(), cluster.now))
    picture = CachedCluster(mixed, [job])
    found = {}
    for family in text_string_to_metric_families(prometheus.exposition(session, picture).decode()):
        name = family.name + "_total" * (family.type == "counter")
        found[name] = {family.type, *(label for each in family.samples for label in each.labels)}
    check_all("metric", found)

    task = job.attempt.tasks[0]
    task.allocation = replace(task.allocation, caches=(CacheShare(0, 1),))
    job.spec = with_service(job.spec, Service(1.0, 1))
    witness.see("Job", job_view(job, cluster))


def see_operations(witness, folder):
    run = witness.run
    node = run("Node", "nodes")[0]["name"]
    run("BookingDetails", "book", node, "--begin=9d", "--until=1h")
    run("Node", "drain", node)
    run("Node", "resume", node)
    run("Info", "info")
    run("Finding", "doctor")
    run("Policy", "policy", "list")
    run("Choice", "policy", "use", "fifo")
    run("Quota", "quota", "ann", "--gpus=1")
    run("Credential", "user", "add", "ann")
    run("User", "user", "list")
    run("Removal", "user", "remove", "ann")
    run("Commands", "slurm-commands", folder / "bin")
    run("Backup", "backup", folder / "backup")
    return node


def see_serving(witness, folder):
    (folder / "plan.toml").write_text(PLAN)
    witness.run("Proposal", "plan", folder / "plan.toml", status=1)
    rig = SimulatedServer(Costs(Profile((1,), (0.01,))), 0.1, 1).rig(parse_sizes("1", 1), 1)
    search = Search(rig := rig._replace(seconds=lambda rate: 50 / rate))
    witness.see("Tuning", tune._view(rig, search, search.best(rig.static), True, "eager"))


def test_json_fields_and_metrics(make_cluster, tmp_path, monkeypatch, capsys):
    cluster, witness = make_cluster(), Witness(capsys)
    monkeypatch.setenv("MLSCHED_HOME", str(cluster.home))
    monkeypatch.delenv("MLSCHED_URL", raising=False)
    monkeypatch.setattr("mlsched.api.admin.send.__defaults__", (60,))
    listen = f"--listen=127.0.0.1:{free_port()}"
    witness.see("Invitation", cluster.json("up", "--detach", "--cpus=2", "--gpus=0", listen))
    see_jobs(witness, tmp_path)
    witness.see("Job", cluster.json("run", "--", "true"))
    job = reaches(cluster.submit(["sleep", "600"], workers="1:2", steps=99), "running")
    session = Session(None)
    see_rare_parts(witness, session, job.id)
    session.close()
    job.cancel().wait(60)
    node = see_operations(witness, tmp_path)
    witness.run("Down", "down")

    monkeypatch.setenv("MLSCHED_HOME", str((second := make_cluster("second")).home))
    witness.run("Backup", "restore", tmp_path / "backup")
    witness.see("Info", second.json("up", "--detach", "--nodes=0"))
    until(lambda: second.node_states()[node] != "up")
    witness.run("Forgotten", "forget", node)

    see_serving(witness, tmp_path)
    assert not listed("json").keys() - witness.met - with_parts(ELSEWHERE)


def with_parts(names):
    inner = {part for name in names for part in fields(name).values() if part}
    return {*names, *(with_parts(inner) if inner else ())}


@pytest.mark.parametrize("name", ELSEWHERE)
def test_another_test_checks_it(name):
    assert any(f'check_json("{name}"' in path.read_text() for path in ROOT.glob("tests/*/*.py"))


def given(cluster, *words):
    """The variables of a job whose submitter has none."""
    with patch.dict(os.environ, {"MLSCHED_URL": cluster.url, "PATH": os.defpath}, clear=True):
        assert main(["submit", *map(str, words)]) == 0
    job = cluster.client.jobs()[-1].wait(60)
    assert job.state == "succeeded", job.logs()
    others = {"PATH", "PWD", "OLDPWD", "SHLVL", "LC_CTYPE", "_", *LISTED["internal variables"]}
    return set(re.findall(r"(?m)^([A-Z_]+)=", job.logs())) - others


def test_the_variables_of_a_job(make_cluster, tmp_path):
    own = make_cluster().up("--cpus=1", "--gpus=1", "--set=retry_delay=0")
    plain = given(own, "--", "env")
    found = {"to a job": plain}
    found["after other jobs"] = given(own, "--after=1", "--", "env") - plain
    found["in an array"] = given(own, "--array=0", "--", "env") - plain
    found["in a gang"] = (
        given(own, "--workers=1", "--batch=1:2", "--preemptible", "--", "env") - plain
    )
    script = tmp_path / "job.sbatch"
    script.write_text(
        "#!/bin/sh\n#SBATCH --array=0 -n 1 --gpus-per-task=1 --mem=1G\n"
        "env\n[ $SLURM_RESTART_COUNT ]"
    )
    names = given(own, "--retries=1", f"--cwd={tmp_path}", script)
    found["to a batch script"] = names - plain - found["in an array"]
    check_all("variables given", found)
