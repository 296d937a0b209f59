"""Logs that have misled a stop rule, each in several forms, read as `mlsched replay` reads them."""

import math
import random
from itertools import product

import pytest

from mlsched.cli.main import main
from mlsched_workers.supervisor.curves.parser import LogParser


def loss(step, floor=0.3, scale=10):
    return floor + 2 * math.exp(-step / scale)


def test_a_plain_curve_is_stopped_where_it_has_flattened(replay):
    lines = [f"epoch {e} loss {loss(e):.4f}" for e in range(1, 301)]
    assert replay(lines)["points"] == 300
    found = replay(lines, "--stop=converged")
    assert (found["metric"], found["reason"], found["doubt"]) == ("loss", "converged", None)
    assert 50 < found["stopped_at"] == found["points"] < 200


def test_a_log_from_windows_reads_like_a_clean_one(replay):
    lines = [
        "epoch,loss,val_loss",
        "",
        *(f"{e},{loss(e):.3f},{loss(e, 0.4):.3f}" for e in range(9)),
    ]
    saved = b"\xef\xbb\xbf" + "\r\n".join(lines).encode()
    assert replay(saved) == replay(lines)
    assert replay(saved)["points"] == 9


def test_a_missing_log_and_an_unknown_direction_are_bad_input(tmp_path, capsys):
    assert main(["replay", str(tmp_path / "none.log")]) == 2
    assert main(["replay", "x", "--metric=quality", "--stop=converged"]) == 2
    assert "--mode max or min" in capsys.readouterr().err


def test_under_halving_the_files_are_a_sweep(replay):
    runs = [[f"epoch {e} loss {loss(e, floor):.4f}" for e in range(1, 28)] for floor in (1, 2, 0.5)]
    rows = replay(runs[2], "--stop=halving", "--steps=27", more=runs[:2])
    assert [row["reason"] for row in rows] == [None, "halved", None]
    assert rows[1]["stopped_at"] < 18


@pytest.mark.parametrize(
    "line",
    [
        "{{'loss': {v}, 'grad_norm': {g}, 'epoch': {e}.0}}",
        "{{'loss': '{v}', 'grad_norm': '{g}', 'epoch': '0.{e:02}'}}",
        "epoch {e} | loss {v:.4f} | gnorm {g}",
    ],
)
def test_a_zero_with_a_broken_gradient_is_a_divergence(replay, line):
    lines = [line.format(e=e, v=round(loss(e), 3), g=1.5) for e in range(1, 6)]
    lines += (line.format(e=e, v=0.0, g="nan") for e in range(6, 30))
    found = replay(lines, "--stop=target", "--target=0.5")
    assert (found["reason"], found["best"]) == ("diverged", round(loss(5), 3))


def test_a_sudden_zero_is_in_doubt_and_a_gradual_one_is_real(replay):
    sudden = [f"step {s} loss {loss(s) if s < 6 else 0:.4f}" for s in range(1, 60)]
    found = replay(sudden, "--stop=target", "--target=0.5")
    assert (found["reason"], found["best"]) == (None, round(loss(5), 4))
    assert "placeholder" in found["doubt"]
    assert replay([f"step {s} loss {loss(s, 0, 2):.4f}" for s in range(60)])["best"] == 0


@pytest.mark.parametrize("blank", ["nan", "0.0000", "-1", "inf", "9999.0"])
@pytest.mark.parametrize("every", [10, 40])
def test_a_placeholder_for_a_validation_loss_decides_nothing(replay, blank, every):
    lines = [
        f"Epoch {e}/40 train_loss={loss(e):.4f} "
        f"val_loss={blank if e % every else round(loss(e, 0.6), 4)}"
        for e in range(1, 41)
    ]
    found = replay(lines, "--stop=target", "--target=0.5")
    assert (found["reason"], found["best"]) == (None, round(loss(40, 0.6), 4))


def test_zeros_between_real_scores_are_gaps(replay):
    lines = [
        f"epoch {e} loss 1.5 val_acc {0 if e % 5 else 1 - loss(e, 0, 99) / 2:.4f}"
        for e in range(1, 200)
    ]
    assert replay(lines, "--metric=val_acc", "--stop=converged")["reason"] is None


