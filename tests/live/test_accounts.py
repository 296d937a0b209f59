"""The Unix accounts that jobs run as, and what those can reach."""

import os
import pwd
import subprocess
import sys
import tempfile

import pytest

from mlsched import BadInput, Client
from mlsched.model import events, urls
from mlsched.model.node import Reading
from mlsched.store.connection import connect
from mlsched.store.node import NodeStore
from tests.cluster import curl, needs_root, reaches
from tests.live.lab import ACCOUNTS, SECRET
from tests.scenario import node_spec


@needs_root
def test_a_task_placed_on_a_node_that_was_not_root_is_not_run_as_root(make_cluster, tmp_path):
    cluster = make_cluster().up("--nodes=0")
    url = cluster.run("user", "add", "ann", "--account=nobody").stdout.strip()
    store = NodeStore(connect(cluster.url), "far")
    store.register()
    store.publish([events.NodeJoined(node_spec("far", trust_all=True), Reading())])
    job = reaches(Client(url).submit(["id", "-un"], cwd="/"), "starting")
    with tempfile.TemporaryDirectory(dir="/tmp") as spool:
        cluster.join(cluster.url, "far", f"--set=spool={spool}")
        assert job.wait(60).logs() == "nobody\n"


@needs_root
def test_a_root_node_runs_each_job_as_its_owners_account(lab):
    script = 'id -un; id -G; echo x > "$MLSCHED_CHECKPOINT_DIR/state"; echo "$HOME" > /dev/stdout'
    for user, account in ACCOUNTS.items():
        entry = pwd.getpwnam(account)
        job = reaches(lab.submit(user, script, node_env=True), "succeeded")
        assert job.logs().split() == [account, str(entry.pw_gid), entry.pw_dir]
        assert os.stat(job.tasks[0]["checkpoint_dir"]).st_uid == entry.pw_uid


@needs_root
def test_exec_runs_as_the_jobs_account_or_says_that_this_cannot_read_mlsched(lab):
    readable = ["sh", "-c", 'test -r "$0" && test -r "$1"', sys.executable, __file__]
    is_readable = not subprocess.run(readable, user=ACCOUNTS["ann"], extra_groups=[]).returncode
    command = ("exec", lab.anns_job.id, "--", "sh", "-c", "id -un; echo $TOKEN")
    done = lab.run("ann", *command, status=0 if is_readable else 126)
    if is_readable:
        assert done.stdout.split() == [ACCOUNTS["ann"], SECRET]
    else:
        assert "install mlsched where every account can" in done.stderr
    assert lab.anns_job.refresh().state == "running"


@needs_root
def test_such_a_job_can_report_and_use_a_snapshot(lab):
    (project := lab.folder / "project").mkdir()
    (project / "train.py").write_text(
        "import mlsched\nwhile not mlsched.should_stop(): mlsched.report(loss=0.5)\n"
        "open('model', 'w')"
    )
    job = lab.submit(
        "ann", "/usr/bin/python3 train.py", cwd=project, snapshot=True, stop="target", target=1
    )
    assert (reaches(job, "succeeded").exit_code, os.listdir(job.tasks[0]["workdir"])) == (
        0,
        ["model"],
    )


@needs_root
def test_a_job_reaches_neither_its_nodes_credential_nor_anothers_files(lab):
    anns = lab.anns_job.refresh().tasks[0]
    (hidden := lab.folder / "closed" / "open").mkdir(parents=True)
    hidden.parent.chmod(0o700)
    paths = [f"/proc/{pid}/environ" for pid in (lab.node.pid, anns["pid"], "$PPID")]
    paths += [
        lab.folder / "node-n1/identity",
        lab.folder / "home/admin.json",
        f"{anns['checkpoint_dir']}/",
    ]
    log = lab.submit("bob", f"env; cat {' '.join(map(str, paths))}", node_env=True).wait(60).logs()
    assert log.count("Permission denied") == len(paths)
    assert "MLSCHED_URL" not in log
    assert "cannot enter" in lab.submit("bob", "true", cwd=hidden).wait(60).message


@needs_root
def test_no_job_runs_as_root_once_there_are_users(lab):
    with pytest.raises(BadInput, match="user add"):
        lab.cluster.submit(["true"])
    assert (
        "no job runs as root"
        in lab.cluster.run("user", "add", "sly", "--account=root", status=2).stderr
    )
    assert "no Unix account boss" in lab.submit("boss", "true").wait(60).message


@needs_root
def test_flower_asks_other_accounts_for_a_login(lab):
    name, password = urls.credentials(lab.urls["ann"])
    logins = ((), ("-u", f"{name}:wrong"), ("-u", f"{name}:{password}"))
    assert [curl(f"{lab.flower_url}/api/tasks", *login, user="nobody") for login in logins] == [
        "401",
        "401",
        "200",
    ]
