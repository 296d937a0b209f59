import json
from contextlib import contextmanager
from threading import Event, Thread

import psutil
import torch
from plan_instances import as_toml

from tests.serving import oip, tunes
from tests.surface.listing import check_json

NAMES = "first", "second", "stranger"


def model(name, device="cpu", **changes):
    """At its rate, all three fit one device. At three times that, `stranger` needs another."""
    point = {"device": device, "batch": 2, "latency_ms": 50, "compute": 30, "memory": 20}
    source = f"{tunes.__file__}:{name}"
    return {
        "name": name,
        "rate": 20,
        "slo_ms": 5000,
        "source": source,
        "profile": [point],
    } | changes


class Deployed:
    def __init__(self, cluster, device="cpu"):
        self.cluster, self._device, self.path = cluster, device, cluster.home.with_name("shop.toml")

    def write(self, *models):
        self.path.write_text(
            as_toml({"device": [{"name": self._device, "price": 1}], "model": list(models)})
        )

    def apply(self, *flags):
        found = self.cluster.json("plan", self.path, "--apply", *flags)
        check_json("Applied", found)
        self.url, self.gateway = found["url"], self.cluster.client.job(found["id"])
        return found

    def status(self):
        found = self.cluster.json("plan", self.path, "--status")
        check_json("Deployment", found)
        return found

    def events(self, job, event):
        lines = self.cluster.client.job(job).logs().splitlines()
        entries = (
            json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")
        )
        return [entry for entry in entries if entry["event"] == event]

    def engine(self, job, name):
        ready = [entry for entry in self.events(job, "engine ready") if name in entry["batches"]]
        return psutil.Process(ready[-1]["pid"])

    @contextmanager
    def queried(self, *names):
        """Queries go one after another throughout, and each must get the module's own outputs."""
        done, outcomes = Event(), []
        modules = {name: getattr(tunes, name)()[0] for name in names}

        def ask(name):
            with oip.client(self.url) as client:
                while not done.wait(0.25):
                    try:
                        oip.assert_same(client, name, modules[name], [torch.rand(1, 8)])
                        outcomes.append(name)
                    except Exception as error:
                        outcomes.append(repr(error))

        threads = [Thread(target=ask, args=[name]) for name in names]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            done.set()
            for thread in threads:
                thread.join()
        assert set(outcomes) == set(names)

    def load(self, **rates):
        """Send queries for six seconds. Every query must be answered."""
        runs = [
            self.cluster.spawn("load", name, f"--rate={rate}", "--duration=6s", "--json")
            for name, rate in rates.items()
        ]
        for run, rate in zip(runs, rates.values(), strict=True):
            found = json.loads(run.communicate(timeout=120)[0])
            assert (found["answered"], found["shed"], found["failed"]) == (6 * rate, 0, 0)
            assert found["holds"]
        return True