@pytest.mark.parametrize("tag", ["[rank{}] ", "[default{}]:", "Rank {} | ", ""])
@pytest.mark.parametrize("blank", ["-1.0000", "0.0000", "nan"])
@pytest.mark.parametrize("last_first", [False, True])
def test_stages_without_a_loss_do_not_hide_the_one_that_has_it(replay, tag, blank, last_first):
    ranks = (3, 0, 1, 2) if last_first else range(4)
    lines = [
        f"{tag.format(rank)}step: {s} loss: {round(loss(s), 4) if rank == 3 else blank}"
        for s in range(1, 31)
        for rank in ranks
    ]
    found = replay(lines, "--stop=target", "--target=0.1")
    assert (found["reason"], found["step"], found["best"]) == (None, 30, round(loss(30), 4))


@pytest.mark.parametrize(
    ("where", "ranks"),
    [*product(["step {} ", "epoch {} ", "Epoch 1 [{}/500] "], [8, 100]), ("", 8)],
)
def test_one_nan_on_every_rank_is_one_nan(replay, where, ranks):
    def log(broken):
        values = ((s, "nan" if s in broken else round(loss(s), 4)) for s in range(1, 16))
        return [f"{where.format(s)}loss {value}" for s, value in values for _ in range(ranks)]

    assert replay(log({6}), "--stop=converged")["reason"] is None
    assert replay(log(range(6, 11)), "--stop=converged")["reason"] == "diverged"


def test_ranks_that_are_a_step_apart_give_each_step_once(replay):
    order = [1, 1, 1, 2, 2, 3, 2, 3, 3, 4, 4, 5, 4, 5, 5]
    found = replay([f"step {s} loss {loss(s) + i / 1000:.4f}" for i, s in enumerate(order)])
    assert (found["points"], found["step"], found["doubt"]) == (5, 5, None)


@pytest.mark.parametrize(
    ("heading", "line"),
    [
        ("Fold {f}/3", "Epoch {e} loss {v}"),
        ("--- fold {z} ---", "step {e} loss {v}"),
        ("", "fold={z} epoch={e} loss={v}"),
        ("Seed {f} of 3", "loss {v}"),
        ("", "Epoch {e}/25 - loss: {v}"),
        ("", "step {e} loss {v}"),
        ("", "step {g} loss {v}"),
        ("", "loss {v}"),
    ],
)
def test_folds_are_not_taken_for_overfitting(replay, heading, line):
    lines = []
    for fold in range(3):
        lines.append(heading.format(f=fold + 1, z=fold))
        lines += (
            line.format(z=fold, e=e, g=25 * fold + e, v=round(loss(e), 4)) for e in range(1, 26)
        )
    found = replay(lines, "--stop=converged")
    assert (found["reason"], found["points"]) == (None, 75)
    assert "several times" in found["doubt"]


def test_an_announced_first_fold_is_not_stopped_however_flat(replay):
    lines = ["Fold 1", *(f"epoch {e} loss {loss(e):.4f}" for e in range(300))]
    assert replay(lines, "--stop=converged")["reason"] is None
    assert replay(["seed 42, run 7", *lines[1:]], "--stop=converged")["reason"] == "converged"


@pytest.mark.parametrize(
    ("heading", "search", "train"),
    [
        ("", "iter {s} lr={lr:.2e} loss={v}", "iter {s} lr=1.0e-03 loss={v}"),
        ("", "step {s} lr {lr:.2e} loss {v}", "epoch {s} loss {v}"),
        ("Running the LR finder", "step {s} loss {v}", "step {s} loss {v}"),
        ("", "[lr_find] loss: {v}", "loss {v}"),
    ],
)
def test_a_search_for_a_learning_rate_is_no_part_of_the_training(replay, heading, search, train):
    values = [*(round(2.3 - s / 9, 3) for s in range(20)), 3.0, 40.0, *["nan"] * 8]
    lines = [heading, *(search.format(s=s, lr=1e-6 * 1.7**s, v=v) for s, v in enumerate(values, 1))]
    lines += (train.format(s=s, v=round(loss(s), 4)) for s in range(1, 301))
    found = replay(lines, "--stop=converged")
    assert (found["reason"], found["best"]) == ("converged", pytest.approx(0.3, abs=0.01))
    assert found["stopped_at"] > 50


