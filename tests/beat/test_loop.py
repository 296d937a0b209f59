"""Short stories about the scheduler's loop, turned by hand on a real Redis."""

import gc
import subprocess
import time
from contextlib import closing, suppress

import pytest
from celery import Celery
from msgspec.structs import replace

from mlsched import BadInput, Client, Unreachable
from mlsched.api import admin
from mlsched.api.session import Session
from mlsched.cli.jobs.table import job_rows
from mlsched.daemon import celery_app
from mlsched.local.redis_server import server_command
from mlsched.model import events
from mlsched.model.job import Outcome
from mlsched.model.node import Reading
from mlsched.model.settings import Settings
from mlsched.model.stats import intervals_for
from mlsched.scheduling.lifecycle import user_requests
from mlsched.store import keys, output, records
from mlsched.store.connection import Connection
from mlsched.store.inbox import Inbox
from mlsched.store.leader import LeaderStore, NotLeader
from mlsched.store.node import NodeStore
from mlsched_beat.scheduler import Scheduler
from tests.cluster import until
from tests.scenario import SITE, job_spec, node_spec


class Story:
    def __init__(self, socket):
        self.connection, self.client = Connection(f"unix://{socket}"), Client(f"unix://{socket}")
        self.app = Celery(broker=f"redis+socket://{socket}", set_as_current=False)
        self.node = NodeStore(self.connection, "n1")
        self.scheduler = self.new_scheduler()
        self.node.register()
        self.node.publish([events.NodeJoined(node_spec(cpus=2), Reading())])
        self.settle()

    def new_scheduler(self):
        store = LeaderStore(self.connection, "the same machine")
        assert store.acquire()
        scheduler = Scheduler(
            store, Settings(node_timeout_seconds=1e6), celery_app.Outbox(self.app)
        )
        scheduler.start()
        return scheduler

    def settle(self):
        def is_done():
            self.scheduler.step()
            streams = self.connection.call("SMEMBERS", keys.STREAMS)
            return not any(self.connection.call("XLEN", name) for name in streams)

        until(is_done)

    def submit(self, **options):
        job = self.client.submit(["true"], **options)
        self.settle()
        return job.refresh()

    def tell(self, *happened):
        self.node.publish(happened)
        self.settle()

    def messages(self):
        """What a Celery worker would receive, read by kombu."""
        with self.app.connection() as broker, closing(broker.channel()) as channel:
            found = iter(lambda: channel.basic_get(keys.node_queue("n1"), no_ack=True), None)
            return [(each.headers["task"], *each.decode()[0]) for each in found]


def answers(socket):
    with suppress(Unreachable):
        return Connection(f"unix://{socket}").call("PING")


@pytest.fixture
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    (folder / "users.acl").touch()
    command = server_command(folder / "socket", None, Settings())
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            until(lambda: answers(folder / "socket"))
            yield Story(folder / "socket")
        finally:
            server.terminate()
            gc.enable()


def test_a_launch_and_a_stop_each_name_their_job(story):
    key = f"{(job := story.submit()).id}.1.0"
    assert story.messages() == [(celery_app.LAUNCH, job.id, [key])]
    story.tell(events.TaskStarted(key, 0, SITE))
    assert (job.refresh().state, story.messages()) == ("running", [])
    job.cancel()
    story.settle()
    assert story.messages() == [(celery_app.STOP, job.id, [key])]


def test_a_gang_gets_one_message_for_each_node(story):
    job = story.submit(workers=2)
    assert story.messages() == [(celery_app.LAUNCH, job.id, [f"{job.id}.1.0", f"{job.id}.1.1"])]


def test_a_job_may_come_after_one_that_only_the_store_remembers(story):
    first = story.submit()
    story.tell(events.TaskEnded(f"{first.id}.1.0", 0, Outcome(0)))
    session = story.client._session
    spec = records.read_job(story.connection, first.id).spec
    second = session.enqueue(replace(spec, after=(first.id,)), {})
    never = session.enqueue(replace(spec, after=(f"{session.user}-99",)), {})
    story.settle()
    assert (session.load(second.id).state, session.load(never.id).reason) == (
        "starting",
        "rejected",
    )


