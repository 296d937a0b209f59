"""What clients read: the scheduler's records, with unconsumed requests laid over them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from msgspec.json import decode

from mlsched.errors import NotAllowed, Refused
from mlsched.model import ids, submission
from mlsched.model.arrays import ArrayRecord
from mlsched.model.family import Family
from mlsched.model.job import Job, Reason, State
from mlsched.model.members import Member, Roster
from mlsched.model.node import Node
from mlsched.model.overview import Overview
from mlsched.model.plan import Wait
from mlsched.model.settings import Settings
from mlsched.model.shares import FairShares, Quota
from mlsched.model.stats import SchedulerStats
from mlsched.store import curves, keys, streams, summaries
from mlsched.store.connection import Command, Connection, as_dict, server_seconds
from mlsched.store.migrations import decode_job
from mlsched.store.summaries import Listing

RECENT_SECONDS = 86400
RECENT_JOBS = 50
#: Records are read in pages, since Redis serves nobody else during a read.
PAGE = 500


def overview(connection: Connection, sample: int = 0) -> Overview:
    """With `sample`, it has no more than that many nodes and waits, chosen at random."""
    table = ("HRANDFIELD", sample, "WITHVALUES") if sample else ("HGETALL",)
    now, lease, cluster, nodes, waits, members, quotas = connection.atomically(
        [
            ("TIME",),
            ("EXISTS", keys.LEASE),
            ("HGETALL", keys.CLUSTER),
            (table[0], keys.NODES, *table[1:]),
            (table[0], keys.WAITS, *table[1:]),
            ("HGETALL", keys.MEMBERS),
            ("HGETALL", keys.QUOTAS),
        ]
    )
    about = as_dict(cluster)
    return Overview(
        now=server_seconds(now),
        scheduler_running=bool(lease),
        settings=decode(about.get("settings", b"{}"), type=Settings),
        version=about.get("version", b"").decode() or None,
        policy_error=about.get("policy_error", b"").decode() or None,
        model=about.get("model", b"").decode() or None,
        nodes={name: decode(raw, type=Node) for name, raw in sorted(as_dict(nodes).items())},
        waits={job_class: decode(raw, type=Wait) for job_class, raw in as_dict(waits).items()},
        roster=Roster(
            {name: decode(raw, type=Member) for name, raw in sorted(as_dict(members).items())},
            shared="shared" in about,
            machine=about.get("machine", b"").decode(),
            quotas={name: decode(raw, type=Quota) for name, raw in as_dict(quotas).items()},
        ),
        fair_shares=decode(about.get("standings", b"{}"), type=FairShares),
    )


def stored_settings(connection: Connection) -> Settings:
    return decode(connection.call("HGET", keys.CLUSTER, "settings") or b"{}", type=Settings)


def stats(connection: Connection) -> SchedulerStats:
    return decode(connection.call("HGET", keys.CLUSTER, "effort") or b"{}", type=SchedulerStats)


def family(connection: Connection, name: str) -> Family:
    """With its traces, where the credential may read them."""
    found = decode(connection.call("HGET", keys.FAMILIES, name) or b"{}", type=Family)
    with suppress(NotAllowed):
        found = curves.with_traces(connection, {name: found})[name]
    return found


def families(connection: Connection) -> dict[str, Family]:
    stored = as_dict(connection.call("HGETALL", keys.FAMILIES))
    return {name: decode(raw, type=Family) for name, raw in stored.items()}


def has_submitted(connection: Connection, user: str) -> bool:
    return bool(connection.call("EXISTS", keys.job_counter(user)))


def set_aside(connection: Connection) -> list[str]:
    """The latest events that the scheduler could not use, newest first."""
    return [
        entry.decode(errors="replace") for entry in connection.call("LRANGE", keys.SET_ASIDE, 0, -1)
    ]


def is_durable(connection: Connection) -> bool | None:
    """Whether Redis puts each write on disk before it answers; None if it will not say."""
    try:
        config = as_dict(connection.call("CONFIG", "GET", "appendonly", "appendfsync"))
    except (Refused, NotAllowed):
        return None
    return config == {"appendonly": b"yes", "appendfsync": b"always"}


def read_job(connection: Connection, job_id: str) -> Job | None:
    """Read a job, even if its submission is still unread. None for an unknown id or an array."""
    cancels = keys.cancels(ids.owner(job_id))
    raw, *cancelled = connection.atomically(
        [
            ("HGET", keys.JOBS, job_id),
            *(("SISMEMBER", cancels, each) for each in {job_id, ids.array_of(job_id)}),
        ]
    )
    if raw is None:
        raw, whole = _stored_or_pending(connection, keys.JOBS, job_id)
        index = job_id.removeprefix(ids.array_of(job_id))[1:]
        pending = submission.expand(whole, int(index or -1)) if whole else []
    job = decode_job(raw) if raw else next((job for job in pending if job.id == job_id), None)
    curves.fill(connection, [job] if job else [])
    return _as_cancelled(job) if job and any(cancelled) else job


def _stored_or_pending(
    connection: Connection, key: str, job_id: str
) -> tuple[bytes | None, Job | None]:
    """The record under `key`, and its submission if the scheduler has not read that yet."""
    user, _, number = (whole := ids.array_of(job_id)).rpartition("-")
    try:
        # In one step, since the scheduler may move it from the stream to a record at any moment.
        raw, entries = connection.atomically(
            [("HGET", key, job_id), ("XRANGE", keys.user_events(user), "-", "+")]
        )
    except NotAllowed:
        return connection.call("HGET", key, job_id), None
    unread = pending(user, [entry for entry in entries if number.encode() in entry[1]])
    return raw, next((job for job in unread if job.id == whole), None)


def read_array(connection: Connection, array_id: str) -> tuple[ArrayRecord, list[Job]] | None:
    """An array's record and its jobs, without those that have left the history."""
    cancels = connection.call("SMEMBERS", keys.cancels(ids.owner(array_id)))
    raw, whole = _stored_or_pending(connection, keys.ARRAYS, array_id)
    if raw:
        record = decode(raw, type=ArrayRecord)
        jobs = load_jobs(connection, [ids.element_id(array_id, i) for i in record.indices])
    elif whole and whole.spec.expands:
        record = submission.first_record(whole.spec, whole.spec.expands)
        jobs = submission.expand(whole)
    else:
        return None
    return (record, with_cancels(jobs, cancels)) if jobs else None


