import json
from contextlib import closing

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from mlsched.cli.main import main  # noqa: E402
from mlsched.learn import weights  # noqa: E402
from mlsched.learn.episodes import EpisodeSource  # noqa: E402
from mlsched.learn.policies.model import NETWORKS  # noqa: E402
from mlsched.learn.training import LEARNERS, Training  # noqa: E402
from tests.learn.traces import write_history  # noqa: E402
from tests.surface.listing import check_json  # noqa: E402


@pytest.fixture(autouse=True)
def _few_episodes_to_judge_by(monkeypatch):
    monkeypatch.setattr("mlsched.learn.training._EPISODES", {"validation": 2, "held-out": 4})


def train(capsys, *arguments, status=0):
    assert main(["policy", "train", "--json", *map(str, arguments)]) == status
    output, messages = capsys.readouterr()
    return messages if status else json.loads(output)


def test_a_run_that_is_cut_short_resumes_to_the_same_weights(tmp_path):
    source = EpisodeSource(trace=write_history(tmp_path / "past.csv", 60))

    def cut(done):
        if done == 1:
            raise KeyboardInterrupt

    with closing(Training("mlf-rl", source, "fifo", 3, None, tmp_path / "run")) as whole:
        with pytest.raises(KeyboardInterrupt):
            whole.run(cut)
        saved = (tmp_path / "run").read_bytes()
        whole.run()
    last = weights.describe((tmp_path / "run").read_bytes())
    (tmp_path / "run").write_bytes(saved)
    with closing(Training("mlf-rl", source, "fifo", 3, None, tmp_path / "run")) as resumed:
        resumed.resume()
        assert resumed.done == 1
        resumed.run()
    assert weights.describe((tmp_path / "run").read_bytes()) == last
    np.testing.assert_equal(resumed._learner.model().tensors, whole._learner.model().tensors)


def test_imitation_alone_writes_weights_and_says_how_they_did(capsys, tmp_path):
    trace, out = write_history(tmp_path / "past.csv", 40), tmp_path / "own"
    check_json("Training", train(capsys, "mlf-rl", trace, "--iterations=0", "--out", out))
    assert weights.describe(out.read_bytes())["kind"] == "mlf-rl"


@pytest.mark.parametrize("kind", LEARNERS)
def test_numpy_scores_as_torch_does(kind):
    learner = LEARNERS[kind]()
    learner.start_from(model := weights.shipped(kind))
    for name, (width, _) in NETWORKS[kind].items():
        rows = 10 * torch.randn(7, width, generator=torch.Generator().manual_seed(0))
        expected = learner.networks[name](rows).detach().numpy()
        np.testing.assert_allclose(model.scores(name, rows.numpy()), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fifo"], "not a learned policy"),
        (["dl2", "--teacher=fifo"], "fifo cannot teach dl2; choose from auto, drf"),
        (["dl2", "past.csv"], "none allows a range"),
        (["mlf-rl", "short.csv"], "has 5 jobs, and training needs 40"),
        (["mlf-rl", "past.csv", "--out=past.csv"], "a file each"),
        (["mlf-rl", "past.csv", "--resume"], "cannot resume from mlf-rl.safetensors.run"),
        (["mlf-rl", "--out=no/such/file"], "cannot write"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = {write_history(tmp_path / "past.csv"), write_history(tmp_path / "short.csv", 5)}
    assert message in train(capsys, *arguments, status=2)
    assert set(tmp_path.iterdir()) == before
