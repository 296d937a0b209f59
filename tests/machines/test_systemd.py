"""The units, on systemd 252 and 257."""

import pytest

from tests.machines.guests import eventually
from tests.machines.stories import (
    add_user,
    finish,
    gated,
    pid_of,
)

RELEASED_UNIT = """
[Service]
Environment=MLSCHED_HOME=/var/lib/mlsched{suffix}
EnvironmentFile=-/etc/mlsched{suffix}.env
ExecStart=/opt/mlsched/bin/mlsched {command}
Restart=always
RestartSec=2
{more}
[Install]
WantedBy=multi-user.target
"""
NODE_SETTINGS = "KillMode=process\nDelegate=yes\nDelegateSubgroup=mlsched-daemons"
PIP = "/opt/mlsched/bin/pip install -q --no-index --no-deps --force-reinstall"


@pytest.fixture(scope="module", params=["bookworm", "trixie"])
def machine(boot, request):
    """A head that ran the released version under its documented units, and then was upgraded."""
    with boot(request.param) as (guest,):
        guest.run(f"{PIP} /opt/released/*.whl")
        up = "up --nodes 0 --listen 127.0.0.1:6380"
        units = {"": (up, ""), "-node": ("node", NODE_SETTINGS)}
        for suffix, (command, more) in units.items():
            text = RELEASED_UNIT.format(suffix=suffix, command=command, more=more)
            guest.write(f"/etc/systemd/system/mlsched{suffix}.service", text)
        guest.write("~/.cluster", "export MLSCHED_HOME=/var/lib/mlsched\n")
        guest.run("systemctl enable --now mlsched")
        eventually(lambda: guest.succeeds("mlsched nodes"))
        guest.run(f"mlsched {up} | cut -d ' ' -f 1 > /etc/mlsched-node.env")
        guest.run("systemctl enable --now mlsched-node")
        guest.old_job = gated(guest, "old", "--mem 200M")
        guest.held_job = guest.submit("echo kept", "--hold")

        guest.run(f"{PIP} /opt/wheels/*.whl; unset MLSCHED_HOME; mlsched install head {up[3:]}")
        guest.run("unset MLSCHED_HOME; mlsched install node")
        yield guest


def restart(guest, *units):
    before = guest.json("nodes")[0]["seen_at"]
    guest.run(f"systemctl restart {' '.join(units)}")
    eventually(lambda: (nodes := guest.json("nodes")) and nodes[0]["seen_at"] > before)
    assert guest.output("echo served") == "served"
    assert guest.run(f"systemctl show --value -p NRestarts {units[-1]}") == "0"


def test_jobs_carry_on_through_an_upgrade_from_the_release(machine):
    finish(machine, "old", machine.old_job)
    machine.run(f"mlsched release {machine.held_job}")
    machine.reaches(machine.held_job, "succeeded")
    assert [node["name"] for node in machine.json("nodes")] == ["head"]


def test_the_units_restart_while_a_job_runs(machine):
    job = gated(machine, "restart", "--mem 200M")
    restart(machine, "mlsched", "mlsched-node")
    finish(machine, "restart", job)


def test_a_job_that_ends_while_the_units_are_stopped_is_recorded(machine):
    job = gated(machine, "stop")
    pid = pid_of(machine, "stop")
    machine.run(f"systemctl stop mlsched-node mlsched; kill -0 {pid}; touch stop.gate")
    eventually(lambda: not machine.succeeds(f"kill -0 {pid}"))
    assert machine.run("pgrep -cf 'mlsched (node|sched[u]ler)|valk[e]y' || true") == "0"
    machine.run("systemctl start mlsched mlsched-node")
    finish(machine, "stop", job)
    assert len(machine.run("systemctl list-units --no-legend 'mlsched-jobs-*'").splitlines()) == 1


def test_a_bad_url_installs_nothing(machine):
    before = machine.run("cat /etc/mlsched-node.env")
    refused = machine.attempt("MLSCHED_URL=redis://join:no@127.0.0.1:6380 mlsched install node")
    assert (refused.returncode, "credentials" in refused.stderr) == (3, True), refused.stderr
    assert machine.run("cat /etc/mlsched-node.env; systemctl -q is-active mlsched-node") == before
    assert machine.run("stat -c %a /etc/mlsched-node.env") == "600"


def test_odd_words_reach_the_node_as_they_were_typed(machine):
    label = '50% "of" $HOME \\n ;'
    machine.run(f"unset MLSCHED_HOME; mlsched install node --label 'note={label}'")
    eventually(lambda: machine.json("nodes")[0]["labels"] == {"note": label})


def test_a_shutdown_lets_a_job_save_and_does_not_pass_for_its_success(machine):
    script = "[ ! -e saved ] || exit 0; trap 'sleep 2; touch saved; exit 0' TERM; touch began"
    job = machine.submit(f"{script}; while :; do sleep 1; done", "--retries 1")
    eventually(lambda: machine.succeeds("test -e began"))
    machine.reboot()
    history = machine.reaches(job, "succeeded")["history"]
    assert [attempt["reason"] for attempt in history] == ["node_lost", None]


def test_a_job_keeps_its_shared_memory_when_its_owner_logs_out(machine):
    add_user(machine, "ann")
    script = "touch /dev/shm/a; until [ -e gate ]; do sleep 1; done; ls /dev/shm/a; ulimit -l"
    job = machine.submit(script, user="ann")
    eventually(lambda: machine.succeeds("ls /dev/shm/mlsched-*-shm/shm/a"))
    machine.run("loginctl terminate-user ann")
    eventually(lambda: not machine.succeeds("loginctl show-user ann"))
    machine.run("touch /home/ann/gate")
    machine.reaches(job, "succeeded")
    assert machine.logs(job) == "/dev/shm/a\nunlimited\n"


def test_down_leaves_the_head_down(machine):
    machine.run("systemctl stop mlsched-node; mlsched down")
    eventually(lambda: machine.attempt("systemctl is-active mlsched").stdout == "inactive\n")
