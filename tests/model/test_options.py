from datetime import timedelta

import pytest

from mlsched import BadInput
from mlsched.model import metrics, values
from mlsched.model.environment import Environment, inheritable
from mlsched.model.ids import parse_job_id
from mlsched.spec.validation import parse_command
from tests.scenario import job_spec


@pytest.mark.parametrize(
    ("given", "mib"),
    [("512M", 512), ("8G", 8192), ("8GiB", 8192), ("8 gb", 8192), ("1.5g", 1536), (300, 300)],
)
def test_sizes_are_binary(given, mib):
    assert values.size_mib(given) == mib


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ("90s", 90),
        ("45m", 2700),
        ("1h30m", 5400),
        ("2d", 172800),
        ("1H 30min", 5400),
        ("1:30:00", 5400),
        (12.5, 12.5),
        (timedelta(hours=1), 3600),
        ("250ms", 0.25),
    ],
)
def test_durations(given, seconds):
    assert values.seconds(given) == seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mem": "8X"}, "--mem '8X': expected a size"),
        ({"mem": "0"}, "expected a size"),
        ({"mem": "9" * 400}, "expected a size"),
        ({"time": "soon"}, "expected a duration"),
        ({"time": "1:30"}, "expected a duration"),
        ({"time": "0s"}, "above zero"),
        ({"cpus": 0}, "from 1 to"),
        ({"cpus": 1.5}, "whole number"),
        ({"cpus": True}, "whole number"),
        ({"gpus": -1}, "from 0 to"),
        ({"urgency": 11}, "from 1 to 10"),
        ({"stop": "early"}, "never, converged, target"),
        ({"stop": "target"}, "needs --target"),
        ({"target": "nan"}, "finite"),
        ({"deadline": "2001-01-01"}, "has passed"),
        ({"deadline": "2030-13-45"}, "a time such as"),
        ({"deadline": "0001-01-01"}, "has passed"),
        ({"metric_regex": "loss=("}, "not a regular expression"),
        ({"metric_regex": "loss"}, "group around the value"),
        ({"env": ["NOVALUE"]}, "KEY=VALUE"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "3"}}, "--gpus"),
        ({"gpu_mem": "4G", "gpus": 0}, "--gpus 0"),
        ({"steps": 5, "min_steps": 6}, "more than --steps"),
        ({"gpu_mme": "4G"}, "did you mean gpu_mem"),
        ({"name": "a\0b"}, "NUL"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(BadInput, match=message):
        job_spec(now=1.7e9, **options)


def test_a_bad_variable_is_not_echoed():
    with pytest.raises(BadInput) as caught:
        job_spec(env=["hunter2"])
    assert "hunter2" not in str(caught.value)


def test_defaults_are_safe():
    spec = job_spec()
    assert (spec.stop, spec.preemptible, spec.urgency, spec.gpus) == ("never", False, 5, 0)


def test_gpu_memory_implies_a_gpu():
    assert job_spec(gpu_mem="4G").gpus == 1


def test_a_deadline_is_a_duration_or_a_time():
    assert job_spec(now=100, deadline="1h").deadline_at == 3700
    assert job_spec(deadline="2030-01-01T00:00:00Z").deadline_at == 1893456000


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("python 'my train.py' -x", ("python", "my train.py", "-x")),
        ("a | b", ("/bin/sh", "-c", "a | b")),
    ],
)
def test_a_line_of_text_runs_as_a_shell_would(line, words):
    assert parse_command(line) == words


@pytest.mark.parametrize("command", [None, [], "", [""], ["a", None], ["a\0"], ["x" * 300_000]])
def test_a_bad_command_is_refused(command):
    with pytest.raises(BadInput, match="command"):
        parse_command(command)


@pytest.mark.parametrize(
    ("metric", "names", "expected"),
    [
        ("loss", ["loss", "val_loss"], ("loss", "val_loss")),
        ("loss", ["train/loss", "eval/loss", "test/loss"], ("train/loss", "eval/loss")),
        ("acc", ["accuracy", "val_accuracy"], ("accuracy", "val_accuracy")),
        ("val_acc", ["acc", "valid_acc"], (None, "valid_acc")),
        ("loss", ["aux_loss", "loss_scale"], (None, None)),
    ],
)
def test_forms_of_a_metric(metric, names, expected):
    assert metrics.forms(metric, names) == expected


def test_the_mode_follows_from_the_name():
    modes = [
        job_spec(metric=name).mode for name in ("top1_error", "rmse", "Acc@1", "mAP50", "top-1")
    ]
    assert modes == ["min", "min", "max", "max", "max"]


def test_a_bare_number_is_ones_own_job():
    assert [parse_job_id(given, "ann") for given in (7, "07", "mary-jo-7")] == [
        "ann-7",
        "ann-7",
        "mary-jo-7",
    ]


def test_stale_ranks_devices_and_credentials_are_not_inherited():
    stale = [
        "RANK",
        "LOCAL_RANK",
        "MASTER_ADDR",
        "CUDA_VISIBLE_DEVICES",
        "MLSCHED_URL",
        "PET_NNODES",
    ]
    kept = {"PATH": "/conda/bin", "CONDA_PREFIX": "/conda", "RANKING": "x"}
    assert inheritable(dict.fromkeys(stale, "1") | kept) == kept


def test_an_environment_carries_bytes_that_are_not_text():
    environment = Environment({"ODD": "\udcff"}, {})
    assert Environment.decode(environment.encode()) == environment
