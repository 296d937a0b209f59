import threading

import pytest

pytest.importorskip("gymnasium")
from gymnasium.utils.env_checker import check_env

from mlsched.learn.env import SchedulingEnv
from tests.learn.traces import write_history


def play(env, choose):
    (observation, _), total, over = env.reset(seed=0), 0.0, False
    while not over:
        observation, reward, over, _, info = env.step(choose(observation))
        total += reward
    return total, info["result"]


@pytest.mark.filterwarnings("ignore:.*render")
@pytest.mark.parametrize("policy", ["mlf-rl", "dl2"])
def test_it_follows_gymnasiums_api_and_leaves_no_thread(policy):
    threads = threading.active_count()
    with SchedulingEnv(policy, jobs=10) as env:
        check_env(env)
        env.reset(seed=1)
        assert env.step(255)[4]["masked"]
    assert threading.active_count() == threads


def test_a_better_order_earns_more(tmp_path):
    with SchedulingEnv(trace=write_history(tmp_path / "past.csv")) as env:
        column = env.features["order"].index("remaining")

        def lengths(observation):
            return observation["candidates"][: observation["action_mask"].sum(), column]

        short, long = (
            play(env, lambda o: lengths(o).argmin()),
            play(env, lambda o: lengths(o).argmax()),
        )
    assert short[0] > long[0]
    assert short[0] / long[0] == pytest.approx(short[1]["avg_jct"] / long[1]["avg_jct"])


def test_dl2_earns_one_for_each_whole_job():
    with SchedulingEnv("dl2", jobs=3) as env:
        total, result = play(env, lambda observation: 0)
    assert total == pytest.approx(result["jobs"])
