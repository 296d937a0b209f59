"""The standard input of `run`."""

import hashlib
import os
import random
import shlex
import subprocess

from tests.cluster import MLSCHED, gate, printed, until

RUN = shlex.join([*MLSCHED, "run"])


def shell(cluster, script, folder, **options):
    terms = {"env": cluster.env, "cwd": folder, "capture_output": True, "timeout": 120}
    return subprocess.run(["bash", "-c", script], **terms, **options).stdout.decode()


def test_a_pipe_and_a_file_arrive_whole(cluster, tmp_path):
    (tmp_path / "data").write_bytes(data := random.Random(0).randbytes(3_000_000))
    output = shell(cluster, f"{RUN} -- md5sum < data; cat data | {RUN} -- md5sum", tmp_path)
    assert output.split()[::2] == [hashlib.md5(data).hexdigest()] * 2


def test_a_job_that_reads_nothing_leaves_the_input_to_a_loop(cluster, tmp_path):
    loop = f"while read word; do {RUN} -- echo $word; done"
    script = f"printf 'a\\nb\\n' > list; {loop} < list; cat list | {loop}"
    assert shell(cluster, script, tmp_path).split() == [*"abab"]


def test_a_retry_gets_the_input_again(make_cluster, tmp_path):
    cluster = make_cluster().up("--set=retry_delay=0")
    command = "sh -c 'test $MLSCHED_ATTEMPT = 2 && exec wc -l; head -n 30000 > /dev/null; false'"
    assert shell(cluster, f"seq 90000 | {RUN} --retries 1 -- {command}", tmp_path) == "90000\n"


def test_input_outlasts_restarts_and_never_ends_early_in_silence(make_cluster, tmp_path):
    cluster = make_cluster().up()
    terms = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "env": cluster.env}
    with subprocess.Popen([*MLSCHED, "run", "--", "cat"], **terms) as client:
        (job,) = until(cluster.client.jobs)
        for role in ("node", "redis", None):
            os.write(client.stdin.fileno(), f"before {role}\n".encode())
            printed(job, f"before {role}\n")
            cluster.kill(role) if role else client.kill()
    assert job.wait(120).state == "cancelled"
    assert job.logs().count("before") == 3
    assert "input has gone" in job.logs()


def test_a_job_whose_run_died_in_the_queue_is_not_given_an_empty_input(cluster, tmp_path):
    (tmp_path / "data").write_text("rows\n")
    clients = []
    for command in (["wc", "-l"], gate(tmp_path / "gate")):
        with (tmp_path / "data").open() as data:
            run = [*MLSCHED, "run", "--hold", "--", *command]
            clients.append(subprocess.Popen(run, stdin=data, env=cluster.env, cwd=tmp_path))
        until(lambda: sum(job.state == "queued" for job in cluster.client.jobs()) == len(clients))
    for client in clients:
        client.kill()
        client.wait()
    reader, other = (job.release() for job in cluster.client.jobs() if not job.finished_at)
    assert reader.wait(120).state == "cancelled"
    (tmp_path / "gate").touch()
    assert other.wait(60).state == "succeeded"
