"""Tuning `auto`."""

import json

import pytest

from mlsched.cli.main import main
from mlsched.errors import BadInput
from mlsched.learn.auto_search import AutoSearch
from mlsched.learn.candidate import Score
from mlsched.model.settings import Settings
from mlsched.scheduling.policies import tuning
from mlsched.scheduling.policies.base import make_policy
from tests.scenario import Scenario
from tests.sim.runs import trace_of
from tests.surface.listing import check_json


class Scripted(AutoSearch):
    """A power of 1 halves the JCT of earlier jobs, and multiplies later ones' by `later`."""

    later = 1.0

    def score(self, jobs, tuned, policy="auto"):
        factor = 0.5 if jobs[0].submitted_at == 0 else self.later
        return Score(100 * (factor if tuned.get("auto.size_power") == 1 else 1), None, 10)


@pytest.mark.parametrize(("later", "wins"), [(0.9, True), (0.99, False), (1.2, False)])
def test_settings_win_only_on_jobs_that_the_search_did_not_see(later, wins):
    search = Scripted(trace_of(*[(at, 1, 60) for at in range(60)]), [])
    search.later = later
    candidate = search.run()
    assert (tuning.parse(candidate.weights, ""), candidate.wins) == ({"auto.size_power": 1}, wins)


def test_a_setting_that_an_admin_chose_is_left_alone():
    search = Scripted(trace_of(*[(at, 1, 60) for at in range(60)]), [], settings={"size_power": 2})
    assert tuning.parse(search.run().weights, "") == {}
    policy = make_policy("auto", b"auto.size_power = 1\nauto.patience = 4")
    settings = policy.applied_to(Settings(size_power=2))
    assert (settings.size_power, settings.patience) == (2, 4)


def test_tuned_settings_hold_until_the_plain_policy_is_chosen():
    story = Scenario()
    story.cluster.use("auto", make_policy("auto", b"auto.patience = 4"), story.now)
    assert story.state.settings.patience == 4
    story.use("auto")
    assert story.state.settings == Settings(node_timeout_seconds=1e9)


def test_a_much_longer_wait_or_a_missed_deadline_is_no_win():
    old = Score(100, 0.9, 10)
    assert Score(50, 0.9, 12).beats(old)
    assert not Score(50, 0.9, 20).beats(old)
    assert not Score(50, 0.8, 10).beats(old)


@pytest.mark.parametrize("data", [b"\xff\xfe", b"policy = 'fifo'", b"auto.patience = -1"])
def test_a_wrong_file_is_named(data):
    with pytest.raises(BadInput, match="given"):
        make_policy("auto", data, "given.toml")


def test_the_command_writes_a_file_that_simulate_takes(tmp_path, capsys):
    out, workload = str(tmp_path / "auto.toml"), ["--workload=mlfs", "--jobs=45", "--cluster=8x4"]
    assert main(["policy", "train", "auto", *workload, "--out", out, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    check_json("Tuned", result)
    current, tuned = (each["avg_jct"] for each in result["held_out"])
    assert not result["adopted"]
    assert tuned < current or not result["won"]
    assert main(["simulate", *workload, "--model", out]) == 0
