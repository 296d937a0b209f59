"""The architecture page names files that exist, and its examples run."""

import re
from pathlib import Path

from mlsched.cli.parser import Parser
from mlsched.model.assignment import Assignment
from mlsched.seams import TaskContext
from tests.scenario import Scenario, job_spec, node_spec

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()


def test_the_table_of_folders_has_every_package_and_no_other():
    table = PAGE.split("| Folder |")[1].split("\n\n")[0]
    cells = " ".join(re.findall(r"^\|([^|]*)", table, re.M))
    packages = {path.parent.name for path in ROOT.glob("mlsched/*/__init__.py")}
    assert set(re.findall(r"`mlsched/(\w+)`", cells)) == packages


def test_every_path_that_it_names_exists():
    paths = re.findall(r"`((?:mlsched|workers|beat|tests)/[\w/.]+)`", PAGE)
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / path).exists()] == []


def example(name):
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if name in block)
    exec(code, names := {})
    return names[name]


def test_its_policy_runs():
    story = Scenario(node_spec(cpus=2, gpus=2), policy=example("Smallest")())
    first, large, small = (story.submit(gpus=gpus, cpus=1) for gpus in (2, 2, 1))
    story.end(first)
    assert (large.state, small.state, story.cluster.policy_error) == ("queued", "running", None)


def test_its_driver_runs():
    task = TaskContext(Assignment("ann-1.1.3", job_spec(), (0,), (), 0, 1, 0), (), "/", None)
    assert example("Nsight")().command(task) == ["nsys", "profile", "--output=rank-3", "train.py"]


def test_its_command_runs(cluster, capsys):
    cluster.submit(["true"], hold=True).hold()
    example("count")(Parser("count", "count jobs", [f"--url={cluster.url}"]))
    assert capsys.readouterr().out == "1\n"
