"""The node's one timer, with a Celery app that has no worker."""

from types import SimpleNamespace

from celery import Celery

from mlsched import Unreachable
from mlsched.daemon import celery_app
from mlsched_workers.tasks import NodeTasks


def node(check_everything):
    app, restarts = Celery(broker="memory://", set_as_current=False), []
    others = dict.fromkeys(("monitor", "fetch_output", "attach"), list)
    agent = SimpleNamespace(check_everything=check_everything, **others)
    return NodeTasks(app, "n1", agent, list, restarts.append), app, restarts


def test_a_node_whose_worker_takes_no_tasks_starts_afresh():
    tasks, app, restarts = node(list)
    for _ in range(100):
        tasks.tick()
        app.tasks[celery_app.MONITOR]()
    assert restarts == []
    for _ in range(16):
        tasks.tick()
    assert list(map(str, restarts)) == ["the Celery worker takes no tasks"]


def test_neither_an_outage_nor_a_broken_file_ends_the_node():
    errors = [OSError(5, "Input/output error"), *[Unreachable()] * 100]

    def fail():
        raise errors.pop()

    tasks, _, restarts = node(fail)
    while errors:
        tasks.tick()
    assert restarts == []
