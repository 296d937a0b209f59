"""Job files and config.toml, as people save them."""

import pytest

from mlsched import BadInput
from mlsched.api.request import prepare
from mlsched.local.config import load_settings
from mlsched.local.home import Home
from mlsched.spec.documents import read_job_file

TOML = (
    'command = ["python", "é.py"]\ngpu_mem = "4G"\ntime = "1h"\npreemptible = true\n[env]\n'
    "Seed = 1\n"
)
YAML = "command: python é.py\ngpu_mem: 4G\ntime: 1:00:00\npreemptible: yes\nenv:\n  Seed: 1\n"
SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n\n" + text.replace("\n", "\n\n")).encode(),
    "spelling": lambda text: (
        text.replace("gpu_mem", "GPU-Mem").replace("command", "Command").encode()
    ),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(("name", "text"), [("job.toml", TOML), ("JOB.YML", YAML)])
def test_a_job_file_reads_like_its_flags(tmp_path, name, text, save):
    (tmp_path / name).write_bytes(save(text))
    flags = {"gpu_mem": "4G", "time": "1h", "preemptible": True, "env": ["Seed=1"]}
    assert prepare(*read_job_file(tmp_path / name)) == prepare(["python", "é.py"], flags)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b'command = "x"\ngpus = \n', "line 2"),
        ("a.toml", b'gpus 4\ncommand = "x"\n', "line 1"),
        ("a.toml", b'memory 8G\ncommand = "x"\n', "line 1"),
        ("a.yaml", b"memory 8G\ncommand: x\n", "not valid YAML"),
        ("a.toml", "gpus = 1".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.toml", b'mem 8 G\ncommand = "x"\n', "line 1"),
        ("a.yaml", b"command: x\n  gpus: [\n", "line 2"),
        ("a.toml", b"gups = 1\n", "did you mean gpus"),
        ("a.yaml", b"gpus: two\n", "gpus 'two': expected a whole number"),
        ("a.yaml", b"gpus: 1\ngpus: 2\n", "gpus is given twice"),
        ("a.toml", b"gpus = 1\nGPUS = 2\n", "gpus is given twice"),
        ("a.yaml", b"- a\n- b\n", "expected names"),
        ("a.yaml", b"a: &x [1]\nb: *x\n", "aliases"),
        ("a.yaml", b"a: " + b"[" * 5000, "not valid YAML"),
        ("a.toml", b'gpus = 1\nname = "caf\xe9"\n', "line 2 is not UTF-8"),
        ("a.toml", b"#" * 2_000_000, "larger than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_job_file_gets_one_line_naming_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message) as caught:
        read_job_file(tmp_path / name)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_settings_come_from_the_file_and_then_from_set(tmp_path, save):
    (tmp_path / "config.toml").write_bytes(
        save('Reserve-After = "2h"\ngrace = 5\n[mlf]\nalpha = 0.5\n')
    )
    settings = load_settings(Home(tmp_path), ["grace=1m"])
    assert (settings.reserve_after_seconds, settings.alpha, settings.grace_seconds) == (
        7200,
        0.5,
        60,
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grace", "KEY=VALUE"),
        ("grase=1s", "did you mean grace"),
        ("mlf.alpha=2", "from 0 to 1"),
        ("policy=x", "auto"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, override, message):
    with pytest.raises(BadInput, match=message):
        load_settings(Home(tmp_path), [override])
