import os

import pytest

from mlsched.local.cpus import read_cpus
from mlsched.model.node import CpuSlot, GpuSlot
from mlsched_workers.hardware import cgroups
from mlsched_workers.hardware.devices import Share, divide

CPUS = [CpuSlot(core + 4 * thread, core) for core in range(4) for thread in range(2)]
GPUS = [GpuSlot(i, f"GPU-{i}", "card", 16_000) for i in range(2)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_topology_is_read_for_the_allowed_cpus_only(tmp_path):
    write(tmp_path / "node/node0/cpulist", "0-1,4-5\n")
    write(tmp_path / "node/node1/cpulist", "2-3,6-7\n")
    for cpu in range(8):
        write(
            tmp_path / f"cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 4},{cpu % 4 + 4}\n"
        )
    assert read_cpus({1, 2, 5, 7}, tmp_path) == [
        CpuSlot(1, 1, 0),
        CpuSlot(5, 1, 0),
        CpuSlot(2, 2, 1),
        CpuSlot(7, 3, 1),
    ]


def test_local_nodes_divide_whole_cores_and_gpus():
    parts = [divide(CPUS, GPUS, Share(i, 3), None, None) for i in range(3)]
    assert [[slot.cpu for slot in part.cpus] for part in parts] == [[0, 4, 1, 5], [2, 6], [3, 7]]
    assert [[gpu.index for gpu in part.gpus] for part in parts] == [[0], [1], []]
    assert not any(part.oversubscribed for part in parts)


def test_excess_becomes_slots_on_the_real_devices():
    part = divide(CPUS[:2], GPUS, Share(), 5, 4)
    assert [slot.cpu for slot in part.cpus] == [0, 4, 0, 4, 0]
    assert [(gpu.index, gpu.mem_mib) for gpu in part.gpus] == [(0, 8000), (1, 8000)] * 2
    assert part.oversubscribed


def test_gpus_can_be_declared_where_nvml_shows_none():
    part = divide(CPUS, [], Share(), None, 2)
    assert ([gpu.cuda_name for gpu in part.gpus], part.oversubscribed) == (["0", "1"], True)


@pytest.mark.parametrize("delegated", [True, False])
def test_cgroup_v2_is_touched_only_where_it_was_delegated(tmp_path, monkeypatch, delegated):
    unit = tmp_path / "system.slice/mlsched.service"
    write(unit / "cgroup.procs", f"{os.getpid()}\n")
    write(tmp_path / "membership", "0::/system.slice/mlsched.service\n")
    monkeypatch.setattr(cgroups, "_is_delegated", lambda path: delegated)
    assert cgroups.find_parent(tmp_path, tmp_path / "membership") == (unit if delegated else None)
    written = {str(p.relative_to(unit)): p.read_text() for p in unit.rglob("cgroup.*")}
    del written["cgroup.procs"]
    moved = {"mlsched-daemons/cgroup.procs": str(os.getpid()), "cgroup.subtree_control": "+memory"}
    assert written == (moved if delegated else {})
