import math
import random

import pytest

from mlsched.model.job import State
from tests.scenario import Scenario, falling, flattened, node_spec


def learning_term(losses, **options):
    story = Scenario()
    job = story.submit(**options)
    story.report(job, losses)
    story.after(1)
    return job.priority.terms["learning"]


def test_falling_beats_unknown_beats_flat():
    assert learning_term(falling(60)) > learning_term([]) > learning_term(flattened(60)) > 0


def test_the_first_reports_count_as_unknown():
    assert learning_term([5, 1]) == learning_term([])


def test_a_rising_loss_counts_as_flat():
    assert learning_term(falling(60)[::-1]) == learning_term(flattened(60))


def test_a_rising_score_is_learning():
    assert learning_term([t / 100 for t in range(60)], metric="acc") == learning_term(falling(60))


def test_noise_on_a_plateau_is_not_learning():
    rng = random.Random(0)
    noisy = [loss + rng.gauss(0, 0.02) for loss in flattened(400)]
    assert learning_term(noisy) < learning_term([]) / 2


def test_scale_and_report_rate_do_not_matter():
    def curve(reports, scale):
        return [scale * (0.2 + math.exp(-4 * (i + 0.5) / reports)) for i in range(reports)]

    terms = [learning_term(curve(n, scale)) for n in (32, 500, 20_000) for scale in (1e-4, 1e4)]
    assert max(terms) == pytest.approx(min(terms), rel=0.03)


def test_the_terms_add_up():
    job = Scenario().submit(deadline="2h", time="1h")
    assert set(job.priority.terms) == {"learning", "deadline", "remaining", "waiting"}
    assert sum(job.priority.terms.values()) == pytest.approx(job.priority.value)


@pytest.mark.parametrize("advantage", [{"urgency": 6}, {"deadline": "3h"}, {"time": "5m"}])
def test_urgent_due_and_short_jobs_go_first(advantage):
    story = Scenario()
    blocker, ordinary = story.submit(), story.submit()
    story.after(60)
    favoured = story.submit(**advantage)
    story.end(blocker)
    assert (favoured.state, ordinary.state) == (State.RUNNING, State.QUEUED)


def test_equal_jobs_run_in_order_of_arrival():
    story = Scenario()
    jobs = []
    for _ in range(12):
        jobs.append(story.submit("same.py"))
        story.after(7)
    for job in jobs:
        assert job.state is State.RUNNING
        story.end(job)
        story.after(1)


def test_a_missed_deadline_is_neither_a_boost_nor_a_penalty():
    story = Scenario()
    story.submit()
    late, plain = story.submit(deadline="1m"), story.submit()
    story.after(61)
    assert late.priority.value == plain.priority.value


def test_waiting_wins_in_the_end():
    story = Scenario()
    blocker, patient = story.submit(), story.submit(urgency=1)
    story.after(12 * 3600)
    story.submit(urgency=10)
    story.end(blocker)
    assert patient.state is State.RUNNING


def test_remaining_time_comes_from_speed_or_else_from_the_family():
    story = Scenario(node_spec(cpus=2))
    earlier = story.submit("train.py")
    story.after(500)
    story.end(earlier)
    job, strangers = story.submit("train.py", steps=1000), story.submit("train.py", user="bob")
    story.after(100)
    assert (story.remaining(job), story.remaining(strangers)) == (400, None)
    story.report(job, falling(100), seconds=2)
    assert story.remaining(job) == pytest.approx(1800)
