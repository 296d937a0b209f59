import pytest

from mlsched.model import events
from mlsched.model.job import Reason, Site, State, Usage
from mlsched.model.node import GpuReading
from tests.scenario import Scenario, node_spec


def story(gpus=1, **settings):
    s = Scenario(node_spec(cpus=4, gpus=gpus), **settings)
    s.site = Site(1, "/work", "/checkpoints", suspends=True)
    return s


def idles(s, seconds, *jobs, since=None):
    """Time passes, in which the jobs do nothing."""
    s.now += seconds
    usage = Usage(idle_seconds=seconds if since is None else since)
    s.measure(tasks={task.key: usage for job in jobs for task in job.attempt.tasks})
    s.after(0)


def test_by_default_an_idle_job_is_only_flagged():
    s = story()
    notebook, waiting = s.submit(gpus=1), s.submit(gpus=1, user="bob")
    idles(s, 800, notebook)
    assert notebook.attempt.idle_since is None
    idles(s, 10**6, notebook, since=10**6 + 800)
    assert (notebook.attempt.idle_since, notebook.state) == (1000, State.RUNNING)
    idles(s, 2, notebook, since=0)
    assert (notebook.attempt.idle_since, waiting.state) == (None, State.QUEUED)


def test_the_clusters_timeout_suspends_only_for_others_and_the_owner_wakes_it():
    s = story(idle_timeout_seconds=600)
    notebook = s.submit(gpus=1)
    idles(s, 10**5, notebook)
    assert notebook.state is State.RUNNING
    waiting = s.submit(gpus=1, user="bob")
    s.after(2)
    s.answer(notebook)
    assert (notebook.state, waiting.state) == (State.SUSPENDED, State.RUNNING)
    s.restart()
    notebook, waiting = s.jobs[notebook.id], s.jobs[waiting.id]
    s.send(events.Amended(notebook.id, wakes=True), "ann")
    s.end(waiting)
    s.answer(notebook)
    s.submit(gpus=1, user="bob")
    idles(s, 500, notebook, since=10**6)  # the node's count goes on through a suspension
    assert notebook.state is State.RUNNING


def test_a_dormant_job_goes_on_when_its_gpu_is_free_and_gives_way_again_soon():
    s = story(idle_timeout_seconds=3600)
    job, first = s.submit(gpus=1), s.submit(gpus=1, user="bob")
    idles(s, 3600, job)
    s.answer(job)
    s.end(first)
    s.after(61)
    s.answer(job)
    second = s.submit(gpus=1, user="bob")
    assert job.state is State.RUNNING
    idles(s, 30, job, since=28)
    s.answer(job)
    assert second.state is State.RUNNING


def test_only_the_jobs_whose_hardware_is_needed_are_suspended():
    s = story(gpus=3, idle_timeout_seconds=60)
    jobs = [s.submit(gpus=1, cpus=1) for _ in range(3)]
    s.submit(gpus=3, mem="63G", shape={"mem_mib": 10**6})  # it could never start
    s.submit(gpus=2, cpus=1, user="bob")
    idles(s, 60, *jobs)
    s.after(2)
    assert sum(job.is_dormant for job in jobs) == 2


def test_the_clusters_timeout_spares_jobs_without_gpus_and_ends_nothing():
    s = story(idle_timeout_seconds=60)
    driver = s.submit(cpus=3)
    s.site = Site(1, "/work", "/checkpoints")
    stuck = s.submit(gpus=1, cpus=1)
    s.submit(gpus=1, cpus=4, user="bob")
    idles(s, 10**5, driver, stuck)
    assert (driver.state, stuck.state) == (State.RUNNING, State.RUNNING)


@pytest.mark.parametrize("is_refused", [False, True])
def test_its_own_timeout_ends_a_job_that_is_not_suspended(is_refused):
    s = story()
    job = s.submit(gpus=1, idle_timeout="1h", retries=3)
    if is_refused:
        s.submit(gpus=1, user="bob")
    idles(s, 3599, job)
    assert job.state is State.RUNNING
    idles(s, 1, job, since=3600)
    if is_refused:
        s.answer(job, "it uses NCCL")
        s.after(2)
    s.obey(job)
    assert (job.state, job.reason) == (State.CANCELLED, Reason.IDLE)


def test_a_gang_is_idle_only_if_all_its_tasks_are():
    s = story()
    job = s.submit(workers=2, idle_timeout=60)
    s.now += 100
    first, second = (task.key for task in job.attempt.tasks)
    s.measure(tasks={first: Usage(idle_seconds=100), second: Usage(idle_seconds=3)})
    s.after(0)
    assert (job.state, job.attempt.idle_since) == (State.RUNNING, None)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"webhook": "https://a.example/x"}, "ann@lab.example"),
        ({"webhook": "https://a.example/x", "idle_timeout": "9h"}, "https://a.example/x"),
        ({"webhook": "slack://a/b/c"}, "slack://a/b/c"),
    ],
)
def test_whom_an_idle_job_tells(options, told):
    s = story(mail_url="mailto://smtp.example", mail_domain="lab.example")
    job = s.submit(gpus=1, **options)
    reading = events.Reading(tasks={job.attempt.tasks[0].key: Usage(idle_seconds=900)})
    for at in (1900, 1902):
        s.cluster.handle(events.Envelope(events.NodeMeasured(reading), "n1", at))
    assert s.state.changes.idle_notices == [(job.id, told)]


def test_the_meter_sums_use_and_bookings():
    s = story()
    job = s.submit(gpus=1, cpus=2, mem="1000M")
    s.now += 2
    usage = Usage(0, 50, 250, {"GPU-n1-0": 4096})
    s.measure(tasks={job.attempt.tasks[0].key: usage}, gpus={"GPU-n1-0": GpuReading(percent=30)})
    sums = {kind: amount for (_, _, kind), amount in s.state.meter.take(s.now).items()}
    shares = [sums[f"{k}_used"] / sums[f"{k}_booked"] for k in ("gpu", "gpu_mem", "cpu", "mem")]
    assert shares == [0.3, 0.25, 0.25, 0.25]
