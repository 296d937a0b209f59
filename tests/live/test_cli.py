import signal
import socket
import time

import pytest

from mlsched import BadInput, Client, UnknownJob
from tests.cluster import gate, printed, python, reaches, until


def test_submit_prints_only_the_id_and_show_works_at_once(cluster):
    result = cluster.run("submit", "--name", "first", "--mem=1G", "--", "echo", "--gpus", "hello")
    job_id = result.stdout.removesuffix("\n")
    assert "1 core, 1G of memory" in result.stderr
    assert cluster.json("show", job_id.rpartition("-")[2])["name"] == "first"
    assert cluster.run("logs", "-f", job_id).stdout == "--gpus hello\n"
    assert job_id in [job["id"] for job in cluster.json("status")]


def test_a_job_file_is_run_and_flags_override_it(cluster, tmp_path):
    (tmp_path / "job.yaml").write_text("command: echo $A $B\nname: filed\nenv: {A: a, B: b}\n")
    assert cluster.run("run", tmp_path / "job.yaml", "--env", "B=c").stdout == "a c\n"


def test_run_exits_with_the_jobs_status(cluster):
    result = cluster.run("run", "--", "sh", "-c", "echo out; exit 42", status=42)
    assert result.stdout == "out\n"


def test_ctrl_c_cancels_what_run_started(cluster):
    runner = cluster.spawn(
        "run",
        "--",
        "sh",
        "-c",
        "echo $MLSCHED_JOB_ID; sleep 600",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    job_id = runner.stdout.readline().strip()
    runner.send_signal(signal.SIGINT)
    assert runner.wait(60) == 130
    assert cluster.client.job(job_id).state == "cancelled"


def test_run_into_a_closed_pipe_cancels_the_job_and_does_not_succeed(cluster):
    runner = cluster.spawn(
        "run", "--", "sh", "-c", "while echo $MLSCHED_JOB_ID; do sleep 0.1; done"
    )
    job_id = runner.stdout.readline().strip()
    runner.stdout.close()
    assert (runner.wait(60), cluster.client.job(job_id).state) == (141, "cancelled")
    runner.stdout = None


def test_a_job_has_the_submitters_umask(cluster):
    assert (
        cluster.run("run", "--target", "-1e-3", "--", "sh", "-c", "umask", umask=0o002).stdout
        == "0002\n"
    )


def test_wait_succeeds_only_if_all_did(cluster):
    good, bad, slow = (
        cluster.submit(command) for command in (["true"], ["false"], ["sleep", "600"])
    )
    cluster.run("wait", good.id)
    cluster.run("wait", good.id, bad.id, status=1)
    assert "timed out" in cluster.run("wait", slow.id, "--timeout=0.1s", status=1).stderr
    with pytest.raises(TimeoutError):
        slow.wait(timeout=0)


def test_why_gives_the_cause_the_terms_and_the_expected_start(cluster, tmp_path):
    first = reaches(cluster.submit(gate(tmp_path / "go"), time="1h"), "running")
    big = cluster.submit(["true"], cpus=2)
    until(lambda: big.why()["expected_start"])
    assert cluster.json("why", big.id)["expected_start"] == pytest.approx(
        first.started_at + 3600, abs=2
    )
    text = cluster.run("why", big.id).stdout
    for part in (
        "too few free cores",
        "expected start",
        "learning",
        "deadline",
        "remaining",
        "waiting",
    ):
        assert part in text


def test_a_big_job_is_neither_starved_nor_in_the_way(cluster, tmp_path):
    reaches(cluster.submit(gate(tmp_path / "go"), time="1h"), "running")
    big = cluster.submit(["true"], cpus=2, urgency=6)
    long, short = cluster.submit(["true"], time="2h"), cluster.submit(["true"], time="1m")
    reaches(short, "succeeded")
    assert long.refresh().state == "queued"
    (tmp_path / "go").touch()
    assert long.wait(60).started_at >= big.wait(60).started_at


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("submit --mem lots -- true", "--mem 'lots'"),
        ("submit --gpu 1 -- true", "did you mean --gpus"),
        ("submit --cpus 999 -- true", "the largest node has 2"),
        ("submit --require gpu=h100 -- true", "the nodes have node="),
        ("submit python train.py", "goes after --"),
        ("submit", "no command"),
        ("submit missing.toml", "cannot read missing.toml"),
        ("cancel 99999", "no job"),
        ("show ../x", "an id looks like"),
        ("logs", "required"),
        ("stats", "did you mean status"),
        ("up --set reserve_after=soon", "reserve_after"),
        ("up --cpus 3", "other options"),
        ("status --url http://localhost", "expected redis://"),
        ("node --name a/b", "node name"),
        ("flower --host 0.0.0.0", "--password-file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_and_queues_nothing(cluster, arguments, message):
    before = len(cluster.client.jobs(all=True))
    result = cluster.run(*arguments.split(), status=2)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert message in result.stderr
    assert len(cluster.client.jobs(all=True)) == before


def test_one_unknown_id_cancels_nothing(cluster):
    job = reaches(cluster.submit(["sleep", "600"]), "running")
    cluster.run("cancel", job.id, 99999, status=2)
    assert job.refresh().state == "running"


def test_the_client_raises_errors_that_can_be_caught(cluster):
    with Client(cluster.url) as client:
        with pytest.raises(BadInput, match="did you mean gpus"):
            client.submit(["true"], gpu=1)
        with pytest.raises(UnknownJob):
            client.job(99999)
        assert [(node["cpus"], node["state"]) for node in client.nodes()] == [(2, "up")]


def test_a_cluster_that_is_absent_or_mute_gives_status_3_and_no_password(make_cluster):
    absent = make_cluster()
    assert "mlsched up" in absent.run("status", status=3).stderr
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"redis://:hunter2@127.0.0.1:{mute.getsockname()[1]}"
        message = absent.run("--url", url, "status", status=3).stderr
    assert "no answer" in message
    assert "hunter2" not in message


def test_a_name_full_of_escape_codes_stays_text(cluster):
    job = cluster.submit(python("print('\\x1b]0;x\\x07ok')"), name="a\x1b[2J\nb")
    printed(job, "ok")
    for command in (["status"], ["show", job.id]):
        assert "\x1b" not in cluster.run(*command).stdout
    assert cluster.json("show", job.id)["name"] == "a\x1b[2J\nb"


def test_the_url_that_info_shows_works_for_its_owner(cluster):
    url = cluster.json("info")["url"]
    assert "@" not in url
    assert len(cluster.json("nodes", "--url", url)) == 1


def test_doctor_finds_nothing_wrong(cluster):
    checks = {finding["check"]: finding["status"] for finding in cluster.json("doctor")}
    assert (checks["Redis"], checks["cores"], checks["cluster"]) == ("ok", "ok", "ok")


def test_the_cli_loads_neither_celery_nor_structlog(cluster):
    imports = cluster.run("status", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "msgspec" in imports
    assert not any(name in imports for name in ("celery", "structlog", "torch", "psutil"))


def test_a_deadline_goes_by_the_clusters_clock(cluster, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now - 86400)
    job = cluster.submit(["true"], hold=True, deadline="1h")
    assert cluster.json("show", job.id)["deadline_at"] == pytest.approx(now + 3600, abs=600)
    job.update(deadline="2h")
    assert cluster.json("show", job.id)["deadline_at"] == pytest.approx(now + 7200, abs=600)
