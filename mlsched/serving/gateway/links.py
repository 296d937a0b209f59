"""A gateway's connection to one engine."""

import asyncio
from contextlib import suppress
from typing import NamedTuple, get_args

import msgspec
import structlog

from mlsched.serving import wire
from mlsched.serving.gateway.dispatch import Dispatcher, Engine
from mlsched.serving.signature import Array

log = structlog.get_logger()

BUFFER_BYTES = 4 << 20
_MESSAGES = {kind.__name__: kind for kind in get_args(wire.Message)}


class EngineLink(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self) -> tuple[wire.Message, list[Array]]:
        try:
            prefix = await self.reader.readexactly(wire.PREFIX.size)
            length, header_length = wire.PREFIX.unpack(prefix)
            data = memoryview(await self.reader.readexactly(length))
        except EOFError:
            raise ConnectionResetError from None
        kind, fields, arrays = wire.unpack(data, header_length)
        return msgspec.convert(fields, _MESSAGES[kind]), arrays


async def attend(link: EngineLink, engine: Engine, dispatcher: Dispatcher) -> None:
    """Pass on an engine's replies until it has gone. Its unfinished batch is then requeued."""
    log.info("engine started", pid=engine.pid, core=engine.core)
    dispatcher.add(engine)
    with suppress(OSError):
        while True:
            dispatcher.hear(engine, *await link.receive())
    link.writer.close()
    dispatcher.lose(engine)
    # Only the device's job knows whether a replica was meant to stop.
    log.info(
        "engine left" if engine.is_retiring or engine.planned else "engine died", pid=engine.pid
    )
