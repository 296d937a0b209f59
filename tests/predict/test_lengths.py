"""Predicted lengths, and what `auto` does with them."""

import random
from statistics import fmean

import pytest

from mlsched.model.job import State
from mlsched.scheduling.predict import lengths
from mlsched.scheduling.predict.survival import PRIOR, Counts, Survival, bin_of, position_of
from mlsched.scheduling.view import View
from tests.scenario import Scenario, node_spec

HOUR, DAY = 3600, 86400


def survival_of(ended, running=()):
    counts = Counts()
    for seconds in ended:
        counts.ended[bin_of(seconds)] += 1
    for seconds in running:
        counts.add_running(position_of(seconds), 1)
    return Survival(counts.hazards(PRIOR, 1))


def predicted(story, job):
    story.after(0)
    return View(story.state, story.now).outlook(job).mean_seconds


def run_each(story, command, count, seconds, **options):
    for _ in range(count):
        job = story.submit(command, **options)
        story.after(seconds)
        story.end(job)


def test_jobs_that_still_run_keep_the_estimate_true():
    draws = random.Random(0)
    jobs = [(draws.lognormvariate(8, 1), draws.uniform(0, 20_000)) for _ in range(4000)]
    ended = [length for length, age in jobs if length <= age]
    found = survival_of(ended, [age for length, age in jobs if length > age])
    for seconds in 1280, 5120, 10_240:
        truth = fmean(length > seconds for length, _ in jobs)
        assert found.beyond(seconds) == pytest.approx(truth, abs=0.02)
    assert survival_of(ended).beyond(10_240) < 0.5 * found.beyond(10_240)


def test_doubt_makes_a_trial_cheap_and_a_survivor_long():
    mixed = survival_of([60] * 50 + [DAY] * 50)
    fresh, survivor = mixed.outlook(), mixed.outlook(HOUR)
    assert fresh.trial_seconds < 300 < 10 * HOUR < fresh.mean_seconds
    assert survivor.trial_seconds > 20 * HOUR
    assert mixed.outlook(most_seconds=HOUR).mean_seconds == pytest.approx(HOUR / 2, rel=0.1)
    assert mixed.median_seconds(HOUR) > 20 * HOUR


def test_a_new_program_is_judged_by_its_owners_others_and_a_known_one_by_its_own():
    story = Scenario()
    run_each(story, "long.py", 10, DAY)
    run_each(story, "short.py", 10, 60)
    story.submit()
    short, new, long = (story.submit(each) for each in ("short.py", "new.py", "long.py"))
    assert predicted(story, short) < HOUR < predicted(story, new) < predicted(story, long)


def test_sizes_of_one_program_are_told_apart():
    story = Scenario(node_spec(cpus=2, gpus=2))
    run_each(story, "train.py", 8, DAY, gpus=1)
    run_each(story, "train.py", 8, 60, gpus=2)
    blocker = story.submit(gpus=2)
    one, two = story.submit("train.py", gpus=1), story.submit("train.py", gpus=2)
    story.end(blocker)
    assert (one.state, two.state) == (State.QUEUED, State.RUNNING)


def test_a_burst_learns_from_its_running_jobs_and_keeps_its_order():
    story = Scenario(node_spec(cpus=3))
    run_each(story, "train.py", 20, 60)
    story.after(DAY)
    burst = [story.submit("train.py") for _ in range(10)]
    before = predicted(story, burst[-1])
    for _ in range(24):
        story.after(HOUR)
    assert predicted(story, burst[-1]) > max(100 * before, 8 * HOUR)
    for job in burst:
        assert job.state is State.RUNNING
        story.end(job)


def test_what_was_learned_survives_a_restart():
    story = Scenario()
    run_each(story, "long.py", 10, DAY)
    story.restart()
    story.submit()
    assert predicted(story, story.submit("long.py")) > 12 * HOUR


def test_old_bursts_are_forgotten(monkeypatch):
    monkeypatch.setattr(lengths, "_BURSTS_KEPT", 3)
    story = Scenario()
    for number in range(20):
        run_each(story, f"{number}.py", 1, HOUR)
    assert len(story.state.lengths._kinds) == 3


def test_an_urgent_job_gets_the_benefit_of_the_doubt():
    story = Scenario()
    for _ in range(5):
        run_each(story, "train.py", 1, 10 * DAY)
        run_each(story, "train.py", 1, 60)
    known = story.submit(preemptible=True, time="4h")
    story.note(known, "asks")
    story.after(HOUR)
    story.submit("train.py")
    assert known.state is State.RUNNING
    story.submit("train.py", urgency=10)
    assert known.state is State.STOPPING


def test_the_longest_waits_go_first_in_only_a_part_of_the_cluster():
    story = Scenario(node_spec(cpus=16), long_wait_seconds=DAY, waiting_weight=0)
    run_each(story, "long.py", 3, 5 * DAY)
    blocker = story.submit(cpus=16)
    old = [story.submit("long.py") for _ in range(16)]
    story.after(DAY + 1)
    young = [story.submit("short.py", time="1m") for _ in range(16)]
    story.end(blocker)
    assert [job.state is State.RUNNING for job in old] == [True] * 2 + [False] * 14
    story.end(old[0])
    assert (old[2].state, young[-1].state) == (State.RUNNING, State.QUEUED)
