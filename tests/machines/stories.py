"""Steps that several scenarios share."""

from tests.machines.guests import eventually


def install_head(guest, options=""):
    """Return the command that joins a node."""
    return guest.run(f"mlsched install head {options}").replace(" mlsched node", "")


def join(guest, join_url, options=""):
    guest.run(f"{join_url} mlsched install node {options}")


def add_user(head, name, *guests):
    """Give a person a credential, which their logins on these guests then have."""
    url = head.run(f"mlsched user add {name} --account {name}")
    for guest in guests or [head]:
        guest.write("~/.cluster", f"export MLSCHED_URL='{url}'\n", name)


def nodes_are_up(head, count):
    def up():
        return sum(node["state"] == "up" for node in head.json("nodes") or ())

    eventually(lambda: up() == count)


def gated(guest, name, options="", user="root", then="echo done"):
    """Start a job that runs until `finish`, and notes each of its starts."""
    wait = f"echo $$ >> ~/{name}.starts; until [ -e ~/{name}.gate ]; do sleep 1; done; {then}"
    job = guest.submit(wait, options, user)
    eventually(lambda: guest.succeeds(f"test -s ~/{name}.starts", user))
    return job


def pid_of(guest, name, user="root"):
    return guest.run(f"tail -n 1 ~/{name}.starts", user)


def finish(guest, name, job, user="root"):
    """Let the job end, and check that it ran once, from start to end."""
    guest.run(f"touch ~/{name}.gate", user)
    guest.reaches(job, "succeeded", user)
    assert guest.logs(job, user) == "done\n"
    assert len(guest.run(f"cat ~/{name}.starts", user).split()) == 1


def cgroup_of(guest, pid):
    return "/sys/fs/cgroup" + guest.run(f"cut -d: -f3 /proc/{pid}/cgroup")


def findings(guest, user="root"):
    return {each["check"]: each["status"] for each in guest.json("doctor", user)}
