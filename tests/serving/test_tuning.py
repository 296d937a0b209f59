import math

import numpy as np
import pytest

from mlsched.errors import BadInput
from mlsched.serving.batcher import NEVER, Setting
from mlsched.serving.latency import Profile
from mlsched.serving.tuning import traffic
from mlsched.serving.tuning.search import Rig, Search
from mlsched.serving.tuning.simulation import Costs, SimulatedServer, read_profile
from mlsched.serving.tuning.sizes import parse_sizes

SIZES = parse_sizes("lognormal:5.1,0.2", 1024)
CORE = Profile((1, 1000), (0.002, 0.102))


def short(machine):
    return machine.rig(SIZES, 1024)._replace(seconds=lambda rate: 200 / rate)


def test_gaps_are_exponential():
    gaps = np.diff(traffic.poisson(500, 20, SIZES, 0).arrivals)
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.002, 0.002), rel=0.05)


def test_the_simulation_gives_the_mean_latency_of_an_m_d_1_queue():
    rig = SimulatedServer(Costs(Profile((1,), (0.01,))), 100, 1, splits=False).rig(np.array([1]), 1)
    result = rig.run(traffic.poisson(60, 200, rig.sizes, 0), Setting(1))
    assert np.mean(result.latencies) == pytest.approx(0.01 + 0.01 * 0.6 / (2 * 0.4), rel=0.05)


def test_at_twice_its_capacity_a_service_sheds_and_answers_near_the_target():
    result = short(SimulatedServer(Costs(CORE), 0.1, 2)).run(
        traffic.poisson(220, 10, SIZES, 0), Setting(200)
    )
    assert 0.4 < result.shed / result.sent < 0.6
    assert result.percentile(100) < 0.2


@pytest.mark.parametrize("seed", range(5))
def test_the_climb_crosses_a_dip_and_withstands_noise(seed):
    worth = {1: 5, 2: 9, 4: 20, 8: 60, 16: 52, 32: 80, 64: 100, 128: 80, 256: 60}
    noise = np.random.default_rng(seed)

    def run(queries, setting):
        count, seconds = len(queries.sizes), 5
        limit = worth.get(setting.batch, 40) * noise.lognormal(0, 0.1)
        late = round(count * min(1, 0.05 * (count / seconds / limit) ** 6) * bool(queries.arrivals))
        return traffic.LoadResult([0.01] * (count - late) + [1.0] * late, 0, seconds)

    search = Search(Rig(run, lambda rate: 5, SIZES, 0.1, 1024, 2, True, False))
    assert search.best(Setting(8)) == Setting(64)
    assert search.measured[Setting(64)].rate == pytest.approx(100, rel=0.15)


def test_a_tight_target_is_met_by_splitting_and_an_impossible_one_is_not():
    search = Search(short(SimulatedServer(Costs(CORE), 0.012, 8)))
    best = search.best(Setting(512))
    assert (best.batch <= 64, search.measured[Setting(512)].rate) == (True, 0)
    assert search.confirm(best)[1].percentile(95) <= 0.012
    search = Search(short(SimulatedServer(Costs(CORE), 0.003, 8)))
    assert search.confirm(search.best(Setting(512))) is None
    assert 0.003 < min(worth.alone_seconds for worth in search.measured.values()) < 0.006


def test_an_accelerator_takes_the_larger_queries():
    costs = Costs(CORE, accelerator=Profile((1, 1000), (0.004, 0.008)))
    search = Search(short(SimulatedServer(costs, 0.05, 2, 1)))
    best = search.best(Setting(128))
    on_cores = max(w.rate for setting, w in search.measured.items() if setting.threshold == NEVER)
    assert search.measured[best].rate > 2 * on_cores
    assert len({s.batch for s in search.measured if s.threshold == best.threshold}) > 1


@pytest.mark.parametrize(
    ("given", "median", "deviation"),
    [("64", 64, 0), ("Fixed: 8", 8, 0), ("normal:165,16", 165, 16), ("lognormal:5.1,0.2", 164, 34)],
)
def test_sizes_follow_their_distribution(given, median, deviation):
    sizes = parse_sizes(given, 1024)
    assert (np.median(sizes), sizes.std()) == pytest.approx((median, deviation), abs=0.5)


@pytest.mark.parametrize(
    ("content", "mean"),
    [
        ("\ufeffQuery sizes\r\n\r\nSize\r\n10\r\n30\r\n", 20),
        ("# from the logs\nWhen;SIZE\nnoon;10\n\nnight;30\n", 20),
        ("size,count\n10,3\n30,1\n", 15),
    ],
)
def test_sizes_come_from_a_file(tmp_path, content, mean):
    (path := tmp_path / "sizes.csv").write_text(content, newline="")
    assert parse_sizes(str(path), 1024).mean() == pytest.approx(mean, abs=0.1)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("0", "from 1 to 1024"),
        ("2000", "from 1 to 1024"),
        ("normal:100", "expected N, normal"),
        ("lognormal:164,0.2", "logarithm"),
        ("zipf:2", "no such file"),
        ("sizes", "line 3: 'ten'"),
    ],
)
def test_bad_sizes_name_their_cause(tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes").write_text("size\n\nten\n5")
    with pytest.raises(BadInput, match=cause):
        parse_sizes(given, 1024)


def test_an_accelerators_profile_comes_from_a_table(tmp_path):
    (path := tmp_path / "gpu.csv").write_text("Size;Latency (ms)\n64;2,5\n1;1\n")
    assert math.isclose(read_profile(path).at(64), 0.0025)
