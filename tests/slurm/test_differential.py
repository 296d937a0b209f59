"""The cases give what they gave under a real Slurm."""

import pytest

from tests.cluster import needs_root
from tests.slurm import comparison

CASES = comparison.cases()


def test_every_case_has_been_recorded():
    assert list(comparison.recorded()["cases"]) == list(CASES)


@needs_root  # as which they were recorded
@pytest.mark.parametrize("name", CASES)
def test_as_under_slurm(lab, tmp_path, name):
    lab.cancel_all()
    result, errors = comparison.outcome(CASES[name], tmp_path, lab.variables)
    assert result == comparison.recorded()["cases"][name], errors
    assert "Traceback" not in errors
