"""A cluster that several people share, with real ACL users."""

import shlex

from mlsched import Client
from tests.cluster import free_port, reaches, until

ACCOUNTS = {"ann": "nobody", "bob": "daemon"}
SECRET = "s3cret-of-ann"


class Lab:
    def __init__(self, folder, cluster):
        self.folder, self.port = folder, free_port()
        self.cluster = cluster
        self.spool = f"--set=spool={folder / 'spool'}"
        up = cluster.json(
            "up", "--detach", "--nodes=0", "--flower", f"--listen=127.0.0.1:{self.port}"
        )
        self.flower_url, self.join_command = up["flower_url"], up["join_command"]
        self.urls = {"join": shlex.split(self.join_command)[0].removeprefix("MLSCHED_URL=")}
        for name, account in ACCOUNTS.items():
            self.urls[name] = cluster.run("user", "add", name, "--account", account).stdout.strip()
        for name, role in (("boss", "admin"), ("n1", "node"), ("n2", "node")):
            self.urls[name] = cluster.json("user", "add", name, "--role", role)["url"]
        self.node = cluster.join(self.urls["n1"], "n1", "--cpus=4", "--trust-all", self.spool)
        self.anns_job = reaches(
            self.submit("ann", "echo private; exec sleep 600", env={"TOKEN": SECRET}), "running"
        )
        until(self.anns_job.logs)

    def submit(self, user, script, **options):
        return Client(self.urls[user]).submit(["sh", "-c", script], **{"cwd": "/", **options})

    def run(self, user, *arguments, **options):
        return self.cluster.run(*arguments, env={"MLSCHED_URL": self.urls[user]}, **options)

    def key(self, pattern):
        return self.cluster.redis.keys(pattern)[0]
