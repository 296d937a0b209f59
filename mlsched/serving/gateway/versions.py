"""Replacing a service's model without failing a query, and going back from a bad one.

A new version loads beside the old, and must answer recent queries before it gets real ones. The old
one then stays for the service's cool-down. It answers any query that the new one fails, and takes
over again if it can.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

import numpy as np
import structlog
from msgspec.structs import replace

from mlsched.errors import MlschedError
from mlsched.serving.batcher import Setting
from mlsched.serving.catalogue import parse_source
from mlsched.serving.gateway import memory
from mlsched.serving.gateway.dispatch import Answer
from mlsched.serving.gateway.pool import Pool
from mlsched.serving.gateway.served import Served
from mlsched.serving.protocol import Refusal
from mlsched.serving.service import Release, ReleaseDetails, ServiceConfig
from mlsched.serving.signature import BYTES, ROUNDING, Array, Signature, is_within

log = structlog.get_logger()

#: How many recent queries are kept to try a new version on, and the most that one may hold.
_KEPT, _KEPT_SIZE, _KEPT_BYTES = 32, 256, 1 << 20


def _interface(signature: Signature) -> str:
    inputs = (f"{each.name} {each.datatype} {list(each.shape)}" for each in signature.inputs)
    outputs = (f"{each.name} {each.datatype}" for each in signature.outputs)
    return f"takes {', '.join(inputs)} and gives {', '.join(outputs)}"


async def _outcome(pool: Pool, inputs: list[Array]) -> Answer | Refusal:
    try:
        return await pool.dispatcher.infer(inputs, None)
    except Refusal as refusal:
        return refusal.with_traceback(None)


def _fault(outcome: Answer | Refusal) -> str:
    """What is wrong with an outcome. An overload is not the model's fault."""
    if isinstance(outcome, Refusal):
        return "" if outcome.status == 503 else str(outcome)
    numbers = (array for array in outcome.outputs if array.dtype.kind == "f")
    return "" if all(np.isfinite(each).all() for each in numbers) else "it gave NaN or infinity"


def _is_sound(outcome: Answer | Refusal) -> bool:
    return isinstance(outcome, Answer) and not _fault(outcome)


def _bytes(array: Array) -> int:
    return sum(map(len, array.flat)) if array.dtype == BYTES else array.nbytes


def _difference(old: Answer | Refusal, new: Answer | Refusal, tolerance: float) -> str:
    """How an outcome fails to agree with the old version's."""
    if isinstance(old, Refusal) or isinstance(new, Refusal):
        return "it was too busy to compare them"
    agrees = all(is_within(*pair, tolerance) for pair in zip(old.outputs, new.outputs, strict=True))
    return "" if agrees else f"its outputs differ by more than {tolerance:g}"


class Versions:
    def __init__(self, config: ServiceConfig, first: Pool, tasks: asyncio.TaskGroup) -> None:
        self.current, self._tasks, self.details = first, tasks, config.releases
        #: All that have engines: also one that is being tried, or that has been replaced.
        self.pools = [first]
        self.served = Served(config.name, first.dispatcher, self._infer)
        self._previous: Pool | None = None
        self._previous_until = 0.0
        self._wanted = config.releases.last_tried
        self._updating: asyncio.Task[None] | None = None
        self._cores: Sequence[int] = ()
        self._recent: deque[list[Array]] = deque(maxlen=_KEPT)
        self._switch_to(first)

    def follow(self, config: ServiceConfig, cores: Sequence[int]) -> None:
        """Start on a new update, and keep each version's engines on these cores."""
        self._cores, service = cores, config.service
        if service.update and service.update.number > self._wanted:
            self._wanted = service.update.number
            if self._updating:
                self._updating.cancel()
            update = self._update(service.update, service.cool_down_seconds)
            self._updating = self._tasks.create_task(update)
        if time.monotonic() > self._previous_until:
            self._previous = None
        is_updating = bool(self._updating and not self._updating.done())
        for pool in list(self.pools):
            pool.dispatcher.is_crowded = is_updating
            if is_updating or pool.dispatcher.under_way or pool in (self.current, self._previous):
                pool.use(cores)
            else:
                self.pools.remove(pool)
                pool.close()

    async def _update(self, release: Release, cool_down_seconds: float) -> None:
        log.info("loading a new version", model=release.model)
        try:
            if release.must_agree and await asyncio.to_thread(memory.is_too_tight_for_a_copy):
                raise MlschedError("there is too little memory to load it a second time")
            self.pools.append(new := await Pool.start(release, self._tasks, gives_way=True))
            new.dispatcher.is_crowded = True
            new.use(self._cores)
            await self._try_out(new)
        except MlschedError as error:
            self._give_up(release, str(error))
            return
        self._previous, self._previous_until = self.current, time.monotonic() + cool_down_seconds
        self._switch_to(new)
        self.details = replace(self.details, in_force=new.release)
        log.info("the new version answers", model=release.model)

    async def _try_out(self, new: Pool) -> None:
        old = self.current
        before, after = (_interface(pool.dispatcher.signature) for pool in (old, new))
        if before != after:
            raise MlschedError(f"it {after}, but callers expect one that {before}")
        if new.dispatcher.batcher.accelerators is None and old.dispatcher.batcher.accelerators:
            raise MlschedError("it cannot be loaded on the GPU beside the old version")
        # Outputs are compared after their post-processing here, which can magnify rounding.
        tolerance = max(10 * ROUNDING, *(pool.release.service.tolerance for pool in (old, new)))
        for inputs in [old.dispatcher.example, *self._recent]:
            fault = _fault(outcome := await _outcome(new, inputs))
            if not (fault or new.release.must_agree):
                continue
            usual = await _outcome(old, inputs)
            if _is_sound(usual) and (fault := fault or _difference(usual, outcome, tolerance)):
                raise MlschedError(f"on a query that the old version answers, {fault}")

    async def _infer(self, inputs: list[Array], trial: Setting | None) -> Answer:
        new, old = self.current, self._previous
        if trial or not old:
            outcome: Answer | Refusal = await new.dispatcher.infer(inputs, trial)
        elif (fault := _fault(outcome := await self._beside(old, new, inputs))) and _is_sound(
            second := await _outcome(old, inputs)
        ):
            outcome = second
            self._roll_back(new, old, f"on a query that the old version answers, {fault}")
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.status, str(outcome))
        if not trial and outcome.size <= _KEPT_SIZE and sum(map(_bytes, inputs)) <= _KEPT_BYTES:
            self._recent.append(inputs)
        return outcome

    async def _beside(self, old: Pool, new: Pool, inputs: list[Array]) -> Answer | Refusal:
        """Ask the new version, and keep the old one's engines until it has answered."""
        old.dispatcher.under_way += 1
        try:
            return await _outcome(new, inputs)
        finally:
            old.dispatcher.under_way -= 1

    def _roll_back(self, new: Pool, old: Pool, cause: str) -> None:
        if self.current is new:
            self._previous = None
            self._switch_to(old)
            self._give_up(new.release, cause)

    def _switch_to(self, pool: Pool) -> None:
        self.current, self.served.dispatcher = pool, pool.dispatcher
        self.served.is_built_in = parse_source(pool.release.model).kind == "built-in"

    def _give_up(self, release: Release, cause: str) -> None:
        log.warning("the old version stays", refused=release.model, cause=cause)
        in_force = self.current.release if self.current.release.number else None
        self.details = ReleaseDetails(in_force, release.number, cause[:1000])