def array_records(connection: Connection, array_ids: Collection[str]) -> dict[str, ArrayRecord]:
    stored = connection.call("HMGET", keys.ARRAYS, *array_ids) if array_ids else []
    return {
        name: decode(raw, type=ArrayRecord)
        for name, raw in zip(array_ids, stored, strict=True)
        if raw
    }


def read_jobs(
    connection: Connection,
    user: str,
    everything: bool,
    *,
    latest: int | None = None,
    known: Mapping[str, Job] = MappingProxyType({}),
) -> list[Job]:
    """Read jobs, oldest first. Unless `everything`, only the past day's finished jobs count.

    `latest` limits the number of finished jobs, and those in `known` are not read again.
    """
    pending, finished, cancels, unfinished = _index(
        connection, user, everything, latest, ("SMEMBERS", keys.UNFINISHED)
    )
    jobs = {job.id: job for job in pending}
    jobs.update((job_id, known[job_id]) for job_id in finished if job_id in known)
    unknown = [job_id for job_id in finished if job_id not in known]
    jobs.update((job.id, job) for job in load_jobs(connection, [*unfinished, *unknown]))
    return sorted(with_cancels(jobs.values(), cancels), key=lambda job: job.serial)


def list_jobs(connection: Connection, user: str, everything: bool) -> Listing:
    """Like `read_jobs`, but of most unfinished jobs only the summaries are read."""
    more = ("HEXISTS", keys.CLUSTER, "summarised"), ("HGETALL", keys.SUMMARIES)
    pending, finished, cancels, are_kept, stored = _index(connection, user, everything, None, *more)
    if not are_kept:
        return Listing.of(read_jobs(connection, user, everything))
    listed, asked = summaries.decode(stored[1::2]), _texts(cancels)
    cancelled = [each.id for each in listed if _is_among(each.id, asked)] if asked else []
    jobs = with_cancels([*pending, *load_jobs(connection, finished + cancelled)], cancels)
    known = {job.id: job for job in jobs}
    listed = [each for each in listed if each.id not in known]
    listed += map(summaries.summarise, known.values())

    def load(job_ids: list[str]) -> list[Job]:
        others = load_jobs(connection, [job_id for job_id in job_ids if job_id not in known])
        return [*known.values(), *others]

    return Listing(sorted(listed, key=attrgetter("serial")), load)


