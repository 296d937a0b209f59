import re
import sys
from pathlib import Path

from tests.cluster import reaches

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_resumed_example_ends_as_an_undisturbed_one_does(cluster, tmp_path):
    def train(folder, epochs):
        (tmp_path / folder).mkdir(exist_ok=True)
        command = ["env", f"MLSCHED_CHECKPOINT_DIR={tmp_path / folder}", sys.executable, "svm.py"]
        return cluster.submit([*command, f"--epochs={epochs}"], cwd=EXAMPLES)

    whole = train("a", 4)
    reaches(train("b", 2), "succeeded")
    resumed = train("b", 4).wait(120).metrics()
    assert [point["step"] for point in resumed] == [3, 4]
    assert resumed[-1]["loss"] == whole.wait(120).metrics()[-1]["loss"]


def test_one_example_imports_nothing_of_ours():
    assert not re.search(
        r"^(import|from) (mlsched|digits)", (EXAMPLES / "mlp.py").read_text(), re.M
    )
