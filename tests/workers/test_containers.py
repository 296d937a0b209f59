"""What a container gets. `tests/machines` runs the engines."""

from mlsched.model.assignment import Assignment
from mlsched.model.job import State
from mlsched.seams import TaskContext
from mlsched_workers.drivers.container import ContainerDriver
from mlsched_workers.supervisor.engines import folders_to_mount
from tests.scenario import Scenario, job_spec, node_spec


def test_variables_carry_over_unless_they_describe_the_host():
    spec = job_spec(image="a", mount="/var/data")
    task = TaskContext(Assignment("ann-1.1.0", spec, (0,), (), 0, 1, 0), (), "/tmp/work", None)
    kept = {"KEY": "/bm90IGEgcGF0aA/x", "DATA": "/var/data/a", "CUDA_LAUNCH_BLOCKING": "1"}
    dropped = {"PATH": "bin", "HF_HOME": "/var/database", "CONDA_DEFAULT_ENV": "a", "PEM": "a\nb"}
    given = kept | dropped | {"PYTHONPATH": "/usr/lib/python3:/tmp/work/src"}
    assert ContainerDriver().inherited(task, given) == kept | {"PYTHONPATH": "/tmp/work/src"}


def test_a_folder_within_another_is_mounted_only_if_it_leads_out(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "data").symlink_to("/var")
    order = {"home": [str(tmp_path)], "mounts": [f"{tmp_path}/project", f"{tmp_path}/data"]}
    assert folders_to_mount(order, None, None) == [str(tmp_path), f"{tmp_path}/data"]


def test_a_node_of_an_older_release_gets_no_job_with_an_image():
    story = Scenario(node_spec("n1", revision=0), node_spec("n2"))
    first, second, plain = story.submit(image="a"), story.submit(image="a"), story.submit()
    assert first.attempt.tasks[0].allocation.node == "n2"
    assert (second.state, plain.state) == (State.QUEUED, State.RUNNING)
