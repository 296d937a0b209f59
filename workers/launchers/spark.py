"""One task of a Spark job: a worker, and on the first task the master and the command."""

import hashlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress

from . import local, rendezvous

_MASTER_SECONDS = 120.0


def _spark_class() -> str:
    home = os.environ.get("SPARK_HOME")
    found = shutil.which("spark-class", path=f"{home}/bin" if home else None)
    if not found:
        raise FileNotFoundError(
            "command not found: spark-class; install pyspark, or set SPARK_HOME"
        )
    return found


class SparkTask:
    def __init__(self, command: list[str], mem_mib: int) -> None:
        self._command, self._mem_mib = command, mem_mib
        self._gang, self._spark = rendezvous.Gang.take(), _spark_class()
        self._cores = len(os.sched_getaffinity(0))
        self._scratch = tempfile.mkdtemp(prefix="mlsched-spark-")
        self._children: list[subprocess.Popen[bytes]] = []

    def run(self) -> int:
        try:
            local.raise_on_sigterm()
            return self._follow() if self._gang.rank else self._lead()
        except local.Terminated:
            return 143
        finally:
            for child in reversed(self._children):
                child.terminate()
                child.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _configure(self, master: str, address: str) -> None:
        """Write Spark's configuration: our defaults, then the job's, then the allocation's."""
        folder, own = f"{self._scratch}/conf", os.environ.get("SPARK_CONF_DIR")
        own = own or os.path.join(os.environ.get("SPARK_HOME", self._scratch), "conf")
        if os.path.isdir(own):
            shutil.copytree(own, folder, copy_function=shutil.copyfile)
        os.makedirs(folder, exist_ok=True)
        defaults: dict[str, object] = {"spark.ui.enabled": "false"}
        decided = {
            "spark.master": master,
            "spark.authenticate": "true",
            "spark.authenticate.secret": hashlib.sha256(self._gang.secret).hexdigest(),
            "spark.master.rest.enabled": "false",
            "spark.ui.killEnabled": "false",
        }
        defaults["spark.cores.max"] = self._cores * self._gang.size
        defaults["spark.scheduler.minRegisteredResourcesRatio"] = 1
        with open(f"{folder}/spark-defaults.conf", "a+") as file:
            file.seek(0)
            before, after = (
                "".join(f"\n{k} {v}" for k, v in d.items()) for d in (defaults, decided)
            )
            text = f"{before}\n{file.read()}{after}\n"
            file.truncate(0)
            file.write(text)
        os.environ.update(SPARK_CONF_DIR=folder, SPARK_LOCAL_IP=address, SPARK_MASTER_URL=master)
        os.environ.setdefault("SPARK_LOCAL_DIRS", self._scratch)

    def _daemon(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        """Start a master or worker. On the first task it logs to a file, not the job's log."""
        command = [self._spark, f"org.apache.spark.deploy.{name}", "--webui-port", "0", *arguments]
        with open(f"{self._scratch}/daemons.log", "ab") as log:
            output = None if self._gang.rank else log
            self._children.append(local.spawn(command, stdout=output, stderr=output))
        return self._children[-1]

    def _worker(self, master: str) -> subprocess.Popen[bytes]:
        memory = ["--memory", f"{self._mem_mib}M"] if self._mem_mib else []
        options = ["--cores", str(self._cores), "--work-dir", f"{self._scratch}/work", *memory]
        return self._daemon("worker.Worker", *options, master)

    def _check(self, daemons: list[subprocess.Popen[bytes]]) -> None:
        if any(daemon.poll() is not None for daemon in daemons):
            with open(f"{self._scratch}/daemons.log", errors="replace") as log:
                raise OSError(f"Spark's master or worker has ended:\n{log.read()[-4000:]}")

    def _lead(self) -> int:
        others, host = rendezvous.gather(self._gang), self._gang.host
        with socket.create_server((host, 0), family=rendezvous.family(host)) as probe:
            port = probe.getsockname()[1]
        master = f"spark://{f'[{host}]' if ':' in host else host}:{port}"
        self._configure(master, host)
        daemons = [self._daemon("master.Master", "--host", host, "--port", str(port))]
        give_up = time.monotonic() + _MASTER_SECONDS
        while time.monotonic() < give_up:
            self._check(daemons)
            with suppress(OSError), socket.create_connection((host, port), timeout=1):
                break
            time.sleep(0.2)
        for link, _ in others.values():
            link.send(master)
        daemons.append(self._worker(master))
        self._children.append(driver := local.spawn(self._command))
        while driver.poll() is None:
            self._check(daemons)
            time.sleep(0.1)
        for link, _ in others.values():
            with suppress(OSError):
                link.send("done")
        return local.status_of(driver)

    def _follow(self) -> int:
        link, done = rendezvous.join(self._gang), threading.Event()
        self._configure(master := link.receive(), link.address)
        worker = self._worker(master)

        def await_end() -> None:
            with suppress(OSError, EOFError):
                link.receive()
            done.set()

        threading.Thread(target=await_end, daemon=True).start()
        while not done.wait(0.1):
            if worker.poll() is not None:
                return local.status_of(worker) or 1
        return 0


def main(arguments: list[str]) -> int:
    return SparkTask(arguments[1:], int(arguments[0])).run()
