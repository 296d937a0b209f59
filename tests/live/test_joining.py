"""How a node joins a shared cluster, and which credential it then holds."""

import shlex
import subprocess
import sys
from pathlib import Path

from tests.cluster import free_port, until


def test_the_printed_command_joins_a_node_under_a_credential_of_its_own(lab):
    env = {**lab.cluster.env, "MLSCHED_HOME": str(lab.folder / "joiner")}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    assert "is taken" in lab.run("join", "node", "--name=n1", status=2).stderr
    before = set(lab.cluster.node_states())
    for _ in range(2):  # the second time it finds its credential again
        node = subprocess.Popen(
            ["sh", "-c", f"exec env {lab.join_command}"], env=env, stderr=subprocess.DEVNULL
        )
        try:
            (name,) = until(
                lambda: [
                    n
                    for n, state in lab.cluster.node_states().items()
                    if n not in before and state == "up"
                ]
            )
        finally:
            node.terminate()
            node.wait()
        until(lambda name=name: lab.cluster.node_states()[name] == "down")
    assert {"name": name, "role": "node", "account": None} in lab.cluster.json("user", "list")
    lab.cluster.run("forget", name)


def test_a_node_that_has_joined_outlives_the_join_credential(make_cluster):
    cluster = make_cluster()
    joining = cluster.run("up", "--detach", "--nodes=0", f"--listen=127.0.0.1:{free_port()}").stdout
    url = shlex.split(joining)[0].removeprefix("MLSCHED_URL=")
    node = cluster.join(url, "far")
    cluster.run("user", "remove", "join")
    node.terminate()
    until(lambda: cluster.node_states() == {"far": "down"} and node.poll() is not None)
    cluster.join(url, "far")
    assert (
        "credentials"
        in cluster.run("node", "--name=new", env={"MLSCHED_URL": url}, status=3).stderr
    )


def test_a_node_that_trusts_all_as_one_account_holds_only_a_nodes_credential(lab, tmp_path):
    as_anyone = "import os, sys; from mlsched.cli.main import main; os.geteuid = lambda: 1000; "
    program = (sys.executable, "-c", as_anyone + "sys.exit(main())")
    for url in (lab.cluster.url, lab.urls["boss"]):
        env = {"MLSCHED_URL": url, "MLSCHED_HOME": str(tmp_path)}
        refused = lab.cluster.run("node", "--trust-all", env=env, program=program, status=2)
        assert "admin's password" in refused.stderr

    with subprocess.Popen(["sh", "-c", "read line", "mlsched.local.keeper"], user=1000, stdin=-1):
        env["MLSCHED_URL"] = lab.urls["n2"]
        refused = lab.cluster.run("node", "--trust-all", env=env, program=program, status=2)
        assert "admin's password" in refused.stderr
