"""Short stories about the scheduler's loop, turned by hand on a real Redis."""

import gc
import subprocess
import time
from contextlib import closing, suppress

import pytest
from celery import Celery
from msgspec.structs import replace

from mlsched import Client, Unreachable
from mlsched.api import admin
from mlsched.daemon import celery_app
from mlsched.local.redis_server import server_command
from mlsched.model import events
from mlsched.model.job import Outcome
from mlsched.model.node import Reading
from mlsched.model.settings import Settings
from mlsched.scheduling.lifecycle import user_requests
from mlsched.store import keys, records
from mlsched.store.connection import Connection
from mlsched.store.inbox import Inbox
from mlsched.store.leader import LeaderStore, NotLeader
from mlsched.store.node import NodeStore
from mlsched_beat.scheduler import Scheduler
from tests.cluster import until
from tests.scenario import SITE, node_spec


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