def _index(
    connection: Connection, user: str, everything: bool, latest: int | None, *more: Command
) -> list[Any]:
    """At one moment: the user's unread submissions, finished jobs' ids, cancels, and `more`."""
    since = "-inf" if everything else server_seconds(connection.call("TIME")) - RECENT_SECONDS
    limit = latest or (-1 if everything else RECENT_JOBS)
    entries, finished, *rest = connection.atomically(
        [
            ("XRANGE", keys.user_events(user), "-", "+"),
            ("ZRANGE", keys.FINISHED, "+inf", since, "BYSCORE", "REV", "LIMIT", 0, limit),
            ("SMEMBERS", keys.cancels(user)),
            *more,
        ]
    )
    unread = [job for array in pending(user, entries) for job in submission.expand(array)]
    return [unread, list(map(bytes.decode, finished)), *rest]


def _texts(raw_ids: Iterable[bytes]) -> set[str]:
    return {raw_id.decode(errors="replace") for raw_id in raw_ids}


def _is_among(job_id: str, asked: set[str]) -> bool:
    return job_id in asked or ids.array_of(job_id) in asked


def with_cancels(jobs: Iterable[Job], cancels: Iterable[bytes]) -> list[Job]:
    asked = _texts(cancels)
    return [_as_cancelled(job) if asked and _is_among(job.id, asked) else job for job in jobs]


def cancels(connection: Connection, users: Iterable[str]) -> set[str]:
    stored = connection.atomically([("SMEMBERS", keys.cancels(user)) for user in users])
    return _texts(raw_id for own in stored for raw_id in own)


def unfinished_jobs(connection: Connection) -> list[Job]:
    """The unfinished jobs as the scheduler recorded them, without unread requests applied."""
    return load_jobs(connection, connection.call("SMEMBERS", keys.UNFINISHED))


def load_jobs(connection: Connection, job_ids: Sequence[bytes | str]) -> list[Job]:
    jobs = []
    for page in _pages(connection, job_ids):
        curves.fill(connection, some := [decode_job(raw) for raw in page])
        jobs += some
    return jobs


def load_records(connection: Connection, job_ids: Sequence[bytes | str]) -> list[Job]:
    """Like `load_jobs`, but of their progress and priority only `priority.value` may be read."""
    return [
        job for page in _pages(connection, job_ids) for job in summaries.decode_for_listing(page)
    ]


def _pages(connection: Connection, job_ids: Sequence[bytes | str]) -> Iterator[list[bytes]]:
    for start in range(0, len(job_ids), PAGE):
        page = connection.call("HMGET", keys.JOBS, *job_ids[start : start + PAGE])
        yield list(filter(None, page))


def pending(user: str, entries: Iterable[Any]) -> list[Job]:
    jobs = []
    for entry_id, fields in entries:
        with suppress(ValueError):
            envelope = streams.decode(keys.user_events(user), entry_id, fields)
            if envelope and isinstance(envelope.event, submission.Submission):
                jobs.append(submission.as_job(envelope.event, user, envelope.at))
    return jobs


def _as_cancelled(job: Job) -> Job:
    if job.state is State.QUEUED:
        job.state, job.reason = State.CANCELLED, Reason.CANCELLED
    elif not job.state.finished:
        job.state = State.STOPPING
    return job


def policy_choices(connection: Connection) -> int:
    """How many times a policy has been chosen, repeats included."""
    return int(connection.call("HGET", keys.CLUSTER, "policy_choices") or 0)


def chosen_weights(connection: Connection) -> bytes:
    """The weights of the chosen model. Empty if the policy runs the one that ships, or none."""
    return connection.call("GET", keys.WEIGHTS) or b""
