"""Leader election, and the leader's writes. Each commit is atomic, and first checks who leads."""

import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

import mlsched
from mlsched.errors import Unreachable
from mlsched.model import events, ids
from mlsched.model.family import Family
from mlsched.model.job import Job, Reason
from mlsched.model.node import NodeState
from mlsched.model.settings import Settings
from mlsched.model.submission import JobCounter
from mlsched.scheduling.state import Changes, Records
from mlsched.store import curves, keys, migrations, private, records, streams, use, webhooks
from mlsched.store.connection import Command, Connection, as_dict, check_format, server_seconds
from mlsched.store.inbox import Batch
from mlsched.store.node import NodeStore
from mlsched.store.retention import Retention
from mlsched.store.summaries import summarise

LEASE_MS = 5000
_SET_ASIDE_KEPT = 100
_ANSWER_SECONDS = 3600

# LEADER never expires. It names the last scheduler to take the lease, and counts its commits. So
# one that merely stalled carries on; one that was replaced can write nothing; and a commit that
# arrives late, or at a replica that lacks the one before, is refused.
_ACQUIRE = """
local holder = redis.call('GET', KEYS[2])
if holder and string.sub(holder, 1, #ARGV[3]) ~= ARGV[3] then return 0 end
redis.call('SET', KEYS[1], ARGV[1] .. ':0')
redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[2])
return 1
"""

# ARGV: the token, the count that is expected or '' for any, the new count, and then commands,
# each as its length and its words.
_COMMIT = """
local token, count = string.match(redis.call('GET', KEYS[1]) or '', '(.*):(.*)')
if token ~= ARGV[1] then return 'replaced' end
if ARGV[2] ~= '' and count ~= ARGV[2] then return 'out of step' end
redis.call('SET', KEYS[1], token .. ':' .. ARGV[3])
local i = 4
while i <= #ARGV do
  local length = tonumber(ARGV[i])
  redis.call(unpack(ARGV, i + 1, i + length))
  i = i + length + 1
end
return 'done'
"""


_WRITE_ASIDE = """
if string.match(redis.call('GET', KEYS[1]) or '', '(.*):') ~= ARGV[1] then return 0 end
redis.call(unpack(ARGV, 2))
return 1
"""


class NotLeader(Exception):
    """Another scheduler has taken over."""


