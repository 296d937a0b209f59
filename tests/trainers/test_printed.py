"""Libraries that are not hooked, read from what they really print."""

import json

import pytest

from tests.trainers.trainings import PYTHON, SCRIPTS, series, succeeds


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_give_their_validation_curve(one_core, tmp_path, library):
    job = succeeds(one_core.submit([PYTHON, SCRIPTS / "boosted.py", library], cwd=tmp_path))
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert [value for _, value in series(job, "val_loss")] == pytest.approx(scores, abs=1e-5)
