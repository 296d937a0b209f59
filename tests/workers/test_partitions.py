import copy
import tempfile
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlsched.cache.node.partitions import Partition, Partitions
from mlsched.cache.node.resctrl import Resctrl, ResctrlFiles
from tests.fakes.resctrl import LAYOUTS, FakeFiles, Group


def partitions(files, folder):
    return Partitions(Resctrl(files), "me", Path(folder) / "record.json")


def with_a_neighbour(files):
    """An admin has set the two lowest ways, and core 7, aside."""
    files.groups["admin"] = Group(
        {r: dict.fromkeys(files.layout.caches, 3) for r in files.resources}, {7}, True
    )
    files.groups["."].cpus.remove(7)
    for masks in files.groups["."].masks.values():
        masks.update(dict.fromkeys(masks, files.full - 3))


def check_masks(files, wanted):
    ours = {n.removeprefix("mlsched-me-"): g for n, g in files.groups.items() if "mlsched" in n}
    assert ours.keys() <= wanted.keys()
    for resource in files.resources:
        for cache in files.layout.caches:
            own = {n: g.masks[resource][cache] for n, g in ours.items() if cache in wanted[n].ways}
            masks = [*own.values(), files.groups["."].masks[resource][cache]]
            assert all("0" not in f"{mask:b}".strip("0") and mask for mask in masks)
            assert not any(a & b for a, b in combinations(masks, 2))
            assert all(mask.bit_count() >= wanted[n].ways[cache] for n, mask in own.items())
            assert not any(mask & files.layout.shareable for mask in own.values())
            assert sum(masks) == files.full - 3 * ("admin" in files.groups)
    assert all(group.cpus == wanted[name].cpus for name, group in ours.items())
    return ours


STEPS = st.tuples(
    st.integers(0, 6), st.integers(1, 9), st.booleans(), st.none() | st.integers(0, 9)
)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(STEPS, max_size=25), st.booleans())
def test_masks_are_contiguous_disjoint_and_legal_through_starts_ends_and_crashes(
    layout, steps, shared
):
    files, wanted = FakeFiles(LAYOUTS[layout]), {}
    if shared:
        with_a_neighbour(files)
    before = copy.deepcopy(files.groups)
    with tempfile.TemporaryDirectory() as folder:
        for cpu, ways, others_run, dies_after in steps:
            cache = next(cache for cache, cpus in files.layout.caches.items() if cpu in cpus)
            if wanted.pop(name := f"job-{cpu}", None) is None:
                wanted[name] = Partition(
                    frozenset({cpu}), {cache: max(ways, files.layout.min_bits)}
                )
            if dies_after is not None:
                files.changes_left = dies_after
                with suppress(KeyboardInterrupt):
                    partitions(files, folder).apply(wanted, others_run)
                files.changes_left = float("inf")
            problem = partitions(files, folder).apply(wanted, others_run)
            assert problem is None or "no class left" in problem or "no room" in problem
            assert (problem is None) == (len(check_masks(files, wanted)) == len(wanted))
            assert files.groups.get("admin") == before.get("admin")
        assert partitions(files, folder).apply({}) is None
        assert files.groups == before
        assert not list(Path(folder).iterdir())


def test_spare_ways_are_shared_out_again_when_a_job_ends(tmp_path):
    files = FakeFiles(LAYOUTS["haswell"])
    jobs = {name: Partition(frozenset({cpu}), {0: 4}) for cpu, name in enumerate("ab")}
    partitions(files, tmp_path).apply(jobs, others_run=False)
    assert [g.masks["L3"][0] for g in files.groups.values()] == [0xC0000, 0x1FF, 0x3FE00]
    partitions(files, tmp_path).apply({"b": jobs["b"]}, others_run=False)
    assert files.groups["mlsched-me-b"].masks["L3"][0] == 0x3FFFF


def test_what_stands_in_the_way_is_named_and_left_alone(tmp_path, monkeypatch):
    files, job = FakeFiles(LAYOUTS["epyc"]), {"a": Partition(frozenset({6, 7}), {8: 2})}
    with_a_neighbour(files)
    assert "another program's" in partitions(files, tmp_path).apply(job)
    assert (files.groups["admin"].cpus, files.groups["mlsched-me-a"].cpus) == ({7}, {6})
    stranger = Partitions(Resctrl(files), "other", tmp_path / "other.json")
    assert "another mlsched node" in stranger.apply(job)
    partitions(files, tmp_path).apply({})
    monkeypatch.setattr(files.layout, "monitor_ids", 2)
    assert partitions(files, tmp_path).apply(job) == "Out of RMIDs"
    files.locked_by_other = True
    assert "locked" in partitions(files, tmp_path).apply(job)
    with pytest.raises(OSError, match="not mounted"):
        Resctrl(ResctrlFiles(tmp_path))
