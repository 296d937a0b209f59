"""The targets for sizing, on all four of Pollux's workloads."""

from statistics import fmean

import pytest

from mlsched.sim.readers import read_trace
from tests.sim.runs import DATA, needs_data, run
from tests.sim.test_reference import reference

pytestmark = needs_data


def pollux_results(policy, **options):
    return [
        run(
            read_trace(DATA / f"pollux/workloads/workload-{n}.csv"),
            "16x4",
            policy,
            round_seconds=60,
            restart_seconds=30,
            **options,
        ).summary()
        for n in "1234"
    ]


@pytest.mark.parametrize(("adapt_batch", "most"), [(False, 2950), (True, 2450)])
def test_auto_sizes_polluxs_jobs_well_from_reports_alone(adapt_batch, most):
    results = pollux_results("auto", adapt_batch=adapt_batch)
    assert fmean(result["avg_jct"] for result in results) <= most
    tiresias = (47840.8, 58422.5, 22420.7, 65577.1)
    assert all(r["p99_jct"] <= p99 for r, p99 in zip(results, tiresias, strict=True))


def test_optimus_is_no_more_than_5_percent_behind_its_reference():
    expected = fmean(float(row["optimus"]) for row in reference("pollux"))
    assert fmean(result["avg_jct"] for result in pollux_results("optimus")) <= 1.05 * expected
