import re

import pytest


@pytest.mark.timeout(600)
def test_the_demo_trains_all_five_families_with_a_preemption_and_an_early_stop(
    make_cluster, tmp_path
):
    demo = make_cluster(env={"TMPDIR": str(tmp_path)}).spawn("demo")
    summary, events = demo.communicate()
    assert demo.returncode == 0, events
    accuracy = {
        name: float(value) for name, value in re.findall(r"(\w+) +succeeded +([\d.]+)%", summary)
    }
    assert accuracy.keys() == {"alexnet", "resnet", "mlp", "lstm", "svm"}
    assert min(accuracy.values()) > 90
    assert re.search(r"Early stops: [1-9].*Preemptions: [1-9]", summary)
    assert not list(tmp_path.glob("mlsched-demo-*"))
