"""GPU code against the fake NVML."""

import getpass
import importlib.util
import inspect
import os

import pynvml
import pytest

from mlsched.model.node import ForeignProcess
from mlsched_workers.hardware import nvml
from mlsched_workers.hardware.attribution import Attribution, Holder
from mlsched_workers.hardware.nvml import GpuProcess, GpuSample
from tests.gpus import FAKES, Cards, card

NO_SUCH_PID = 2**22 + 5


@pytest.fixture
def fake(monkeypatch):
    spec = importlib.util.spec_from_file_location("fake_pynvml", FAKES / "pynvml.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(nvml, "pynvml", module)
    return module


@pytest.fixture
def machine(fake, tmp_path, monkeypatch):
    def make(*cards):
        cards = Cards(tmp_path, *cards)
        monkeypatch.setenv("FAKE_NVML", str(cards.path))
        return nvml.Nvml(), cards

    return make


def test_the_fake_has_the_real_modules_signatures(fake):
    functions = {name: f for name, f in vars(fake).items() if name.startswith("nvml")}
    assert len(functions) > 10
    for name, function in functions.items():
        assert inspect.signature(function) == inspect.signature(getattr(pynvml, name)), name


def test_a_machine_without_the_driver_has_no_gpus_and_says_why():
    found = nvml.Nvml()
    assert found.gpus or found.problem


def test_cards_are_numbered_in_bus_order(machine):
    found, _ = machine(card("GPU-fast", 0xB1, 81_920), card("GPU-slow", 0x3B))
    assert [(g.index, g.uuid, g.mem_mib, g.cuda_name) for g in found.gpus] == [
        (0, "GPU-slow", 16_384, "0"),
        (1, "GPU-fast", 81_920, "1"),
    ]


def test_only_mig_slices_go_by_uuid(machine):
    slices = [{"uuid": f"MIG-{n}", "mib": 10_000} for n in "ab"]
    found, _ = machine(card("GPU-whole", 1), card("GPU-cut", 2, mig=slices))
    assert [gpu.cuda_name for gpu in found.gpus] == ["0", "MIG-a", "MIG-b"]
    assert found.sample("MIG-a") == GpuSample()


@pytest.mark.parametrize(
    ("listed", "indices"),
    [(None, [0, 1, 2]), ("", []), ("2,0", [2, 0]), ("GPU-bb", [1]), ("0,-1,1", [0]), ("1, 7", [1])],
)
def test_the_nodes_own_visible_list_is_respected(machine, listed, indices):
    found, _ = machine(*(card(f"GPU-{name * 8}", bus) for bus, name in enumerate("abc")))
    assert [gpu.index for gpu in nvml.visible(found.gpus, listed)] == indices


def test_a_card_that_falls_off_the_bus_is_reported(machine):
    found, cards = machine(card("GPU-a", 1))
    cards.cards[0]["lost"] = True
    cards.save()
    assert "lost" in found.sample("GPU-a").error


def test_a_desktop_is_not_a_stranger(machine):
    found, cards = machine(card("GPU-a", 1))
    cards.run_on(0, {"pid": 1, "mib": 1500, "kind": "graphics"}, {"pid": os.getpid(), "mib": 250})
    reading, _ = Attribution(600, True, False).read(found.sample("GPU-a"), [])
    assert (reading.foreign, reading.other_mib) == ((), 1750)


def sample(*processes):
    return GpuSample(sum(mib for _, mib in processes), 0, tuple(GpuProcess(*p) for p in processes))


def test_a_stranger_is_named():
    (stranger,) = Attribution(600, True, False).read(sample((os.getpid(), 5000)), [])[0].foreign
    assert (stranger.pid, stranger.user, stranger.mem_mib) == (os.getpid(), getpass.getuser(), 5000)


def test_a_stranger_beside_our_task_is_still_one():
    ours = [Holder("ann-1.1.0", frozenset({77}))]
    reading, used = Attribution(600, True, False).read(sample((77, 900), (os.getpid(), 5000)), ours)
    assert (len(reading.foreign), reading.other_mib, used) == (1, 5000, {"ann-1.1.0": 900})


def test_in_a_container_host_pids_do_not_make_our_jobs_foreign():
    attribution = Attribution(600, host_pids=False, shared_with_other_nodes=False)
    attribution.read(sample((1, 700)), [])
    ours = [Holder("ann-1.1.0", frozenset({12}))]
    reading, used = attribution.read(sample((1, 700), (NO_SUCH_PID, 4000)), ours)
    assert reading.foreign == (ForeignProcess(1, None, None, 700),)
    assert used == {"ann-1.1.0": 4000}


def test_a_container_that_is_shown_no_processes_goes_by_memory():
    attribution = Attribution(600, host_pids=False, shared_with_other_nodes=False)
    assert attribution.read(GpuSample(9000), [])[0].foreign
    assert not attribution.read(GpuSample(9000), [Holder("ann-1.1.0", frozenset())])[0].foreign
