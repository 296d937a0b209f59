import subprocess
import sys
from types import SimpleNamespace

import psutil

from mlsched_workers.hardware import contention
from mlsched_workers.hardware.contention import Counters, Sustained
from tests.cluster import until


def test_busy_cores_are_contended_only_if_others_have_them():
    assert not contention.cores_are_stolen([100, 100], 198)
    assert not contention.cores_are_stolen([40, 40], 5)
    assert not contention.cores_are_stolen([], 0)
    assert contention.cores_are_stolen([100, 100], 100)


def test_only_what_lasts_counts_and_a_departure_starts_the_count_again():
    sustained, both = Sustained(60), {"a", "b"}
    assert sustained.update(["cpu"], {"a"}, 0) == ()
    assert sustained.update(["cpu", "memory"], both, 60) == ("cpu",)
    assert sustained.update(["cpu", "memory"], {"b"}, 120) == ()
    assert sustained.update([], {"b"}, 150) == sustained.update(["cpu"], {"b"}, 180) == ()


def test_swapping_stalls_and_a_full_link_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(contention, "_PRESSURE", pressure := tmp_path / "memory")
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"eth0": SimpleNamespace(speed=1000)})
    before = Counters(0, 0, {"eth0": (0, 0)})
    after = Counters(2, 0, {"eth0": (1000, 240_000_000)})
    assert contention.link_percent(before, after) == 96
    assert not contention.memory_is_short(before, after)
    assert contention.memory_is_short(before, after._replace(swapped_in=100 << 20))
    pressure.write_text(
        "some avg10=50.00 avg60=9.00 total=1\nfull avg10=31.50 avg60=4.00 total=1\n"
    )
    assert contention.memory_is_short(before, after)


def test_a_node_whose_core_an_outsider_takes_says_so(make_cluster):
    cluster = make_cluster().up("--cpus=1", "--gpus=0", "--set=overload_after=1s")
    job = cluster.submit(["sleep", "600"])
    (core,) = until(lambda: job.refresh().tasks)[0]["cpus"]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as outsider:
        try:
            psutil.Process(outsider.pid).cpu_affinity([core])
            until(lambda: "cpu" in cluster.client.nodes()[0]["overloaded"])
        finally:
            outsider.kill()
    assert job.refresh().state == "running"