class LeaderStore:
    def __init__(self, connection: Connection, identity: str | None = None) -> None:
        """Schedulers that share an `identity` never overlap, so each may take over the lease of the
        one before without waiting for it to expire."""
        self.connection = connection
        self._identity = f"{identity or uuid.uuid4().hex}/"
        self._token = self._identity + uuid.uuid4().hex
        self._commits = 0
        self._configured_policy = ""
        self._unfinished: set[str] = set()
        self._retention = Retention(connection)

    def now(self) -> float:
        return server_seconds(self.connection.call("TIME"))

    def acquire(self) -> bool:
        streams.cluster_id(self.connection)
        check_format(self.connection.call("HGET", keys.CLUSTER, "format"), older_too=True)
        key_names = [keys.LEADER, keys.LEASE]
        return bool(
            self.connection.script(_ACQUIRE, key_names, self._token, LEASE_MS, self._identity)
        )

    def renew(self, about: Mapping[str, object] | None = None) -> None:
        """Extend the lease, and publish the figures in `about` for nodes and clients."""
        figures = (_put(keys.CLUSTER, *each) for each in (about or {}).items())
        self._write([("SET", keys.LEASE, self._token, "PX", LEASE_MS), *figures])

    def release(self) -> None:
        self._write([("DEL", keys.LEASE), ("DEL", keys.LEADER)], in_step=False)

    def settings_in_force(self, configured: Settings, policies: Collection[str]) -> Settings:
        """An admin's choice of policy holds until the configured one is changed."""
        self._configured_policy = configured.policy
        if stored := self.connection.call("HGET", keys.CLUSTER, "chosen_policy"):
            chosen, instead_of = msgspec.json.decode(stored)
            if instead_of == configured.policy and chosen in policies:
                return replace(configured, policy=chosen)
            forget = [("HDEL", keys.CLUSTER, "chosen_policy"), ("DEL", keys.WEIGHTS)]
            self._write(forget, in_step=False)
        return configured

    def load(self, settings: Settings, machine: str, model: str | None) -> Records:
        """Read all the scheduler's records, and publish the settings in force."""
        about = ("settings", msgspec.json.encode(settings.public), "version", mlsched.__version__)
        more = ("machine", machine, "model", model or "", "policy_error", "")
        self._write([("HSET", keys.CLUSTER, *about, *more)], in_step=False)
        self.renew()
        migrations.upgrade(self.connection)
        if self.connection.call("HEXISTS", keys.CLUSTER, "restored"):
            self._write([*self._outdate(), ("HDEL", keys.CLUSTER, "restored")])
        families, counters = self.connection.atomically(
            [("HGETALL", keys.FAMILIES), ("HGETALL", keys.COUNTERS)]
        )
        by_user = {
            u: msgspec.json.decode(raw, type=JobCounter) for u, raw in as_dict(counters).items()
        }
        # Above the numbers of the jobs that were stored without a `slurm_id`.
        highest = min(max((counter.highest for counter in by_user.values()), default=0), 10**9)
        if highest > (given := int(self.connection.call("GET", keys.SLURM_ID) or 0)):
            self._write([("INCRBY", keys.SLURM_ID, highest - given)], in_step=False)
        public = records.overview(self.connection)
        jobs = list(private.whole_unfinished_jobs(self.connection))
        self._unfinished = {job.id for job in jobs}
        if jobs and not self.connection.call("EXISTS", keys.SLURM_IDS):
            self._write(list(_index_commands(jobs)), in_step=False)
        if not self.connection.call("HEXISTS", keys.CLUSTER, "summarised"):
            first = (_put(keys.SUMMARIES, job.id, summarise(job)) for job in jobs)
            self._write([*first, ("HSET", keys.CLUSTER, "summarised", 1)], in_step=False)
        self._retention.reset(jobs, as_dict(counters))
        known = {
            name: msgspec.json.decode(raw, type=Family) for name, raw in as_dict(families).items()
        }
        arrays = {ids.array_of(job.id) for job in jobs if job.spec.element}
        return Records(
            jobs=jobs,
            nodes=list(public.nodes.values()),
            waits=public.waits,
            families=curves.with_traces(self.connection, known),
            counters=by_user,
            roster=public.roster,
            arrays=curves.fill_arrays(
                self.connection, records.array_records(self.connection, arrays)
            ),
            fair_shares=public.fair_shares,
        )

    def _outdate(self) -> Iterator[Command]:
        """The commands that mark nodes as down and tasks as started, after a restore."""
        for name, node in records.overview(self.connection).nodes.items():
            node.state = NodeState.DOWN
            yield _put(keys.NODES, name, node)
            # A task may have started since. A node with no trace of it must not start it again.
            for key, task in NodeStore(self.connection, name).desired_state().wanted.items():
                yield _put(keys.assigned(name), key, replace(task, started=True))

    def commit(
        self, changes: Changes, consumed: Batch, messages: Iterable[tuple[str, str]] = ()
    ) -> None:
        """Store the changes, remove the consumed events, and send Celery's `messages`, at once."""
        commands = [*self._record_commands(changes), *_consume_commands(consumed, changes)]
        commands += (("LPUSH", queue, message) for queue, message in messages)
        if commands:
            self._write(commands)

    def write_aside(self, command: Command) -> None:
        """Write a controller's record outside the commits, from any thread, if still leader."""
        if not self.connection.script(_WRITE_ASIDE, [keys.LEADER], self._token, *command):
            raise Unreachable("another scheduler has taken over")

    def show_policy_error(self, message: str | None) -> None:
        self._write([("HSET", keys.CLUSTER, "policy_error", message or "")])

    def tidy(self, settings: Settings) -> bool:
        """Delete some of the data that is past its retention. Returns whether there may be more."""
        if commands := self._retention.overdue(settings) or curves.move_out(self.connection):
            self._write(commands)
        self._retention.drop_unused_blobs(settings, f"{self._token}:{self._commits}")
        return bool(commands)

    def _write(self, commands: Sequence[Command], in_step: bool = True) -> None:
        flat = [word for command in commands for word in (len(command), *command)]
        expected, self._commits = self._commits if in_step else "", self._commits + 1
        answer = self.connection.script(
            _COMMIT, [keys.LEADER], self._token, expected, self._commits, *flat
        )
        if answer == b"replaced":
            raise NotLeader
        if answer != b"done":
            raise Unreachable("the store does not hold the last commit")

    def _record_commands(self, changes: Changes) -> Iterator[Command]:
        yield from _index_commands(j for j in changes.jobs.values() if j.id not in self._unfinished)
        for job in changes.jobs.values():
            yield from self._job_commands(job)
        for name, array in changes.arrays.items():
            yield from curves.write_array(name, array)
            if array.finished_at is not None:
                yield ("SREM", keys.cancels(ids.owner(name)), name)
        yield from use.add(use.total(changes.charges) | use.saved(changes.savings))
        yield from use.add(changes.measured)
        yield from map(webhooks.enter, changes.webhooks)
        yield from (webhooks.enter_idle(*notice) for notice in changes.idle_notices)
        if changes.fair_shares:
            yield _put(keys.CLUSTER, "standings", changes.fair_shares)
        for name, node in changes.nodes.items():
            yield _put(keys.NODES, name, node)
            if node is None:
                yield ("DEL", keys.node_queue(name))
        for (name, task), assignment in changes.assignments.items():
            yield _put(keys.assigned(name), task, assignment)
        for job_class, wait in changes.waits.items():
            yield _put(keys.WAITS, job_class, wait)
        for name, family in changes.families.items():
            yield from curves.write_family(name, family)
        if settings := changes.settings:
            yield _put(keys.CLUSTER, "settings", settings.public)
            yield _put(keys.CLUSTER, "chosen_policy", [settings.policy, self._configured_policy])
            yield ("HSET", keys.CLUSTER, "model", changes.model or "")
            yield ("HINCRBY", keys.CLUSTER, "policy_choices", 1)
            yield ("SET", keys.WEIGHTS, changes.weights)
        for user, counter in changes.counters.items():
            yield _put(keys.COUNTERS, user, counter)

    def _job_commands(self, job: Job) -> Iterator[Command]:
        yield from curves.write(replace(job, spec=private.restore(job.spec, None)))
        yield _put(keys.SUMMARIES, job.id, summarise(job) if job.finished_at is None else None)
        if job.finished_at is None:
            if job.id in self._unfinished:
                return
            self._unfinished.add(job.id)
            yield ("HSET", keys.PRIVATE, job.id, private.encode(job.spec))
            if job.spec.tree:  # so that its owner can fetch the code meanwhile
                yield ("HSET", keys.finished_private(job.user), job.id, private.encode(job.spec))
            yield ("SADD", keys.UNFINISHED, job.id)
            yield ("ZREM", keys.FINISHED, job.id)  # if it is requeued after its end
        else:
            self._unfinished.discard(job.id)
            yield ("HDEL", keys.PRIVATE, job.id)
            if job.reason is not Reason.REJECTED:
                yield ("HSET", keys.finished_private(job.user), job.id, private.encode(job.spec))
            yield ("SREM", keys.UNFINISHED, job.id)
            yield ("ZADD", keys.FINISHED, job.finished_at, job.id)
            yield ("SREM", keys.cancels(job.user), job.id)
        yield from self._retention.note(job)


