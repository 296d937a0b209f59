import json
import math

import pytest

from mlsched_workers.supervisor import log_files
from mlsched_workers.supervisor.curves import marks, recorder, scanner
from mlsched_workers.supervisor.curves.parser import LogParser
from mlsched_workers.supervisor.curves.recorder import Recorder

#: Lines as scripts and frameworks print them, and what each should give.
LINES = [
    ("epoch 3 loss 0.4312", {"loss": 0.4312, "step": 3}),
    ("Epoch [2/10], Step [300/600], Loss: 0.2841", {"loss": 0.2841, "step": 300}),
    (
        "step=1200 train_loss=1.93 val_loss=2.05 lr=3e-4",
        {"train_loss": 1.93, "val_loss": 2.05, "step": 1200},
    ),
    (
        "{'loss': 2.1034, 'grad_norm': 1.2, 'learning_rate': 4.9e-05, 'epoch': 0.12}",
        {"loss": 2.1034},
    ),
    ('{"step": 40, "loss": 0.93}', {"loss": 0.93, "step": 40}),
    (
        "469/469 - 4s 8ms/step - accuracy: 0.9012 - loss: 0.3311 - val_accuracy: 0.9534 - "
        "val_loss: 0.1602",
        {
            "loss": 0.3311,
            "val_loss": 0.1602,
            "accuracy": 0.9012,
            "val_accuracy": 0.9534,
            "step": 469,
        },
    ),
    (
        "Epoch 1:  45%|████▌     | 422/938 [00:05<00:06, 81.2it/s, v_num=0, train_loss=0.214]",
        {"train_loss": 0.214, "step": 422},
    ),
    (
        "step 100: train loss 2.1043, val loss 2.2101",
        {"loss": 2.1043, "val_loss": 2.2101, "step": 100},
    ),
    ("iter 10: loss 3.2, time 100.5ms, mfu 12.1%", {"loss": 3.2, "step": 10}),
    ("Train Epoch: 1 [640/60000 (1%)]\tLoss: 1.234", {"loss": 1.234, "step": 640}),
    ("Test set: Average loss: 0.0456, Accuracy: 9850/10000 (98%)", {"test_loss": 0.0456}),
    (
        "Epoch 3/10, Loss: 0.5, Val Loss: 0.6, Val Acc: 91.2%",
        {"loss": 0.5, "val_loss": 0.6, "val_acc": 91.2, "step": 3},
    ),
    (
        "2030-01-02 10:11:12,345 - INFO - trainer - step 7 | loss 1.5e-03 | lr 0.1",
        {"loss": 0.0015, "step": 7},
    ),
    (
        "{'eval_loss': '0.731', 'eval_runtime': '3.2', 'epoch': '1'}",
        {"eval_loss": 0.731},
    ),
    ("\x1b[32mloss\x1b[0m: \x1b[1m0.25\x1b[0m", {"loss": 0.25}),
    ("loss: tensor(0.4312, grad_fn=<NllLossBackward0>)", {"loss": 0.4312}),
    ("step 1,200 train/loss=0.7 loss_scale=65536 best_loss=0.1", {"train/loss": 0.7, "step": 1200}),
    ("[1,  2000] loss: 2.143", {"loss": 2.143}),
    ("loss: 2.303  [   64/60000]", {"loss": 2.303, "step": 64}),
    ("loss 0.5", {"loss": 0.5}),
    ("batch_size=32 avg_loss=-1.25", {"loss": -1.25}),
    ("epoch 3 aux loss: 0.01 loss: 0.45", {"loss": 0.45, "step": 3}),
    ("recon loss: 0.5 style loss: 0.01 total loss: 0.51", {"loss": 0.51}),
    ("mse loss: 0.3", {"loss": 0.3}),
    ("epoch 2 loss 9.1 best val loss: inf", {"loss": 9.1, "step": 2}),
    ("Epoch 7 Val. Loss: 0.35", {"val_loss": 0.35, "step": 7}),
    ("Evaluation loss: 0.45", {"eval_loss": 0.45}),
    ("epoch 8 trainLoss 0.2 valLoss 0.25", {"train_loss": 0.2, "val_loss": 0.25, "step": 8}),
    ("INFO:root:loss 0.7", {"loss": 0.7}),
    ("[12/25 10:00:00] loss: 0.7", {"loss": 0.7}),
    ("Epoch 1 of 10: loss 0.9", {"loss": 0.9, "step": 1}),
    ("Training loss (for one batch) at step 200: 0.7", {"loss": 0.7, "step": 200}),
    ("Epoch 4, loss is 0.5", {"loss": 0.5, "step": 4}),
    ("epoch 5 loss 0.4 (saving to disk)", {"loss": 0.4, "step": 5}),
    ("epoch 4 batch=32 loss 0.6 sec per step: 0.3", {"loss": 0.6, "step": 4}),
    (
        "epoch 001:  100 / 1101 loss=10.2, nll_loss=9.9, num_updates=100",
        {"loss": 10.2, "step": 100},
    ),
    (
        "Epoch(train)  [1][ 50/7330]  lr: 1.9e-03  loss: 1.9  loss_cls: 0.5",
        {"loss": 1.9, "step": 50},
    ),
    (
        " validation loss at iteration 1000 | lm loss value: 6.5E+00 |",
        {"val_loss": 6.5, "step": 1000},
    ),
    ("Iteration 1, loss = 0.69", {"loss": 0.69, "step": 1}),
]
NOT_LOSSES = [
    "Loading checkpoint ckpt/epoch=3-val_loss=0.12.ckpt",
    "Resumed from checkpoint (epoch 12, loss 0.02)",
    "Best val loss: inf",
    "New best model! val_loss: 0.03",
    "    total_loss = 0.5",
    "running_loss = 0.0",
    "{'train_runtime': 10.2, 'train_loss': 1.95, 'epoch': 1.0}",
    "loss_scale=65536",
    "Gradient overflow. Skipping step, reducing loss scale to 32768.0",
    "Using cross entropy loss with 10 classes",
    "The loss 0.5 was expected after epoch 3",
    "Note: we expect the loss: 0.5 or so",
    "Stopping if loss does not improve for 10 epochs",
    "Epoch 5: val_loss improved from 0.31 to 0.29, saving model",
    "Saving model with loss 0.31",
    "Best loss: 0.12",
    "loss_weight: 0.5, aux_loss_coef=0.01, stop_loss=0.3",
    "Namespace(loss='mse', lr=0.1, epochs=10)",
    "5 packets transmitted, packet loss 20%",
    "data loss 3 times this week",
    'File "train.py", line 12, in loss',
    "glossary: 3.5",
    "writing runs/loss=0.5/model.pt",
]


