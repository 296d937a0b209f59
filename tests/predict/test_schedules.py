"""Learning-rate schedules that make a curve look finished, as `mlsched replay` reads them."""

import math
import random

import pytest

from mlsched_workers.supervisor.curves.line_formats import learning_rate

EPOCHS = 200
CONVERGED = ("--stop=converged", f"--steps={EPOCHS}")


def cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


SCHEDULES = {
    "two drops": lambda e: 0.1 ** ((e > 100) + (e > 150)),
    "a late drop": lambda e: 1 if e <= 185 else 0.1,
    "three small drops": lambda e: 0.2 ** ((e > 60) + (e > 120) + (e > 160)),
    "stable, then decay": lambda e: min(e / 10, 1, (201 - e) / 30),
    "cosine": lambda e: cosine(e / 201),
    "one cycle": lambda e: min(0.04 + e / 80, (201 - e) / 120),
}


def curve(schedule, seed=0, noise=0.003):
    """It learns within 30 epochs, and then stands above its floor by as much as its rate."""
    draws = random.Random(seed)
    return [
        0.27 + 0.27 * schedule(e) + 2 * math.exp(-e / 5) + draws.gauss(0, noise)
        for e in range(1, EPOCHS + 1)
    ]


def log(schedule, values=None, line="Epoch {e} lr={lr:.6f} val_loss={v:.4f}"):
    values = values or curve(schedule)
    lines = (line.format(e=e, lr=0.1 * schedule(e), v=v) for e, v in enumerate(values, 1))
    return "\n".join(lines).splitlines()


def is_unharmed(row, values):
    return row["best"] <= 1.01 * min(values) + 1e-4


@pytest.mark.parametrize("noise", [0, 0.003])
@pytest.mark.parametrize("name", SCHEDULES)
def test_no_run_has_converged_while_its_rate_has_yet_to_fall(replay, name, noise):
    curves = [curve(SCHEDULES[name], seed, noise) for seed in range(3)]
    *earlier, last = (log(SCHEDULES[name], values) for values in curves)
    rows = replay(last, *CONVERGED, more=earlier)
    for row, values in zip(rows, curves, strict=True):
        assert row["best"] <= 1.01 * min(values) + 2 * noise + 1e-4


@pytest.mark.parametrize(
    "line",
    [
        "Epoch {e}/200 - val_loss: {v:.4f} - learning_rate: {lr:.4e}",
        "Epoch {e}/200\n{{'eval_loss': {v:.4f}, 'learning_rate': {lr}}}",
        "Epoch {e}/200\ncurrent learning rate: [{lr}]\nValidation loss: {v:.4f}",
        "Adjusting learning rate of group 0 to {lr:.4e}.\nepoch {e} of 200, val loss {v:.4f}",
        "step {e}/200 | LR {lr:.2E} | val_loss {v:.4f}",
    ],
)
def test_the_rate_and_the_total_are_read_from_the_log(replay, line):
    values = curve(schedule := SCHEDULES["a late drop"], noise=0)
    assert is_unharmed(replay(log(schedule, values, line), "--stop=converged"), values)


def test_a_table_gives_the_rate(replay):
    values = curve(schedule := SCHEDULES["a late drop"], noise=0)
    lines = ["epoch,lr,val_loss", *log(schedule, values, "{e},{lr},{v:.4f}")]
    assert is_unharmed(replay(lines, *CONVERGED), values)


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("base_lr: 1.0e-02 lr: 3.0e-04 loss: 2", 3e-4),
        ("train/lr=0.5", 0.5),
        ("lr-AdamW=1e-3", 1e-3),
        ("lr: tensor(0.01)", 0.01),
        ("LearningRateScheduler setting learning rate to 0.02.", 0.02),
        ("min_lr=1e-6 lr_decay=0.1 lrf=0.01", None),
        ("initial learning rate: 0.1", None),
        ("saved to runs/lr=0.1/model.pt", None),
        ("lr=-1", None),
    ],
)
def test_only_the_present_rate_is_taken_for_it(line, rate):
    assert learning_rate(line) == rate


@pytest.mark.parametrize("cycles", [(50, 50, 50, 50), (13, 27, 53, 107), (100, 100)])
def test_no_run_has_converged_while_its_rate_may_restart(replay, cycles):
    rates = [cosine(step / length) for length in cycles for step in range(length)]
    floors = [1 - 0.15 * number for number, length in enumerate(cycles) for _ in range(length)]
    values = [floor + 0.5 * max(0, rate - 0.3) for floor, rate in zip(floors, rates, strict=True)]
    lines = log(lambda e: rates[e - 1], values)
    assert all(is_unharmed(row, values) for row in replay(lines, *CONVERGED, more=[lines]))


def test_a_run_whose_rate_is_spent_is_stopped(replay):
    values = curve(schedule := lambda e: 0.1 ** ((e > 30) + (e > 50) + (e > 70)), noise=0.0003)
    row = replay(log(schedule, values), *CONVERGED)
    assert 70 < row["stopped_at"] < 130
    assert is_unharmed(row, values)


def test_one_whole_run_shows_that_the_rate_stays_as_it_is(replay):
    first, second = (log(lambda e: 1, curve(lambda e: 1, seed, 0.0005)) for seed in range(2))
    whole, stopped = replay(second, *CONVERGED, more=[first])
    assert whole["reason"] is None
    assert stopped["stopped_at"] < 100


def test_overfitting_does_not_wait_for_the_end_of_a_decay(replay):
    values = [0.4 + math.exp(-e / 5) + e / 400 for e in range(1, EPOCHS + 1)]
    assert replay(log(lambda e: 1 - e / 201, values), *CONVERGED)["stopped_at"] <= 110


def test_a_rate_among_the_settings_is_no_schedule(replay):
    lines = log(lambda e: 1, curve(lambda e: 1, noise=0), "Epoch {e} val_loss={v:.4f}")
    assert replay(["Namespace(lr=0.1, epochs=200)", *lines], *CONVERGED)["stopped_at"] < 120


@pytest.mark.parametrize("options", [CONVERGED, CONVERGED[:1]])
@pytest.mark.parametrize("name", ["two drops", "three small drops"])
def test_with_no_rate_and_no_history_the_usual_drops_are_waited_for(replay, name, options):
    lines = log(SCHEDULES[name], line="Epoch {e} val_loss={v:.4f}")
    assert all(row["best"] < 0.285 for row in replay(lines, *options, more=[lines]))


def test_a_target_is_not_given_up_before_the_rate_has_fallen(replay):
    row = replay(log(SCHEDULES["a late drop"]), "--stop=target", "--target=0.31", "--steps=200")
    assert (row["reason"], row["stopped_at"]) == ("target", 186)


def test_a_log_that_begins_midway_is_not_taken_for_a_long_plateau(replay):
    lines = [f"step {s} val_loss {3 - s / 5000:.4f}" for s in range(5000, 10_001, 5)]
    assert replay(lines, "--stop=converged", "--steps=10000")["step"] > 9800


@pytest.mark.parametrize("rate", ["", "lr=0.1"])
def test_a_total_that_is_only_a_generous_cap_is_not_waited_for(replay, rate):
    draws = random.Random(0)
    values = (0.5 + 2 * math.exp(-e / 3) + draws.gauss(0, 0.005) for e in range(1, 1001))
    lines = [f"epoch {e}/100000 {rate} val_loss={v:.4f}" for e, v in enumerate(values, 1)]
    assert replay(lines, "--stop=converged")["stopped_at"] < 500