def test_a_replaced_scheduler_stores_and_sends_nothing(story):
    story.new_scheduler()
    job = story.client.submit(["true"])
    with pytest.raises(NotLeader):
        story.settle()
    assert (job.refresh().state, story.messages()) == ("queued", [])


def test_a_commit_that_fails_loses_no_event(story, monkeypatch):
    def fail(*_):
        raise Unreachable

    job = story.client.submit(["true"])
    with monkeypatch.context() as patch, pytest.raises(Unreachable):  # noqa: PT012
        patch.setattr(LeaderStore, "commit", fail)
        story.settle()
    story.scheduler.start()
    story.settle()
    assert (job.refresh().state, len(story.messages())) == ("starting", 1)


def test_an_event_that_raises_is_set_aside_and_the_rest_go_on(story, monkeypatch):
    monkeypatch.setattr(user_requests, "cancel", lambda *_: 1 / 0)
    story.submit(hold=True).cancel()
    assert story.submit().state == "starting"
    assert "ZeroDivisionError" in records.set_aside(story.connection)[0]


def test_beat_asks_for_the_pass_that_ends_a_pause(story):
    admin.send(story.client._session, events.Paused(0.3), wait_seconds=0)
    until(lambda: story.scheduler.step() or not story.connection.call("XLEN", keys.ADMIN_EVENTS))
    job = story.submit()

    def has_started():
        story.scheduler.tick("schedule")
        story.scheduler.step()
        return job.refresh().state == "starting"

    assert until(has_started)


def test_readings_that_wait_behind_a_flood_of_events_are_known_to_be_unread(story, monkeypatch):
    with closing(Inbox(story.connection)) as inbox:
        until(lambda: not inbox.read().positions and not inbox.lag_seconds)
        story.node.publish([events.NodeMeasured(Reading())])
        until(lambda: not inbox.has_events() and inbox.lag_seconds)
        later = time.monotonic() + 60
        monkeypatch.setattr(time, "monotonic", lambda: later)
        assert inbox.lag_seconds >= 60
        assert [type(each.event) for each in inbox.read().envelopes] == [events.NodeMeasured]
        assert inbox.lag_seconds == 0


def test_submit_reads_only_some_nodes_unless_those_cannot_run_the_job(story):
    for number in range(2, 100):
        (node := NodeStore(story.connection, f"n{number}")).register()
        node.publish([events.NodeJoined(node_spec(node.name, gpus=int(number == 7)), Reading())])
    story.settle()
    session = Session(story.connection.url)
    assert len(session.check_feasible(job_spec(), may_sample=True).nodes) < 99
    assert all(Client(session.url).submit(["true"], gpus=1) for _ in range(10))
    with pytest.raises(BadInput, match="2 GPUs"):
        story.client.submit(["true"], gpus=2)


def test_a_queue_is_listed_alike_from_summaries_and_from_records(story):
    for options in [{}] * 5 + [{"hold": True}, {"array": "0-9"}, {"array": "0-1"}, {"cpus": 2}, {}]:
        last = story.submit(**options)
    session = Session(story.connection.url)
    story.client.submit(["true"], name="unread")
    session.cancel(session.load(last.id))

    def rows(jobs):
        return [tuple(row) for row in job_rows(jobs, session.overview())]

    expected = rows(session.jobs(False))
    assert [row[2] for row in expected] == ["starting"] * 2 + ["queued"] * 8 + [
        "cancelled",
        "queued",
    ]
    assert rows(session.summaries(False)) == expected
    story.connection.atomically([("DEL", keys.SUMMARIES), ("HDEL", keys.CLUSTER, "summarised")])
    assert rows(session.summaries(False)) == expected  # as the first release stored them
    story.new_scheduler()
    assert story.connection.call("HLEN", keys.SUMMARIES) == 20
    assert rows(session.summaries(False)) == expected


def test_a_crowded_cluster_keeps_a_small_tail_of_whole_lines_however_much_is_shipped_at_once(story):
    story.node.intervals = intervals_for(100_000, 1, 20)
    lines = b"".join(b'{"step":%d}\n' % step for step in range(10_000))
    story.node.publish([], "ann-1.1.0", {"metrics": (0, lines)})
    ((start, kept),) = output.read_tail(story.connection, "n1", "ann-1.1.0", "metrics", 0)
    assert (kept, kept[:1]) == (lines[start:], b"{")
    assert 1000 < len(kept) < 1100
