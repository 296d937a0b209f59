"""`doctor --gpu`, on the fake NVML and CUDA driver."""

import uuid

import pytest

from tests.gpus import Cards, card


@pytest.fixture
def cards(tmp_path):
    return Cards(tmp_path, *(card(f"GPU-{uuid.UUID(int=n)}", n) for n in (1, 2))).add_driver()


def test_it_runs_jobs_on_the_gpus_and_names_what_fails(make_cluster, cards, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('the driver is too old')")
    env = cards.env | {"PYTHONPATH": f"{cards.env['PYTHONPATH']}:{tmp_path}"}
    report = make_cluster(env=env).json("doctor", "--gpu", status=1)
    passed = ("versions", "GPUs", "pinning", "attribution", "other GPUs", "--gpu-mem", "suspension")
    expected = dict.fromkeys(passed, "ok") | {"torch": "problem", "serving": "note", "NCCL": "note"}
    assert {each["check"]: each["status"] for each in report} == expected, report
    assert "the driver is too old" in report[7]["detail"]


def test_it_leaves_busy_gpus_alone(make_cluster, cards):
    for position in (0, 1):
        cards.run_on(position, {"pid": 1, "mib": 5000})
    printed = make_cluster(env=cards.env).run("doctor", "--gpu", status=1).stdout
    assert "no whole GPU is idle" in printed
