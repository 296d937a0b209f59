"""`mlsched scheduler`: the event loop, Celery beat and its worker, in one process."""

import os
import socket
import sys
import time
from pathlib import Path

import structlog
from msgspec.structs import replace

from mlsched.api.controllers import Leader
from mlsched.daemon import logs
from mlsched.daemon.celery_app import Outbox, make_app, run_worker
from mlsched.daemon.process import Daemon, await_store
from mlsched.errors import Unreachable
from mlsched.local.locks import IDENTITY_VARIABLE
from mlsched.model.settings import KEYS, Settings
from mlsched.registry import CONTROLLERS
from mlsched.scheduling.policies.tuning import CHOICES
from mlsched.store.broker import SCHEDULER_QUEUE
from mlsched.store.leader import LeaderStore
from mlsched.store.records import stored_settings

from .beat_schedule import add_periodic_task, add_scheduler_tasks, run_beat
from .scheduler import Scheduler
from .webhooks import Webhooks

log = structlog.get_logger()


def run(url: str, settings: Settings, health_file: Path | None) -> None:
    logs.configure("scheduler")
    daemon = Daemon(health_file)
    store = LeaderStore(await_store(url, older_too=True), os.environ.get(IDENTITY_VARIABLE))
    _stand_by(store, daemon, settings)
    sys.setswitchinterval(0.001)  # or Celery's threads could delay each Redis reply by 5 ms
    app = make_app(url)
    scheduler = Scheduler(store, settings, Outbox(app))
    add_scheduler_tasks(app, scheduler, daemon.show_health)
    leader = Leader(url, settings, store.write_aside, scheduler.persistent_jobs)
    for name, kind in CONTROLLERS.items():
        if controller := kind.create(leader):
            add_periodic_task(app, name, controller.seconds, controller.tick, controller.is_needed)

    def lead() -> None:
        scheduler.run_events()
        daemon.start_afresh()

    hostname = f"scheduler@{socket.gethostname()}"
    daemon.spawn("events", lead)
    daemon.spawn("celery", lambda: run_worker(app, hostname, SCHEDULER_QUEUE, threads=1))
    daemon.spawn("webhooks", Webhooks(url, settings, scheduler.webhooks_due).run)
    daemon.spawn("beat", lambda: run_beat(app))
    daemon.run_until_stopped(scheduler.resign)


def _stand_by(store: LeaderStore, daemon: Daemon, settings: Settings) -> None:
    announced = False
    while True:
        try:
            if store.acquire():
                return
            daemon.show_health()
            if not announced:
                log.info("another scheduler holds the lease; standing by")
                announced = True
                # The policy in force may have been chosen or tuned, which a takeover keeps.
                theirs = replace(stored_settings(store.connection), policy=settings.policy)
                fields = ((key, field) for key, (field, _) in KEYS.items() if key not in CHOICES)
                own = settings.public
                if other := [k for k, f in fields if getattr(theirs, f) != getattr(own, f)]:
                    log.warning("these settings would change at a takeover", settings=other)
        except Unreachable as error:
            log.warning("Redis is away", error=str(error))
        time.sleep(0.25)
