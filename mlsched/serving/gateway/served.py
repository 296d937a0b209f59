"""One model at a gateway: answering its queries, and keeping count of them."""

import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

from mlsched.serving import protocol
from mlsched.serving.batcher import Setting
from mlsched.serving.gateway.bodies import BINARY, Body, Headers, Receive, Response, number
from mlsched.serving.gateway.dispatch import Answer, Dispatcher
from mlsched.serving.protocol import EngineStatus, Refusal, Status
from mlsched.serving.signature import Array

Ask = Callable[[list[Array], Setting | None], Awaitable[Answer]]


def _trial(headers: Headers) -> Setting | None:
    if (given := headers.get(protocol.TRIAL_HEADER)) is None:
        return None
    batch, _, threshold = given.partition(b",")
    return Setting(*(max(1, number(text, protocol.TRIAL_HEADER)) for text in (batch, threshold)))


class Served:
    def __init__(self, name: str, dispatcher: Dispatcher, ask: Ask | None = None) -> None:
        """`ask` runs a query, where that takes more than the dispatcher."""
        self.name, self.dispatcher, self._ask = name, dispatcher, ask or dispatcher.infer
        self.is_built_in = False
        #: The latencies of real queries since they were last collected; infinite if one was shed.
        self.latencies: list[float] = []
        #: Their sizes, as so many of the example's items.
        self.items = 0.0
        self._sizes: deque[int] = deque(maxlen=2000)
        #: Bytes per unit of size in the latest JSON (False) and binary (True) request.
        self._unit_bytes = {False: math.inf, True: math.inf}

    def status(self) -> Status:
        dispatcher, accelerators = self.dispatcher, self.dispatcher.batcher.accelerators
        return Status(
            dispatcher.signature,
            dispatcher.slo_seconds,
            dispatcher.max_size,
            self.is_built_in,
            dispatcher.setting,
            [EngineStatus(engine.pid, engine.core) for engine in dispatcher.engines],
            accelerators.profile if accelerators else None,
            list(self._sizes),
            time.process_time(),
            dispatcher.cpu_seconds,
            dispatcher.contenders,
        )

    def _count(self, seconds: float, size: int) -> None:
        self.latencies.append(seconds)
        self.items += size / self.dispatcher.signature.item_size

    def _count_refusal(self, refusal: Refusal, trial: Setting | None) -> None:
        if refusal.status == 503 and not trial:
            self._count(math.inf, self._sizes[-1] if self._sizes else 1)

    async def run(self, inputs: list[Array], began: float, trial: Setting | None = None) -> Answer:
        try:
            answer = await self._ask(inputs, trial)
        except Refusal as refusal:
            self._count_refusal(refusal, trial)
            raise
        if not trial:
            self._count(time.monotonic() - began, answer.size)
            self._sizes.append(answer.size)
        return answer

    async def _read(self, body: Body, trial: Setting | None) -> protocol.InferRequest:
        dispatcher = self.dispatcher
        # Shedding must cost little, so it is tried on a guess at the size before the body is read.
        guess = int(body.length / self._unit_bytes[body.json_length is not None])
        try:
            dispatcher.queue_for(max(1, min(guess, dispatcher.max_size)), trial)
            content = await body.read()
        except Refusal as refusal:
            self._count_refusal(refusal, trial)
            raise
        signature, max_size = dispatcher.signature, dispatcher.max_size
        return protocol.parse_request(content, body.json_length, signature, max_size)

    async def infer(self, headers: Headers, receive: Receive) -> Response:
        """Answer in the Open Inference Protocol."""
        began, trial = time.monotonic(), _trial(headers)
        with Body(headers, receive) as body:
            request = await self._read(body, trial)
            answer = await self.run(request.inputs, began, trial)
        self._unit_bytes[body.json_length is not None] = (body.length or math.inf) / answer.size
        signature = self.dispatcher.signature
        parts = protocol.format_response(self.name, signature, request, answer.outputs)
        if len(parts) == 1:
            return Response(parts)
        return Response(parts, [BINARY, (protocol.LENGTH_HEADER, b"%d" % len(parts[0]))])
