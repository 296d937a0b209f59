import os

import pytest

from mlsched.local.cpus import read_cpus
from mlsched.model.node import CpuSlot, GpuSlot
from mlsched_workers.hardware import cgroups
from mlsched_workers.hardware.devices import Share, divide
from mlsched_workers.supervisor import memory_nodes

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


@pytest.mark.parametrize(
    ("own", "is_delegated", "is_used"),
    [
        ("mlsched-jobs-1.scope", False, True),
        ("session-1.scope", False, False),
        ("run-1.scope", True, True),
        ("node.service", True, False),  # systemd could not restart it
        ("node.service/mlsched-daemons", True, True),
    ],
)
def test_cgroup_v2_is_touched_only_where_systemd_allows_it(
    tmp_path, monkeypatch, own, is_delegated, is_used
):
    unit = tmp_path / own.removesuffix("/mlsched-daemons")
    write(unit / "cgroup.type", "domain")
    write(unit / "cgroup.procs", "123")
    write(tmp_path / "membership", f"0::/{own}\n")
    monkeypatch.setattr(cgroups, "has_systemd", lambda: True)
    monkeypatch.setattr(cgroups, "_works", lambda *_: True)
    monkeypatch.setattr(os, "getxattr", lambda *_: b"%d" % is_delegated)
    parents = cgroups.find_parents(tmp_path / "membership", tmp_path)
    assert parents.get("memory") == (unit if is_used else None)
    assert (unit / "mlsched-daemons/cgroup.procs").exists() == is_used


def test_a_task_keeps_to_its_memory_nodes_only_while_they_have_room(tmp_path, monkeypatch):
    def describe(node, cpus, free_gib):
        sizes = {"MemTotal": 64, "MemFree": free_gib, "Active(file)": 0, "Inactive(file)": 4}
        lines = (f"Node {node} {name}: {gib << 20} kB\n" for name, gib in sizes.items())
        write(tmp_path / f"node{node}/meminfo", "".join(lines))
        write(tmp_path / f"node{node}/cpulist", f"{cpus}\n")

    monkeypatch.setattr(memory_nodes, "NODES", str(tmp_path))
    for node, cpus in enumerate(("0-3,8", "4-7", "")):
        describe(node, cpus, 40)
    choose, nodes = memory_nodes.MemoryNodes.choose, {0, 1, 2}
    assert (chosen := choose([8], nodes, 0)).allowed == {0, 2}
    assert choose([3, 4], nodes, 0) is choose([0], nodes, 30 << 30) is None
    describe(0, "0-3,8", 10)
    assert chosen.are_short()