def test_a_warm_up_is_no_search(replay):
    lines = [f"step {s} lr {min(s, 50) * 1e-5:.2e} loss {loss(s):.4f}" for s in range(1, 301)]
    assert replay(lines, "--stop=converged")["reason"] == "converged"


@pytest.mark.parametrize(
    "name", ["val_fscore", "val_f_beta", "val_jaccard", "eval_sacrebleu", "val_rocauc"]
)
def test_scores_are_maximised(replay, name):
    lines = [f"epoch {e} {name} {1 - loss(e, 0, 50) / 3:.4f}" for e in range(1, 71)]
    found = replay(lines, f"--metric={name}", "--stop=converged", "--steps=70")
    assert (found["reason"], found["best"]) == (None, round(1 - loss(70, 0, 50) / 3, 4))
    wrong = replay(lines, f"--metric={name}", "--stop=converged", "--mode=min")
    assert (wrong["reason"], "--mode" in wrong["doubt"]) == (None, True)


@pytest.mark.parametrize("metric", ["val_loss", "val_acc"])
def test_a_training_loss_of_nan_fails_a_job_that_watches_another_value(replay, metric):
    lines = [
        "step 0 loss 6.0 val_loss 6.0 val_acc 0.1",
        *(f"step {s} loss nan" for s in range(1, 9)),
    ]
    assert replay(lines, f"--metric={metric}", "--stop=converged")["stopped_at"] == 5


@pytest.mark.parametrize(
    "other",
    [
        "Test (EMA): [9/9] Loss: 6.9 (6.9)",
        "[ema] val loss: 6.9",
        "teacher val_loss: 6.9",
        "test loss 6.9",
    ],
)
@pytest.mark.parametrize("is_first", [False, True])
def test_another_models_or_sets_values_stay_out_of_the_curve(replay, other, is_first):
    lines = []
    for e in range(1, 60):
        own = f"val loss {loss(e, 0.4, 80):.4f}"
        lines += [f"epoch {e} loss {loss(e):.4f}", *((other, own) if is_first else (own, other))]
    found = replay(lines, "--stop=converged")
    assert (found["reason"], found["doubt"], found["name"]) == (None, None, "val_loss")
    assert found["best"] == round(loss(59, 0.4, 80), 4)


def test_two_validation_sets_under_one_name_are_in_doubt(replay):
    lines = []
    for e in range(1, 60):
        lines += [f"epoch {e} loss 1.5", "[wiki] val loss: 2.0", f"[code] val loss: {loss(e):.3f}"]
    found = replay(lines, "--stop=converged")
    assert (found["reason"], "several series" in found["doubt"]) == (None, True)


@pytest.mark.parametrize(
    "aside",
    [
        "Iter [60/2000] mIoU: 0.3, loss: 1.0",
        "Iter [60/2000] loss: 1.0",
        "Val: Iter [7/7] loss: 1.0",
    ],
)
def test_a_validations_own_counter_does_not_move_the_step(replay, aside):
    lines = []
    for s in range(100, 2001, 100):
        lines += [aside] * (s % 500 == 0) + [f"Iter [{s}/2000] loss: {loss(s, 0.5, 900):.4f}"]
    assert replay(lines)["step"] == 2000


@pytest.mark.parametrize("line", ["step {s} loss {v}", "epoch {s} loss {v}"])
def test_steps_that_are_taken_again_are_not_overfitting(replay, line):
    steps = [*range(1, 61), *range(20, 81)]
    found = replay(
        [line.format(s=s, v=round(loss(s, 0.1, 40), 4)) for s in steps], "--stop=converged"
    )
    assert (found["reason"], found["step"], found["doubt"]) == (None, 80, None)


def test_noisy_batches_over_many_epochs_are_one_run(replay):
    draws = random.Random(0)
    lines = []
    for e in range(1, 41):
        lines += (
            f"Epoch {e}, batch {b}/50, loss {abs(loss(e) + draws.gauss(0, 0.2)):.4f}"
            for b in range(10, 51, 10)
        )
        lines += [f"Epoch {e} done. Average loss: {loss(e):.4f}", "Best epoch so far: epoch 1"]
    found = replay(lines)
    assert (found["step"], found["doubt"]) == (2000, None)


