"""Services as format 1 stored them: two gateways, a plan's device, and two unread events."""

import json
from pathlib import Path

import msgspec

from mlsched.model import events
from mlsched.model.assignment import Assignment
from mlsched.serving.deployment import Rollout
from mlsched.serving.driver import ServiceDriver
from mlsched.serving.service import PlanDetails, Service, read_details, service_of
from mlsched.store import keys, migrations, streams

LINES = (Path(__file__).parents[1] / "fixtures/format-1/services.jsonl").read_text().splitlines()


def stored(kind):
    found = [entry[kind] for entry in map(json.loads, LINES) if kind in entry]
    assert found
    return [(record, msgspec.json.encode(record)) for record in found]


def test_jobs_keep_their_settings_port_and_rates():
    for old, raw in stored("job"):
        job, attempt = migrations.decode_job(raw), old["attempts"][-1]
        assert service_of(job.spec) == msgspec.convert(old["spec"]["service"], Service)
        assert (job.spec.persistent, job.port) == (True, old.get("port", 0))
        assert job.attempt.wanted_cores == attempt.get("wants", 0)
        details = PlanDetails(attempt.get("revision", 0), old.get("rates", {}))
        assert read_details(job.details, PlanDetails) == details
        assert migrations.decode_job(msgspec.json.encode(job)) == job


def test_running_tasks_are_told_what_they_were_told_before():
    for old, raw in stored("assignment"):
        assignment = msgspec.json.decode(migrations.upgrade_record(raw), type=Assignment)
        told = json.loads(ServiceDriver().control_files(assignment)["service"])
        assert told.items() >= old["orders"].items()


def test_a_rollout_keeps_its_pending_plan():
    ((old, raw),) = stored("rollout")
    assert json.loads(msgspec.json.encode(msgspec.json.decode(raw, type=Rollout))) == old


def test_unread_events_still_count():
    (_, tuned), (_, reported) = stored("event")

    def read(stream, raw):
        return streams.decode(stream, b"1-0", [b"v", b"1", b"event", raw]).event

    changed = events.Configured("admin-1", {"tuning": '{"batch":16}'})
    assert read(keys.user_events("admin"), tuned) == changed
    assert read(keys.node_reports("n1"), reported).samples == [events.Sample(57, 11.3878, 0.943)]