def unmarked(point):
    return {name: value for name, value in point.items() if name not in marks.MARKS}


@pytest.mark.parametrize(("line", "expected"), LINES)
def test_a_printed_loss_is_found(line, expected):
    (found,) = LogParser("loss", None).read(line)
    found.pop("epoch", None)
    assert unmarked(found) == expected


@pytest.mark.parametrize("line", NOT_LOSSES)
def test_a_setting_or_a_sentence_is_not_a_loss(line):
    assert LogParser("loss", None).read(line) == []


def test_nan_is_found():
    assert math.isnan(LogParser("loss", None).read("step 3 loss nan")[0]["loss"])


def test_the_jobs_own_metric_is_found():
    assert LogParser("val_f1", None).read("f1=0.5 val_f1=0.4") == [{"f1": 0.5, "val_f1": 0.4}]
    assert LogParser("top1_error", None).read("top1_error: 0.3") == [{"top1_error": 0.3}]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"err->(\S+)", {"loss": 0.25}),
        (r"#(?P<step>\d+) err->(?P<value>\S+)", {"loss": 0.25, "step": 7}),
        (r"err->(?P<loss>\S+) held->(?P<val_loss>\S+)", {"loss": 0.25, "val_loss": 0.5}),
        (r"held->(?P<val_loss>\S+)", {"val_loss": 0.5}),
        (r"(err)", None),
    ],
)
def test_a_users_pattern_replaces_detection(pattern, expected):
    found = LogParser("loss", pattern).read("#7 err->0.25 held->0.5 loss=9.0")
    assert found == ([expected] if expected else [])


def scan(*chunks, pattern=None, warn=None):
    reader = scanner.Scanner(LogParser("loss", pattern), warn)
    found = [values for chunk in chunks for values in reader.feed(chunk)] + reader.finish()
    return list(map(unmarked, found))


def test_steps_count_on_across_epochs():
    lines = [f"Epoch [{e}/2], Step [{s}/600], Loss: 0.5\n" for e in (1, 2) for s in (300, 600)]
    assert [values["step"] for values in scan("".join(lines).encode())] == [300, 600, 900, 1200]
    keras = b"".join(b"Epoch %d/3\n469/469 - 4s - loss: 0.%d\n" % (e, e) for e in (1, 2, 3))
    assert [values["step"] for values in scan(keras)] == [469, 938, 1407]


def test_a_redrawn_bar_gives_each_value_once():
    frames = [
        b"\r 5%%|# | %d/9 [loss=%s, val_loss=0.9]" % pair
        for pair in ((1, b"0.5"), (2, b"0.5"), (3, b"0.4"))
    ]
    assert scan(*frames) == [{"loss": 0.5, "val_loss": 0.9, "step": 1}, {"loss": 0.4, "step": 3}]


def test_steps_count_on_after_a_resume():
    line = "Epoch [5/10], Step [1/20], Loss: 0.5"
    assert [LogParser("loss", None, before).read(line)[0]["step"] for before in (0, 83)] == [1, 81]


