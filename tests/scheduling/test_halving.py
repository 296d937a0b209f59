"""Halving a sweep, in the pure core."""

import math
import random

import pytest
from msgspec.structs import replace

from mlsched.api.arrays import leaderboard
from mlsched.model.job import Reason, State
from mlsched.scheduling.predict import halving
from mlsched.scheduling.predict.halving import Standing
from tests.scenario import SITE, Scenario, node_spec
from tests.scheduling.test_arrays import submit_array

STEPS = 40


def sweep(count, at_once=1, **options):
    story = Scenario(node_spec(cpus=at_once))
    story.site = replace(SITE, suspends=True)
    options = {"array": f"0-{count - 1}", "stop": "halving", "steps": STEPS, **options}
    return story, submit_array(story, **options)


def curve(floor, delay=0):
    return [floor + (3 - floor) * math.exp(-max(0, e - delay) / 4) for e in range(1, STEPS + 1)]


def run(story, jobs, curves):
    """Each running job takes a step in turn, until all have ended. Return the steps taken."""
    ids = [job.id for job in jobs]
    while unfinished := [story.jobs[each] for each in ids if not story.jobs[each].state.finished]:
        for job in unfinished:
            values, step = curves[ids.index(job.id)], int(job.progress.step or 0)
            if job.state is State.STOPPING and job.attempt.stop:
                story.obey(job)
            elif job.state in (State.STOPPING, State.STARTING):
                story.answer(job)
            elif job.state is State.RUNNING and step == len(values):
                story.end(job)
            elif job.state is State.RUNNING:
                story.report(job, validation=[values[step]], first_step=step + 1, saves=False)
    return [story.jobs[each].progress.step for each in ids]


@pytest.mark.parametrize("options", [{}, {"preemptible": True}, {"steps": None, "min_steps": 3}])
@pytest.mark.parametrize("at_once", [1, 4, 16])
def test_the_best_run_ends_and_most_steps_are_saved(at_once, options):
    floors = random.Random(0).sample([0.5 + n / 8 for n in range(16)], 16)
    story, jobs = sweep(16, at_once, **options)
    steps = run(story, jobs, list(map(curve, floors)))
    winner = jobs[floors.index(0.5)]
    assert (winner.reason, winner.progress.step) == (None, STEPS)
    assert {job.state for job in jobs} == {State.SUCCEEDED}
    assert sum(steps) < 0.45 * 16 * STEPS


@pytest.mark.parametrize("at_once", [1, 8])
def test_nothing_that_matters_is_stopped_while_all_are_warming_up(at_once):
    floors = [1.0, 1.5, 2.0, 1.2, 1.8, 0.5, 1.4, 2.2]
    story, jobs = sweep(8, at_once)
    run(story, jobs, [curve(floor, delay=8) for floor in floors])
    assert jobs[5].reason is None


def test_a_slow_starter_lives_while_it_is_falling_fast():
    story, jobs = sweep(4)
    late = [0.5 + 2.5 * math.exp(-e / 8) for e in range(1, STEPS + 1)]
    run(story, jobs, [curve(1.0), curve(1.3), late, curve(2.5)])
    assert [job.reason for job in jobs[2:]] == [None, Reason.HALVED]


def test_of_level_runs_one_goes_to_its_end():
    story, jobs = sweep(6, at_once=6)
    assert max(run(story, jobs, [[1.0] * STEPS] * 6)) == STEPS


def test_a_run_that_stands_still_far_behind_is_stopped():
    story, jobs = sweep(2, steps=9)
    assert run(story, jobs, [[1.5] * 9, [2.5] * 9])[1] <= 3


def test_no_run_is_stopped_before_min_steps():
    story, jobs = sweep(2, min_steps=30)
    assert run(story, jobs, [curve(0.5), curve(2.9)]) == [STEPS, 30]


def test_the_earlier_runs_outlast_the_scheduler():
    story, (good, bad) = sweep(2)
    run(story, [good], [curve(0.5)])
    story.restart()
    assert run(story, [bad], [curve(2.9)]) < [STEPS / 2]


def test_training_values_decide_nothing_once_there_are_validation_values():
    story, (first, second) = sweep(2)
    story.report(first, curve(0.1), validation=curve(1))
    story.end(first)
    story.report(second, [5.0] * 20)
    assert second.state is State.RUNNING


def test_a_run_that_has_diverged_sets_no_standard():
    story, (broken, sound) = sweep(2)
    story.report(broken, validation=curve(0.1)[:30] + [math.nan] * 6)
    story.obey(broken)
    run(story, [sound], [curve(2.5)])
    assert (broken.reason, sound.reason) == (Reason.DIVERGED, None)


@pytest.fixture
def judged(monkeypatch):
    """The standing of each job by its index, in place of the network's."""
    standings = {}
    monkeypatch.setattr(halving, "standing", lambda job, *_: standings[job.spec.element.index])
    return standings


def set_aside(judged, **options):
    story, (doubtful, other) = sweep(2, preemptible=True, **options)
    judged[0] = Standing.DOUBTFUL
    story.report(doubtful, validation=[3.0])
    return story, doubtful, other


def test_a_doubtful_run_waits_for_the_rest_and_then_goes_on(judged):
    story, doubtful, other = set_aside(judged)
    story.answer(doubtful)
    assert (doubtful.state, other.state) == (State.SUSPENDED, State.RUNNING)
    story.after(3600)
    story.end(other)
    story.answer(doubtful)
    story.report(doubtful, validation=[2.0], first_step=2)
    assert (doubtful.state, len(doubtful.attempts)) == (State.RUNNING, 1)
    assert leaderboard([doubtful], story.now)[0]["core_hours"] == 0


def test_a_run_that_has_become_hopeless_meanwhile_wakes_to_be_halved(judged):
    story, doubtful, other = set_aside(judged)
    judged[0] = Standing.HOPELESS
    story.answer(doubtful)
    story.end(other)
    story.answer(doubtful)
    story.obey(doubtful)
    assert (doubtful.state, doubtful.reason) == (State.SUCCEEDED, Reason.HALVED)


def test_only_a_preemptible_run_is_set_aside(judged):
    story, (doubtful, _) = sweep(2)
    judged[0] = Standing.DOUBTFUL
    story.report(doubtful, validation=[3.0])
    assert doubtful.state is State.RUNNING


def test_a_run_that_cannot_be_suspended_goes_on(judged):
    story, doubtful, _ = set_aside(judged)
    story.answer(doubtful, problem="no")
    story.answer(doubtful)
    assert (doubtful.state, doubtful.held) == (State.RUNNING, False)


def test_a_waiting_run_gives_its_memory_back_if_the_rest_cannot_start(judged):
    story, doubtful, other = set_aside(judged, mem=node_spec().mem_mib * 2 // 3)
    story.answer(doubtful)
    assert (doubtful.state, other.state) == (State.SUSPENDED, State.QUEUED)
    story.after(11)
    assert doubtful.state is State.STARTING


def test_a_run_that_its_owner_pauses_stays_paused(judged):
    story, doubtful, other = set_aside(judged)
    story.pause(doubtful)
    story.answer(doubtful)
    story.end(other)
    story.after(60)
    assert doubtful.state is State.SUSPENDED