@pytest.mark.parametrize(
    ("line", "metric"),
    [
        ("[{s}]\tvalidation_0-logloss:{t}\tvalidation_1-logloss:{v}", "logloss"),
        ("[{s}]\ttrain-rmse:{t}\ttrain-auc:0.9\teval-rmse:{v}\teval-auc:0.8", "loss"),
        ("[{s}]\tvalidation_0-mlogloss:{v}", "validation_0-mlogloss"),
        ("[{s}]\ttraining's binary_logloss: {t}\tvalid_1's binary_logloss: {v}", "logloss"),
        ("[{s}]\tvalid_0's l2: {v}", "loss"),
        ("[{s}]\tcv_agg's train l1: {t} + 0.01\tcv_agg's valid l1: {v} + 0.02", "l1"),
        ("{s}:\tlearn: {t}\ttest: {v}\tbest: {v} ({s})\ttotal: 5ms\tremaining: 1s", "loss"),
    ],
)
def test_boosted_trees_give_a_curve(replay, line, metric):
    lines = [
        line.format(s=s, t=round(loss(s), 5), v=round(loss(s, 0.4), 5)) for s in range(0, 50, 5)
    ]
    found = replay(lines, f"--metric={metric}")
    assert (found["points"], found["step"], found["best"]) == (10, 45, round(loss(45, 0.4), 5))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("epoch     train_loss  valid_loss  accuracy  time", "{e}   {t}   {v}   0.5   00:04"),
        ("Epoch\tTraining Loss\tValidation Loss", "{e}\t{t}\t{v}"),
        ("| epoch | loss | val_loss |\n|---|---|---|", "| {e} | {t} | {v} |"),
        ("┃ Step ┃ Train loss ┃ Val loss ┃", "│ {e} │ {t} │ {v} │"),
        (
            "  epoch    train_loss    valid_loss     dur\n-------  ---",
            "  {e}  \x1b[36m{t}\x1b[0m  {v}  0.1",
        ),
        ("step;loss;val_loss", "{e};{t};{v}"),
    ],
)
def test_tables_give_a_curve(replay, header, row):
    lines = [header]
    for e in range(1, 13):
        lines += [
            row.format(e=e, t=round(loss(e), 4), v=round(loss(e, 0.4), 4)),
            "saving the best loss model",
        ]
    found = replay(lines)
    assert (found["points"], found["step"], found["best"]) == (12, 12, round(loss(12, 0.4), 4))


@pytest.mark.parametrize("every", [1, 25])
def test_a_flat_value_on_a_bar_goes_on_and_a_stale_one_does_not(replay, every):
    lines = [
        f"\r 1%|#| {n}/2000 [00:01<00:09, 9it/s, loss={loss(n // every, scale=100 / every):.3g}]"
        for n in range(2001)
    ]
    found = replay("".join(lines).encode())
    assert found["step"] > 1700
    assert found["points"] <= 1 + 2000 / every
    assert replay("".join(lines).encode(), "--stop=converged")["reason"] == "converged"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ('"epoch","loss","val_loss"', '"{0}","0.{1}","0.{1}"'),
        ("epoch;loss;val_loss", "{0};0,{1};0,{1}"),
        ("epoch,loss,val_loss,note", "{0},0.{1},0.{1},saved a model"),
        ("| epoch | val_loss | note |", "| {0} | 0.{1} | |"),
        ("epoch,step,train_loss,val_loss", "{0},{0},,0.{1}"),
    ],
)
def test_a_table_may_have_quotes_words_and_empty_cells(replay, header, row):
    found = replay([header, *(row.format(epoch, 90 - epoch) for epoch in range(1, 10))])
    assert (found["name"], found["points"], found["best"]) == ("val_loss", 9, 0.81)


@pytest.mark.parametrize("lines_an_epoch", [1, 3])
def test_epoch_headings_give_the_total_of_lines_that_have_no_step(lines_an_epoch):
    parser = LogParser("loss", None)
    for epoch in range(1, 4):
        parser.read(f"Epoch {epoch}/20")
        points = [
            parser.read(f"train loss: {loss(epoch + n / 9):.4f}") for n in range(lines_an_epoch)
        ]
    assert points[-1][0]["_total"] == 20 * lines_an_epoch
