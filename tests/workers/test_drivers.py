"""A new driver is one file, and one line of the registry."""

from tests.cluster import reaches

DRIVER = """
from mlsched.seams import Driver

class Shouting(Driver):
    def command(self, task):
        if task.spec.name == "bad":
            raise ValueError("this driver cannot run that")
        return ["sh", "-c", 'echo "$WORD" "$@" | tr a-z A-Z', "-", *super().command(task)]

    def defaults(self, task):
        return {"WORD": f"rank {task.rank}"}
"""
REGISTER = """
from mlsched import registry
registry.LAUNCHERS["shout"] = registry.DRIVERS.paths["shout"] = "shouting:Shouting"
"""


def test_a_new_driver_needs_no_other_change(make_cluster, tmp_path):
    (tmp_path / "shouting.py").write_text(DRIVER)
    (tmp_path / "sitecustomize.py").write_text(REGISTER)
    cluster = make_cluster(env={"PYTHONPATH": str(tmp_path)}).up("--cpus=2")

    def submit(*options):
        printed = cluster.run("submit", "--launcher=shout", *options, "--", "hello").stdout
        return cluster.client.job(printed.strip())

    assert reaches(submit("--workers=2"), "succeeded").logs(task=1) == "RANK 1 HELLO\n"
    assert "this driver cannot run that" in reaches(submit("--name=bad"), "failed").message
