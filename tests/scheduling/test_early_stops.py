"""A stop rule ends a job as a success only on evidence that it saves."""

import math

import pytest

from mlsched.model.job import Reason, State
from mlsched.model.progress import Doubt
from tests.scenario import Scenario, falling, flattened, node_spec


@pytest.mark.parametrize(
    ("rule", "reason"), [("converged", Reason.CONVERGED), ("target", Reason.TARGET)]
)
@pytest.mark.parametrize("evidence", ["asks", "checkpoint", "handles_sigterm"])
def test_a_job_runs_on_until_something_shows_that_it_saves(rule, reason, evidence):
    story = Scenario()
    job = story.submit(stop=rule, target=1)
    story.report(job, flattened(60), saves=False)
    assert (job.state, job.attempt.withheld) == (State.RUNNING, reason)
    story.note(job, evidence)
    order = job.attempt.early_order
    assert (job.attempt.stop, job.attempt.withheld) == (reason, None)
    assert (order.signals, order.may_force) == (evidence != "asks", evidence == "checkpoint")


def test_a_waiver_and_a_divergence_need_no_evidence():
    story = Scenario(node_spec(cpus=2))
    waived, broken = (
        story.submit(stop="converged", stop_unsaved=True),
        story.submit(stop="converged"),
    )
    story.report(waived, flattened(60), saves=False)
    story.report(broken, [1.0] + [math.nan] * 5, saves=False)
    assert (waived.attempt.stop, broken.attempt.stop) == (Reason.CONVERGED, Reason.DIVERGED)


def test_evidence_from_an_earlier_attempt_does_not_count():
    story = Scenario(retry_delay_seconds=0)
    job = story.submit(stop="converged", retries=1)
    story.note(job, "checkpoint")
    story.end(job, Reason.EXIT_CODE, 1)
    story.after(1)
    story.report(job, flattened(60), saves=False)
    assert (len(job.attempts), job.state) == (2, State.RUNNING)


def test_no_signal_comes_between_the_last_step_and_the_save():
    story = Scenario()
    job = story.submit(stop="target", target=1)
    story.note(job, "checkpoint")
    story.report(job, [3, 2, 0.5], total_steps=3)
    assert job.state is State.RUNNING


def test_after_a_stop_the_next_run_is_judged_afresh():
    story = Scenario()
    job = story.submit(stop="converged")
    story.report(job, flattened(60))
    story.note(job, "asks", passed=1)
    story.report(job, [0.5] * 9, first_step=61)
    story.report(job, falling(30), segment=1)
    assert (job.state, job.progress.step, job.progress.best) == (State.RUNNING, 30, 0.5)
    story.report(job, flattened(60), segment=2)
    assert (job.attempt.early_order.number, job.attempt.early_order.segment) == (2, 2)
    story.obey(job)
    assert (job.state, job.reason) == (State.SUCCEEDED, Reason.CONVERGED)


def test_a_job_that_is_being_preempted_does_not_turn_into_a_success():
    story = Scenario(min_run_seconds=0, min_run_startups=0)
    job = story.submit(stop="converged", preemptible=True)
    story.submit(urgency=10)
    story.after(1)
    assert job.attempt.stop is Reason.PREEMPTED
    story.report(job, flattened(60))
    story.obey(job)
    assert job.state is State.QUEUED


@pytest.mark.parametrize(
    ("last", "state"), [(Reason.CONVERGED, State.SUCCEEDED), (Reason.EXIT_CODE, State.FAILED)]
)
def test_one_rank_may_publish_after_the_others_have_gone(last, state):
    story = Scenario(node_spec(cpus=2))
    job = story.submit(stop="converged", workers=2)
    story.report(job, flattened(60))
    story.note(job, "asks", passed=1)
    story.end(job, Reason.CONVERGED, rank=1)
    story.after(600)
    assert job.state is State.RUNNING
    story.end(job, last, exit_code=int(state is State.FAILED))
    assert job.state is state


def test_a_rank_that_gives_placeholders_does_not_speak_for_the_job():
    story = Scenario(node_spec(cpus=2))
    job = story.submit(workers=2)
    for step in range(1, 4):
        story.report(job, [-1.0], first_step=step, rank=0)
        story.report(job, [9 / step], first_step=step, rank=1)
    assert (job.progress.best, job.progress.decisive.last) == (3, 3)


def test_no_rule_acts_on_a_curve_in_doubt():
    story = Scenario()
    job = story.submit(stop="converged")
    story.report(job, flattened(60) + [math.nan] * 9, doubt=Doubt.SEVERAL_RUNS)
    assert job.state is State.RUNNING


def test_the_time_left_follows_the_jobs_own_total_and_not_a_shorter_run():
    story = Scenario()
    short = story.submit("train.py")
    story.after(50)
    story.end(short)
    job = story.submit("train.py")
    story.report(job, falling(18), seconds=2, total_steps=2250)
    assert story.remaining(job) == 2 * (2250 - 18)
