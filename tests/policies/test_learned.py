import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from mlsched.errors import BadInput
from mlsched.learn import weights
from mlsched.learn.policies.agent import Agent
from mlsched.learn.policies.base import with_agent
from mlsched.learn.policies.sizing_state import START
from mlsched.model.job import State
from mlsched.sim.workloads import dl2, mlfs
from tests.policies.test_baselines import under
from tests.policies.test_elastic import settle
from tests.scenario import Scenario, node_spec
from tests.sim.runs import jcts, run

FILE = Path(weights.__file__).with_name("dl2.safetensors")


def with_metadata(**changes):
    about = weights.describe(FILE.read_bytes()) | changes
    return safetensors.numpy.save(weights.shipped("dl2").tensors, about)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "is empty"),
        (lambda: FILE.read_bytes()[:-9], "damaged"),
        (lambda: FILE.read_bytes()[:-4] + b"\0\0\0\1", "not those that were saved"),
        (lambda: pickle.dumps({"weights": 1}), "not a safetensors file"),
        (lambda: bytes(2 << 20), "larger than 1M"),
        (lambda: with_metadata(feature_version="0"), "version '0'.*train it again"),
        (lambda: with_metadata(kind="mlf-rl"), "a model for 'mlf-rl'"),
        (lambda: safetensors.numpy.save({"x": np.zeros(1)}), "no model of mlsched"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "model").write_bytes(content())
    with pytest.raises(BadInput, match=message):
        weights.load(tmp_path / "model", "dl2")


class Random(Agent):
    def __init__(self):
        self.draws, self.kinds = np.random.default_rng(0), set()

    def choose(self, choice):
        self.kinds.add(choice.kind)
        assert np.isfinite(choice.rows).all()
        return int(self.draws.integers(len(choice.rows)))


def test_any_offered_choice_is_legal():
    agent, trace = Random(), mlfs.generate(25, 1, None)
    trace.jobs = [job._replace(submitted_at=job.submitted_at / 100) for job in trace.jobs]
    assert (
        len(
            run(
                trace, "8x4", "mlf-rl", round_seconds=900, instance=with_agent("mlf-rl", agent)
            ).jobs
        )
        == 25
    )
    assert (
        len(
            run(
                dl2.generate(5, 0, None),
                "3x2",
                "dl2",
                round_seconds=3600,
                instance=with_agent("dl2", agent),
            ).jobs
        )
        == 5
    )
    assert agent.kinds == {"order", "node", "relief", "size"}


def test_one_pass_of_the_network_gives_what_asking_at_each_step_would():
    model = weights.shipped("dl2")

    class StepByStep(Agent):
        def choose(self, choice):
            features, steps = choice.rows[1:, :-4], choice.rows[1:, -4:]
            return int(np.append(0, (model.scores("actor", features) * steps).sum(axis=1)).argmax())

    trace = dl2.generate(5, 2, None)
    trace.jobs = list({job.spec.family: job for job in trace.jobs}.values())  # so that none tie
    first, second = (
        jcts(trace, "5x2", "dl2", round_seconds=1200, instance=with_agent("dl2", a))
        for a in (model, StepByStep())
    )
    assert first == second


def test_a_model_that_fails_leaves_a_plain_order():
    class Broken(Agent):
        def choose(self, choice):
            return 999

    story = Scenario(node_spec("a"), node_spec("b"), policy=with_agent("mlf-rl", Broken()))
    job = story.submit()
    assert (job.state, job.attempt.model) == (State.RUNNING, None)
    assert "plain order" in story.cluster.policy_error[1]


def test_dl2_grows_a_job_that_scales_and_shrinks_it_for_one_that_waits():
    story = under("dl2", node_spec("a", cpus=2), node_spec("b", cpus=2))
    job = story.submit(workers="1:4", steps=10**6)
    assert settle(story, job) == [4]
    other = story.submit(cpus=2)
    assert (settle(story, job), other.state) == ([2], State.RUNNING)
    assert job.attempt.model == weights.shipped("dl2").label


def test_mlfs_is_mlf_rl_with_load_control():
    trace = mlfs.generate(12, 3, None)
    assert jcts(trace, "8x4", "mlfs") == jcts(trace, "8x4", "mlf-rl", load_control=True)
    assert jcts(trace, "8x4", "mlfs") != jcts(trace, "8x4", "mlf-rl")


@pytest.mark.parametrize(("preemptible", "expected"), [(True, [4, 0]), (False, [3, 1])])
def test_dl2_pauses_a_long_job_for_a_short_one_only_if_it_may(preemptible, expected):
    class ShortestTakesAll(Agent):
        def choose(self, choice):
            raise NotImplementedError

        def allocate(self, state):
            for job in sorted(range(len(state.jobs)), key=lambda job: state.jobs[job].work):
                state.take(job, START)
                while state.take(job, 0):
                    pass

    story = Scenario(node_spec(cpus=4), policy=with_agent("dl2", ShortestTakesAll()))
    long = story.submit(workers="1:4", steps=10**7, preemptible=preemptible)
    settle(story, long)
    short = story.submit(workers="1:4", steps=10**4)
    assert settle(story, short, long) == expected
    story.end(short)
    assert long.attempt
