import json
import os
import threading
import time
from types import SimpleNamespace

import pytest

from mlsched.cache.node import counters, load
from mlsched.cache.node.partitions import Partitions
from mlsched.cache.node.plugin import CachePlugin
from mlsched.cache.node.resctrl import Resctrl
from mlsched.local.cpus import Cache
from mlsched.model.assignment import Assignment
from mlsched.model.cache import CacheShare
from mlsched.model.settings import Settings
from tests.cluster import until
from tests.fakes.resctrl import LAYOUTS, FakeFiles
from tests.scenario import job_spec, node_spec

KEY = "ann-1.1.0"


def test_a_job_is_held_to_each_number_of_ways_and_then_let_go(tmp_path, monkeypatch):
    """The job here takes as many steps a second as its mask has ways."""
    monkeypatch.setattr(counters, "exist", lambda: False)
    files, done = FakeFiles(LAYOUTS["haswell"]), threading.Event()
    partitions = Partitions(Resctrl(files), "me", tmp_path / "record")
    settings = Settings(profile_window_seconds=1)
    control = CachePlugin(
        node_spec(), {0: Cache(0, 20, 40, 1)}, partitions, settings, tmp_path / "m"
    )
    (domain,) = (node := control.describe(node_spec())).caches
    assert (domain.bookable, domain.min_ways, node.partitions) == (18, 2, 3)

    (tmp_path / "metrics.0").touch()

    def job():
        step, before = 0.0, time.time()
        while not done.wait(0.01):
            group = files.groups.get(f"mlsched-me-{KEY[:-2]}", files.groups["."])
            step += group.masks["L3"][0].bit_count() * ((now := time.time()) - before)
            with open(tmp_path / "metrics.0", "a") as file:
                file.write(json.dumps({"step": step, "time": (before := now)}) + "\n")

    threading.Thread(target=job, daemon=True).start()
    alone = (CacheShare(0, 18, alone=True),)
    control.apply(
        {KEY: Assignment(KEY, job_spec(), (0,), (), 0, 1, 0, caches=alone, profile=True)}, False
    )
    watcher = SimpleNamespace(latest_reports=(tmp_path / "metrics.0").read_bytes, pids=list)
    (event,) = until(lambda: control.events({KEY: watcher}))
    done.set()
    assert [point.mib for point in event.profile.points] == [4, 8, 16, 26, 40]
    assert [point.speed for point in event.profile.points] == pytest.approx([2, 4, 8, 13, 20])
    assert all(point.bandwidth > 0 for point in event.profile.points)
    assert list(files.groups) == ["."]
    assert files.groups["."].masks["L3"][0] == 0xFFFFF


def test_counters_count_a_process(monkeypatch):
    """With the kernel's software clocks in place of the processor's events."""
    monkeypatch.setattr(counters, "EVENTS", ((1, 1), (1, 0), (1, 2)))
    if not counters.exist():
        pytest.skip("perf_event_open is not allowed here")
    with counters.counting([os.getpid()]) as totals:
        began = time.thread_time()
        while time.thread_time() - began < 0.05:
            pass
    assert min(totals[:2]) > 0.04e9


def test_the_share_of_a_buffer_that_was_evicted():
    idle = load.Calibration(cached=60_000, streamed=12_000, bandwidths={})
    assert [idle.evicted(rate) for rate in (70_000, 20_000, 9000)] == pytest.approx([0, 0.5, 1])
