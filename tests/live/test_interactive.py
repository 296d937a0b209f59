"""`exec`, SSH, Jupyter and idle jobs, with real processes, OpenSSH and JupyterLab."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import aiohttp
import pytest

from tests.cluster import MLSCHED, curl, is_alive, printed, python, reaches, until
from tests.gpus import Cards, card
from tests.live.test_terminals import Terminal
from tests.surface.listing import check_json

SLEEP = ["sleep", "600"]


def inside(cluster, *words, data=b""):
    return subprocess.run(
        [*MLSCHED, "exec", *words], env=cluster.env, input=data, capture_output=True
    )


def test_a_command_has_the_jobs_folder_variables_and_cores_and_leaves_no_trace(cluster, tmp_path):
    job = cluster.submit(SLEEP, env={"SECRET": "s3"}, cwd=tmp_path)
    code = (
        "import mlsched, os, sys; mlsched.report(1, loss=1); print('loss 2', file=sys.stderr); "
        "print(os.environ['SECRET'], os.getcwd(), sorted(os.sched_getaffinity(0))); sys.exit(7)"
    )
    done = inside(cluster, job.id, "--", *python(code))
    cores = job.refresh().tasks[0]["cpus"]
    assert (done.returncode, done.stdout.decode()) == (7, f"s3 {tmp_path} {cores}\n")
    assert done.stderr.endswith(b"loss 2\n")
    data = os.urandom(1 << 20)
    assert inside(cluster, job.id, "--", "cat", data=data).stdout == data
    assert inside(cluster, job.id, "--", "no-such-program").returncode == 127
    assert inside(cluster, job.id, "--task=1", "--", "true").returncode == 2
    job.cancel().wait(60)
    assert (job.logs(), job.metrics()) == ("", [])
    assert b"is not running" in inside(cluster, job.id, "--", "true").stderr


def test_a_command_ends_with_its_job_and_on_ctrl_c(cluster):
    job = cluster.submit(SLEEP)
    clients = [
        cluster.spawn("exec", job.id, "--", "sh", "-c", "echo $$; exec sleep 600") for _ in "ab"
    ]
    pids = [client.stdout.readline() for client in clients]
    clients[0].send_signal(signal.SIGINT)
    assert (clients[0].wait(60), job.refresh().state) == (130, "running")
    job.cancel().wait(60)
    assert clients[1].wait(60) == 143
    assert not any(map(is_alive, pids))


def test_a_shell_gets_a_terminal_and_a_batch_job_its_variables(cluster, tmp_path):
    (script := tmp_path / "job.sbatch").write_text(
        "#!/bin/sh\n#SBATCH -n 1 -o /dev/null\nsleep 600\n"
    )
    job = cluster.json("submit", "--env=SHELL=/bin/sh", script)
    screen = Terminal(cluster, "exec", job["id"])
    screen.type("stty size; srun --overlap printenv SLURM_JOB_ID </dev/null; exit 5\r")
    screen.expect(f"30 100\r\n{job['slurm_id']}\r\n")
    assert screen.process.wait(60) == 5


def test_only_the_owner_gets_in_and_as_the_jobs_account(lab):
    for user in ("bob", "boss"):
        refusal = lab.run(user, "exec", lab.anns_job.id, "--", "true", status=2).stderr
        assert "only its owner" in refusal


@pytest.mark.skipif(not os.path.exists("/usr/sbin/sshd"), reason="needs OpenSSH's server")
def test_ssh_and_scp_land_inside_the_job(cluster, tmp_path):
    (work := tmp_path / "work").mkdir()
    job = cluster.submit(SLEEP, env={"ODD": "a 'b'\n\"c\" $d"}, cwd=work)
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True
    )
    (config := tmp_path / "config").write_text(
        f"Host *.mlsched\nProxyCommand {shlex.join(MLSCHED)} exec --ssh %n\nLogLevel ERROR\n"
        f"StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nIdentityFile {tmp_path}/key\n"
    )

    def run(program, *words):
        done = subprocess.run([program, "-F", config, *words], env=cluster.env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    host = f"{job.id}.mlsched"
    assert (
        run("ssh", host, 'echo "$MLSCHED_JOB_ID $PWD $ODD"') == f"{job.id} {work} a 'b'\n\"c\" $d\n"
    )
    run("scp", config, f"{host}:copy")
    assert (work / "copy").read_text() == config.read_text()


async def execute(url, code):
    base, headers = f"http://{url.netloc}", {"Authorization": f"token {url.query[6:]}"}
    async with aiohttp.ClientSession(headers=headers) as http:
        kernel = await (await http.post(f"{base}/api/kernels")).json()
        async with http.ws_connect(f"{base}/api/kernels/{kernel['id']}/channels") as link:
            header = {
                "msg_id": "1",
                "msg_type": "execute_request",
                "session": "s",
                "version": "5.3",
            }
            content = {"code": code, "silent": False}
            message = {"header": header, "content": content, "metadata": {}, "parent_header": {}}
            await link.send_json(message | {"channel": "shell"})
            while (reply := await link.receive_json())["msg_type"] != "stream":
                pass
            return reply["content"]["text"]


def test_jupyter_runs_a_cell_in_its_job_and_outlives_its_terminal(cluster, tmp_path):
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}", "HOME": str(tmp_path)}
    first = cluster.spawn("jupyter", "--json", env=env)
    found = json.loads("".join(first.stdout.readline() for _ in range(4)))
    check_json("Jupyter", found)
    url = urlsplit(found["url"])
    assert curl(f"http://{url.netloc}/api/kernels") == "403"
    code = "import os; print(os.environ['MLSCHED_JOB_ID'], end='')"
    assert asyncio.run(execute(url, code)) == found["id"]
    first.send_signal(signal.SIGHUP)
    first.wait(60)
    again = cluster.spawn("jupyter", found["id"]).stdout.readline().strip()
    assert (urlsplit(again).query, curl(again, "-L", "-b", "")) == (url.query, "200")
    assert url.query[6:] not in cluster.client.job(found["id"]).logs()


def test_jupyter_says_that_it_is_not_installed(cluster, tmp_path):
    (tmp_path / "sleep").symlink_to(shutil.which("sleep"))
    assert "jupyter: not found" in cluster.run("jupyter", f"--env=PATH={tmp_path}", status=1).stderr


ON_GPU = """
import time
from cuda.bindings import driver
driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(0)
print("loaded", flush=True)
time.sleep(600)
"""


def test_an_idle_gpu_is_flagged_lent_out_and_given_back(make_cluster, tmp_path):
    cards = Cards(tmp_path, card("GPU-a", 1, percent=0)).add_driver()
    cluster = make_cluster(env=cards.env).up("--cpus=2", "--set=idle_timeout=2s")
    until(lambda: cluster.client.nodes()[0]["suspends_gpus"])
    notebook = cluster.submit(python(ON_GPU), gpus=1, cpus=1, env=cards.env)
    printed(notebook, "loaded")
    until(lambda: "idle for" in cluster.run("status").stdout)
    assert "1 idle, holding 1 GPU" in cluster.run("top", "--once").stdout
    other = reaches(cluster.submit(SLEEP, gpus=1, cpus=1), "running")
    assert cards.state_of(pid := notebook.refresh().tasks[0]["pid"]) == "CHECKPOINTED"
    owner = cluster.spawn("exec", notebook.id, "--", "echo", "back")
    assert "waiting to get its GPUs back" in owner.stderr.readline()
    other.cancel()
    assert (owner.stdout.read(), cards.state_of(pid)) == ("back\n", "RUNNING")
    (use,) = cluster.json("usage")
    assert (use["gpu_use"], use["idle_gpu_hours"] > 0, use["gpu_mem_use"] > 0) == (0, True, True)


def test_a_timeout_ends_an_idle_job_and_none_that_computes_or_prints(make_cluster):
    cluster = make_cluster().up("--cpus=3")
    busy = python("import time\nwhile True: sum(range(10**6)); time.sleep(0.02)")
    talks = ["sh", "-c", "while sleep 0.5; do echo; done"]
    working = [reaches(cluster.submit(c, idle_timeout="3s"), "running") for c in (busy, talks)]
    idle = cluster.submit(SLEEP, idle_timeout="5s").wait(60)
    assert (idle.state, idle.reason) == ("cancelled", "idle")
    assert [job.refresh().state for job in working] == ["running"] * 2
