"""Handing batches out to a model's engines, and putting their answers together."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlsched.serving import wire
from mlsched.serving.batcher import Batcher, Piece, Query, Setting, WorkQueue
from mlsched.serving.gateway.tokens import TokenCounter
from mlsched.serving.protocol import Refusal
from mlsched.serving.service import Service
from mlsched.serving.signature import Array

#: A query is taken to be the cause once more engines than this have died while running it.
MOST_CRASHES = 3
_TRIALS_OVER_SECONDS = 2.0
_OVERLOADED = "overloaded: this query could not be answered near its target"


class Answer(NamedTuple):
    outputs: list[Array]
    #: The query's size.
    size: int


@dataclass(slots=True)
class QueuedQuery:
    inputs: list[Array]
    answer: asyncio.Future[list[Array] | Refusal]
    #: The outputs of each finished piece, by its first item.
    parts: dict[int, list[Array]] = field(default_factory=dict)
    #: How many engines have died while running each piece, by its first item.
    crashes: dict[int, int] = field(default_factory=dict)

    def settle(self, answer: list[Array] | Refusal) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)


@dataclass(eq=False)
class Engine:
    writer: asyncio.StreamWriter
    work_queue: WorkQueue[QueuedQuery]
    pid: int
    core: int | None
    #: The batch size of a plan's replica.
    planned: int | None = None
    batch: list[Piece[QueuedQuery]] = field(default_factory=list)
    busy_since: float = 0.0
    is_retiring: bool = False


def _join(parts: list[list[Array]]) -> list[Array]:
    return parts[0] if len(parts) == 1 else [np.concatenate(a) for a in zip(*parts, strict=True)]


class Dispatcher:
    def __init__(self, loaded: wire.Loaded, service: Service, example: list[Array]) -> None:
        self.signature, self.example, self.slo_seconds = (
            loaded.signature,
            example,
            service.slo_seconds,
        )
        self.contenders = loaded.contenders
        self.max_size = service.max_size or self.signature.usual_max_size
        self._tokens = TokenCounter(loaded.tokenizer) if loaded.tokenizer else None
        self.batcher: Batcher[QueuedQuery] = Batcher(
            loaded.profile, service.slo_seconds, self.signature.splits
        )
        self.setting = self.batcher.setting(service.tuning)
        self.engines: list[Engine] = []
        #: For the engines on cores: their latest time on real queries, and all their CPU time.
        self.busy_seconds = self.cpu_seconds = 0.0
        #: Set while another version loads on its cores, when a late answer is better than none.
        self.is_crowded = False
        self.under_way = 0
        self._idle: list[Engine] = []
        self._trials_until = 0.0
        self._heir: Dispatcher | None = None
        self._closed_for = ""

    @property
    def is_in_trials(self) -> bool:
        return time.monotonic() < self._trials_until

    def queue_for(self, size: int, trial: Setting | None) -> WorkQueue[QueuedQuery]:
        now, (batch, threshold) = time.monotonic(), trial or self.setting
        if trial:
            self._trials_until = now + _TRIALS_OVER_SECONDS
        query = Query(size, batch, None, now, bool(trial))
        if work_queue := self.batcher.choose(
            query, threshold, self.is_crowded or self.is_in_trials
        ):
            return work_queue
        raise Refusal(503, _OVERLOADED)

    async def infer(self, inputs: list[Array], trial: Setting | None) -> Answer:
        self.under_way += 1
        try:
            offsets = await self._tokens.offsets(inputs, self.max_size) if self._tokens else ()
            size = offsets[-1] if offsets else self.signature.items(inputs)
            return Answer(await self._run(inputs, size, offsets, trial), size)
        finally:
            self.under_way -= 1

    async def _run(
        self, inputs: list[Array], size: int, offsets: Sequence[int], trial: Setting | None
    ) -> list[Array]:
        if self._heir:
            return await self._heir._run(inputs, size, offsets, trial)
        if self._closed_for:
            raise Refusal(503, self._closed_for)
        work_queue = self.queue_for(size, trial)
        work = QueuedQuery(inputs, asyncio.get_running_loop().create_future())
        batch, kind = (trial or self.setting).batch, tuple(array.shape[1:] for array in inputs)
        work_queue.add(Query(size, batch, work, time.monotonic(), bool(trial), kind, offsets))
        self._feed()
        if isinstance(answer := await work.answer, Refusal):
            raise Refusal(answer.status, str(answer))  # a new one, so no cycle holds the inputs
        return answer

    def add(self, engine: Engine) -> None:
        self.engines.append(engine)
        engine.work_queue.engines += 1
        self._rest(engine)

    def retire(self, engine: Engine) -> None:
        """Disconnect the engine once it has finished its current batch."""
        engine.is_retiring = True
        if engine in self._idle:
            self._idle.remove(engine)
            engine.writer.close()

    def lose(self, engine: Engine) -> None:
        self.engines.remove(engine)
        with suppress(ValueError):
            self._idle.remove(engine)
        engine.work_queue.engines -= 1
        for piece in engine.batch:
            crashes = piece.query.content.crashes
            crashes[piece.start] = crashes.get(piece.start, 0) + 1
            if crashes[piece.start] > MOST_CRASHES:
                piece.query.content.settle(Refusal(500, "this query kills or hangs its engine"))
        if engine.batch:
            engine.work_queue.put_back(engine.batch)
        if engine.work_queue is not self.batcher.cores and not engine.work_queue.engines:
            for query in engine.work_queue.drain():
                self.batcher.cores.add(query)
        self._feed()

    def close(self, heir: "Dispatcher | None", cause: str) -> None:
        """Close a dispatcher that has no engines. Its queries restart at `heir`, or are refused."""
        self._heir, self._closed_for = heir, cause
        for query in self.batcher.cores.drain():
            query.content.parts.clear()
            if heir:
                heir.batcher.cores.add(query)
                heir._feed()
            else:
                query.content.settle(Refusal(503, cause))

    def hear(self, engine: Engine, reply: wire.Message, outputs: list[Array]) -> None:
        batch, engine.batch = engine.batch, []
        if isinstance(reply, wire.Done):
            seconds = time.monotonic() - engine.busy_since
            engine.work_queue.finish(batch, seconds)
            if engine.core is not None:
                self.cpu_seconds += reply.cpu_seconds
                self.busy_seconds += 0 if batch[0].query.is_trial else seconds
        elif len(batch) > 1:
            engine.work_queue.put_back(batch)
        elif isinstance(reply, wire.Failed):
            engine.work_queue.abandon(batch)
            refusal = Refusal(400 if reply.by_input else 500, f"the model raised {reply.message}")
            batch[0].query.content.settle(refusal)
        self._rest(engine)
        if isinstance(reply, wire.Done):
            _deliver(batch, outputs)

    def _rest(self, engine: Engine) -> None:
        if engine.is_retiring:
            engine.writer.close()
        else:
            self._idle.append(engine)
        self._feed()

    def _feed(self) -> None:
        for engine in self._idle[::-1]:  # the last to finish has the warmest cache
            if not engine.writer.is_closing() and (
                batch := _next_batch(engine.work_queue, engine.planned)
            ):
                self._idle.remove(engine)
                engine.batch, engine.busy_since = batch, time.monotonic()
                engine.writer.writelines(wire.pack(wire.Run(), _join(list(map(_inputs, batch)))))


def _next_batch(
    work_queue: WorkQueue[QueuedQuery], planned: int | None
) -> list[Piece[QueuedQuery]]:
    for query in work_queue.expire(time.monotonic()):
        query.content.settle(Refusal(503, _OVERLOADED))
    while (batch := work_queue.take(planned)) and all(
        piece.query.content.answer.done() for piece in batch
    ):
        work_queue.abandon(batch)  # another piece of its query has failed
    return batch


def _inputs(piece: Piece[QueuedQuery]) -> list[Array]:
    inputs, is_whole = piece.query.content.inputs, piece.size == piece.query.size
    return inputs if is_whole else [array[piece.start : piece.stop] for array in inputs]


def _deliver(batch: list[Piece[QueuedQuery]], outputs: list[Array]) -> None:
    offset = 0
    for piece in batch:
        query, work = piece.query, piece.query.content
        start, offset = offset, offset + piece.stop - piece.start
        work.parts[piece.start] = outputs if len(batch) == 1 else [a[start:offset] for a in outputs]
        query.unfinished -= 1
        if not query.unfinished:
            try:
                work.settle(_join([work.parts[start] for start in sorted(work.parts)]))
            except ValueError:
                work.settle(Refusal(500, "the shape of an output depends on the items' values"))