def _index_commands(jobs: Iterable[Job]) -> Iterator[Command]:
    numbers = {ids.array_of(job.id): job.slurm_ids[0] for job in jobs if job.slurm_ids}
    return (("ZADD", keys.SLURM_IDS, number, name) for name, number in numbers.items())


def _put(key: str, name: str, record: object) -> Command:
    if record is None:
        return ("HDEL", key, name)
    return ("HSET", key, name, msgspec.json.encode(record))


def _consume_commands(batch: Batch, changes: Changes) -> Iterator[Command]:
    for stream, last in batch.positions.items():
        yield ("XTRIM", stream, "MINID", last)
        yield ("XDEL", stream, last)
    for event, sender, _ in batch.envelopes:
        # A cancel that changed nothing came too late, or twice. No node needs to see it.
        if isinstance(event, events.CancelRequested) and not (
            event.job in changes.jobs or event.job in changes.arrays
        ):
            yield ("SREM", keys.cancels(sender), event.job)
    for (node, token), answer in batch.answers.items():
        yield ("SET", keys.answer(node, token), msgspec.json.encode(answer), "EX", _ANSWER_SECONDS)
    if batch.set_aside:
        yield ("LPUSH", keys.SET_ASIDE, *batch.set_aside[-_SET_ASIDE_KEPT:])
        yield ("LTRIM", keys.SET_ASIDE, 0, _SET_ASIDE_KEPT - 1)
