"""The targets for sizing, on the workloads of Pollux and Sia."""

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


@pytest.mark.parametrize(
    ("adapt_batch", "is_cold", "most"),
    [(False, False, 2950), (True, False, 2250), (True, True, 2400)],
)
def test_auto_sizes_polluxs_jobs_well_from_reports_alone(adapt_batch, is_cold, most):
    results = pollux_results("auto", adapt_batch=adapt_batch, is_cold=is_cold)
    assert fmean(result["avg_jct"] for result in results) <= most
    tiresias = (47840.8, 58422.5, 22420.7, 65577.1)
    assert all(r["p99_jct"] <= p99 for r, p99 in zip(results, tiresias, strict=True))


def test_optimus_is_no_more_than_5_percent_behind_its_reference():
    expected = fmean(float(row["optimus"]) for row in reference("pollux"))
    assert fmean(result["avg_jct"] for result in pollux_results("optimus")) <= 1.05 * expected


@pytest.mark.parametrize(("workload", "sias"), [("philly", 1949.8), ("saturn", 2091.0)])
def test_auto_beats_sias_mean_from_a_cold_start(workload, sias):
    trace = read_trace(DATA / f"sia/{workload}/workload-1.csv")
    assert run(trace, None, "auto", is_cold=True).summary()["avg_jct"] <= sias


def test_a_job_that_gave_way_on_mixed_gpus_does_not_take_its_place_back():
    result = run(read_trace(DATA / "sia/philly/workload-2.csv"), None, "auto", is_cold=True)
    assert max(job.preemptions for job in result.jobs) < 50
