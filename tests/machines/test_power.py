"""Power cuts under load. MLSCHED_POWER_CUTS sets their number."""

import os
import random
import threading
import time
from collections import Counter
from contextlib import suppress

from mlsched import Client, MlschedError
from tests.machines.guests import eventually
from tests.machines.stories import install_head, join

CUTS = int(os.environ.get("MLSCHED_POWER_CUTS", 50))
#: A job notes its start on its machine's disk before it does anything else.
JOB = 'echo "$MLSCHED_JOB_ID" >> starts; sync starts; sleep "$0"'


class Load(threading.Thread):
    """Submits from outside the guests, and keeps the ids that were acknowledged."""

    def __init__(self, url):
        super().__init__(daemon=True)
        self.url, self.is_over = url, False
        self.acknowledged = []
        self.in_haste = threading.Event()

    def run(self):
        draw, number = random.Random(1), 0
        while not self.is_over:
            with suppress(MlschedError), Client(self.url) as client:
                while not self.is_over:
                    name, retries = f"job-{(number := number + 1)}", draw.choice((0, 100))
                    command = ["sh", "-c", JOB, str(draw.choice((0, 1, 3)))]
                    # Those of a burst are held, or the queue would grow without end.
                    hold = self.in_haste.is_set()
                    terms = {"name": name, "retries": retries, "hold": hold, "node_env": True}
                    job = client.submit(command, cwd="/home/ann", **terms)
                    self.acknowledged.append((job.id, name, retries, hold))
                    self.in_haste.wait(2)
            time.sleep(1)


def await_recovery(url, guests):
    """Wait until each node has finished a job that was submitted after the cut."""

    def works():
        with suppress(MlschedError, TimeoutError), Client(url) as client:
            terms = {"cwd": "/", "node_env": True, "urgency": 10}
            jobs = [client.submit(["true"], require={"is": g.name}, **terms) for g in guests]
            return all(job.wait(300).state == "succeeded" for job in jobs)
        return False

    try:
        eventually(works, 900)
    except AssertionError:
        for guest in guests:
            print(guest.attempt("uptime; mlsched nodes").stdout, guest.journal()[-5000:])
        raise


def test_no_acknowledged_job_is_lost_and_the_cluster_comes_back_by_itself(boot):
    with boot("bookworm", 2, cores=1, ports=[6380]) as (head, node):
        join_url = install_head(head, "--nodes 0 --set retry_delay=0")
        for guest in (head, node):
            join(guest, join_url, f"--cpus 2 --label is={guest.name}")
        url = head.run("mlsched user add ann --account ann")
        url = url.replace("@head:6380", f"@127.0.0.1:{head.ports[6380]}")
        (load := Load(url)).start()
        draw, cuts = random.Random(0), Counter()
        while cuts.total() < CUTS:
            await_recovery(url, (head, node))
            load.in_haste.set()
            time.sleep(draw.uniform(0.1, 1.5))
            victims = draw.choice(([head], [node], [head, node], [head, node]))
            for guest in victims:
                guest.power_off()
                cuts[guest.name] += 1
            load.in_haste.clear()
            print(f"{cuts.total()} cuts, {len(load.acknowledged)} jobs", flush=True)
            for guest in [guest.power_on() for guest in victims]:
                guest.await_kernel()
        await_recovery(url, (head, node))
        load.is_over = True
        load.join()

        starts, outcomes = Counter(), Counter()
        with Client(url) as client:
            jobs = {job_id: client.job(job_id) for job_id, *_ in load.acknowledged}
            assert len(jobs) == len(load.acknowledged)
            for job_id, name, retries, hold in load.acknowledged:
                job = jobs[job_id] if hold else jobs[job_id].wait(600)
                assert job.name == name
                outcomes["held" if hold else job.reason or job.state] += 1
                assert job.state == ("queued" if hold else "succeeded") or (
                    job.reason == "node_lost" and not retries
                ), (job_id, job.state, job.message)
        for guest in (head, node):
            starts.update(guest.await_boot().run("cat /home/ann/starts").split())
        for job_id, _, retries, hold in load.acknowledged:
            assert starts[job_id] <= (0 if hold else jobs[job_id].attempts if retries else 1)
            assert starts[job_id] or jobs[job_id].state != "succeeded"
        print(f"\ncuts: {dict(cuts)}; {len(jobs)} jobs acknowledged: {dict(outcomes)}")
