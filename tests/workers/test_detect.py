import json
import math

import pytest

from mlsched_workers.supervisor import recorder, scanner, segments
from mlsched_workers.supervisor.detect import Detector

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
        {"eval_loss": 0.731, "step": 1},
    ),
    ("\x1b[32mloss\x1b[0m: \x1b[1m0.25\x1b[0m", {"loss": 0.25}),
    ("loss: tensor(0.4312, grad_fn=<NllLossBackward0>)", {"loss": 0.4312}),
    ("step 1,200 train/loss=0.7 loss_scale=65536 best_loss=0.1", {"train/loss": 0.7, "step": 1200}),
    ("[1,  2000] loss: 2.143", {"loss": 2.143}),
    ("loss: 2.303  [   64/60000]", {"loss": 2.303, "step": 64}),
    ("loss 0.5", {"loss": 0.5}),
    ("batch_size=32 avg_loss=-1.25", {"loss": -1.25}),
]
NOT_LOSSES = [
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


@pytest.mark.parametrize(("line", "expected"), LINES)
def test_a_printed_loss_is_found(line, expected):
    found = Detector("loss", None).read(line)
    found.pop("epoch", None)
    assert found == expected


@pytest.mark.parametrize("line", NOT_LOSSES)
def test_a_setting_or_a_sentence_is_not_a_loss(line):
    assert Detector("loss", None).read(line) is None


def test_nan_is_found():
    assert math.isnan(Detector("loss", None).read("step 3 loss nan")["loss"])


def test_the_jobs_own_metric_is_found():
    assert Detector("val_f1", None).read("f1=0.5 val_f1=0.4") == {"f1": 0.5, "val_f1": 0.4}
    assert Detector("top1_error", None).read("top1_error: 0.3") == {"top1_error": 0.3}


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
    assert (
        Detector("loss", pattern).read("#7 err->0.25, held->0.5 loss=9.0".replace(",", ""))
        == expected
    )


def scan(*chunks, pattern=None, warn=None):
    reader = scanner.Scanner(Detector("loss", pattern), warn)
    return [values for chunk in chunks for values in reader.feed(chunk)] + reader.finish()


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


def test_a_line_split_between_reads_is_whole_again():
    assert scan(b"\xff\xfe\nlo", b"ss: 0.12", b"5\r\n") == [{"loss": 0.125}]


def test_an_endless_line_is_not_kept():
    assert scan(*[b"x" * 65536] * 200, b"\nloss: 0.5\n") == [{"loss": 0.5}]


def test_a_pattern_that_backtracks_for_ever_is_dropped(monkeypatch):
    monkeypatch.setattr(scanner, "_PARSE_CPU_SECONDS", 0.1)
    warnings = []
    assert scan(b"a" * 60 + b"\n", b"ab\n", pattern=r"(a+)+b", warn=warnings.append) == []
    assert len(warnings) == 1


def recorded(tmp_path, fill):
    writer = recorder.Recorder(segments.SegmentWriter(str(tmp_path), "metrics", 1 << 30), 0)
    fill(writer)
    writer.flush(everything=True)
    return [
        json.loads(line)
        for line in segments.read(str(tmp_path), "metrics", 0, 1 << 30)[1].splitlines()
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
        writer.add_detected([{"loss": 0.12, "step": 1}])
        writer.add_reports(b'{"step":1,"loss":0.1234,"time":1}\nnot json\n[1]\n')

    assert [report["loss"] for report in recorded(tmp_path, fill)] == [0.1234]


def test_a_capped_log_keeps_its_start_and_its_end(tmp_path):
    writer = segments.SegmentWriter(str(tmp_path), "log", 4000)
    for line in range(5000):
        writer.write(b"%09d\n" % line)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 4000
    assert segments.size(str(tmp_path), "log") == 50_000
    start, head = segments.read(str(tmp_path), "log", 0, 10**6)
    resumed, tail = segments.read(str(tmp_path), "log", len(head), 10**6)
    assert (start, head[:10], tail[-10:], resumed + len(tail)) == (
        0,
        b"000000000\n",
        b"000004999\n",
        50_000,
    )