def test_a_validation_pass_counts_once_with_its_average():
    lines = (
        b"Train: 0 [50/99] Loss: 2.0\nTest: [0/48] Loss: 0.4 (0.4)\nTest: [40/48] Loss: 1.9 (1.8)\n"
    )
    assert scan(lines) == [{"loss": 2.0, "step": 50}, {"test_loss": 1.8, "step": 50}]


def test_a_heading_says_whose_the_next_line_is():
    assert scan(b"Test Error: \n Avg loss: 2.15\nloss: 2.0\n") == [
        {"test_loss": 2.15},
        {"loss": 2.0},
    ]


def test_hugging_faces_step_comes_from_its_bar():
    lines = (
        b"\r 20%|# | 20/100\r{'loss': 1.9, 'epoch': 1.0}\n"
        b"\r100%|#| 5/5\r{'eval_loss': 2.0, 'epoch': 1.0}\n"
    )
    assert [values["step"] for values in scan(lines)] == [20, 20]


def test_a_pattern_ignores_redraws_too():
    frames = [b"\r 2.5G 1.2: 5%%|#| %d/60" % step for step in range(30)]
    assert len(scan(*frames, pattern=r"G (\S+):")) == 1


def test_a_line_split_between_reads_is_whole_again():
    assert scan(b"\xff\xfe\nlo", b"ss: 0.12", b"5\r\n") == [{"loss": 0.125}]


def test_an_endless_line_is_not_kept():
    assert scan(*[b"x" * 65536] * 200, b"\nloss: 0.5\n") == [{"loss": 0.5}]


@pytest.mark.parametrize("filler", [b" ", b"a-", b"1", b"step "])
def test_odd_long_lines_do_not_end_detection(filler):
    assert scan((b"loss step" + filler * 4000 + b"x\n") * 15, b"loss: 0.5\n")[-1]["loss"] == 0.5


def test_a_pattern_that_backtracks_for_ever_is_dropped(monkeypatch):
    monkeypatch.setattr(scanner, "_PARSE_CPU_SECONDS", 0.1)
    warnings = []
    assert scan(b"a" * 60 + b"\n", b"ab\n", pattern=r"(a+)+b", warn=warnings.append) == []
    assert len(warnings) == 1


def recorded(tmp_path, fill):
    file = log_files.LogWriter(str(tmp_path), "metrics", 1 << 30)
    fill(writer := recorder.Recorder(file.write, "loss", 0, has_pattern=False))
    writer.finish()
    return [
        json.loads(line)
        for line in log_files.read(str(tmp_path), "metrics", 0, 1 << 30)[1].splitlines()
    ]


def test_a_flood_of_reports_is_thinned_and_rare_ones_are_not(tmp_path):
    def fill(writer):
        for step in range(1, 100_002):
            name = "val_loss" if step % 10_000 == 7 else "loss"
            writer.add_reports(b'{"step":%d,"%s":1,"time":1}\n' % (step, name.encode()))

    reports = recorded(tmp_path, fill)
    assert len(reports) < 20_000
    assert sum("val_loss" in report for report in reports) == 10
    assert reports[-1]["step"] == 100_001


def test_a_value_that_is_printed_and_reported_counts_once(tmp_path):
    def fill(writer):
        writer.add_printed([{"loss": 0.12, "step": 1}])
        writer.add_reports(b'{"step":1,"loss":0.1234,"time":1}\nnot json\n[1]\n')

    assert [report["loss"] for report in recorded(tmp_path, fill)] == [0.1234]


def test_a_capped_log_keeps_its_start_and_its_end(tmp_path):
    writer = log_files.LogWriter(str(tmp_path), "log", 4000)
    for line in range(5000):
        writer.write(b"%09d\n" % line)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 4000
    assert log_files.size(str(tmp_path), "log") == 50_000
    start, head = log_files.read(str(tmp_path), "log", 0, 10**6)
    resumed, tail = log_files.read(str(tmp_path), "log", len(head), 10**6)
    assert (start, head[:10], tail[-10:], resumed + len(tail)) == (
        0,
        b"000000000\n",
        b"000004999\n",
        50_000,
    )


@pytest.mark.parametrize(("begins", "losses"), [(1, [4.1, 3.5]), (2, [3.5])])
def test_a_bar_is_no_point_while_a_hook_has_yet_to_give_the_same_value(begins, losses):
    lines = []
    recorder = Recorder(lambda data: lines.extend(data.splitlines()), "loss", 0, False)
    recorder.add_reports(b'{"_hook": 7, "_begins": %d, "step": 0}\n' % begins)
    recorder.add_printed([{"loss": 4.1}])
    recorder.flush(hold_seconds=0)
    recorder.add_reports(b'{"_hook": 7, "step": 10, "loss": 3.5}\n')
    assert [point["loss"] for point in map(json.loads, lines) if "loss" in point] == losses
