import pytest

from mlsched.learn import weights
from tests.learn.test_training import _few_episodes_to_judge_by, train  # noqa: F401
from tests.learn.traces import write_history
from tests.sim.runs import command


def held_out(result):
    return {each["policy"]: each["avg_jct"] for each in result["held_out"]}


def test_mlf_rl_improves_on_its_start_and_its_file_runs(capsys, tmp_path):
    trace, out = write_history(tmp_path / "past.csv"), tmp_path / "own.safetensors"
    scores = held_out(
        train(capsys, "mlf-rl", trace, "--teacher=fifo", "--iterations=4", "--out", out)
    )
    assert scores["imitation"] == pytest.approx(scores["fifo"], rel=0.1)
    assert scores["mlf-rl"] < 0.8 * scores["imitation"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["own.png", out.name, trace.name]
    assert "--iterations=4" in weights.describe(out.read_bytes())["command"]
    own, fifo = command(capsys, trace, "--policy=mlf-rl,fifo", "--model", out)
    assert own["avg_jct"] < fifo["avg_jct"]


@pytest.mark.timeout(600)
def test_dl2_improves_on_its_start(capsys, tmp_path):
    # One run this short can lose, and which seed does depends on how the processor rounds.
    options = ("--jobs=6", "--cluster=3x2", "--round=1200", "--iterations=3")
    runs = [
        held_out(train(capsys, "dl2", *options, f"--seed={seed}", "--out", tmp_path / str(seed)))
        for seed in range(3)
    ]
    assert sum(run["dl2"] for run in runs) < 0.97 * sum(run["imitation"] for run in runs)
