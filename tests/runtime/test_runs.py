"""How a trainer's ranks agree, with the other rank's numbers given by the test."""

from pathlib import Path

import pytest

from mlsched.runtime import step_folders
from mlsched.runtime.hooks.groups import Group
from mlsched.runtime.hooks.runs import ALL, TrainingRun


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("MLSCHED_CONTROL_DIR", str(tmp_path))
    monkeypatch.setenv("MLSCHED_CHECKPOINT_DIR", str(tmp_path / "line"))

    def start(*others, write=lambda draft, why: (draft / "state").write_text("whole"), **options):
        waiting, group = list(others), Group(0, 2)

        def total(own):
            other = waiting.pop(0) if waiting else [0] * len(own)
            return [a + b for a, b in zip(own, other, strict=True)]

        group.total = total
        return TrainingRun(tmp_path / "line", group, step=0, write=write, allows=ALL, **options)

    return start


def test_a_stop_that_only_another_rank_heard_counts_and_damage_is_not_hidden(start, tmp_path):
    run = start([1, 0], [1, 0, 0, 0, 0], save_every=300)
    assert run.agree()
    (tmp_path / "stop").write_text("preempted")
    with pytest.raises(SystemExit):
        run.act(7)
    Path(step_folders.newest("state")).unlink()
    with pytest.raises(RuntimeError, match="remove them to start afresh"):
        step_folders.newest("state")


def test_ranks_that_resumed_at_different_steps_fail(start):
    with pytest.raises(RuntimeError, match="share one `storage` folder"):
        start([1, 40], save_every=300)


def test_fast_steps_share_an_exchange(start):
    run = start()
    assert sum(run.agree() for _ in range(1000)) < 500


def test_a_save_that_nobody_asked_for_may_fail_and_training_goes_on(start, tmp_path, capsys):
    def write(draft, why):
        raise OSError("No space left on device")

    start(write=write).finish(7)
    assert "No space left on device" in capsys.readouterr().err
    assert not step_folders.newest_first(tmp_path / "line")
