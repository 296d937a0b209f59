"""A gateway's connection to an engine."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import structlog

from mlsched.serving import wire
from mlsched.serving.gateway.dispatch import Dispatcher, Engine
from mlsched.serving.signature import Array

log = structlog.get_logger()

BUFFER_BYTES = 4 << 20


class EngineLink(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self) -> tuple[wire.Message, list[Array]]:
        try:
            prefix = await self.reader.readexactly(wire.PREFIX.size)
            length, header_length = wire.PREFIX.unpack(prefix)
            return wire.unpack(await self.reader.readexactly(length), header_length)
        except EOFError:
            raise ConnectionResetError from None


async def attend(link: EngineLink, engine: Engine, dispatcher: Dispatcher) -> None:
    """Until the engine has gone. A batch that it held runs again on another."""
    log.info("engine started", pid=engine.pid, core=engine.core)
    dispatcher.add(engine)
    with suppress(OSError):
        while True:
            dispatcher.hear(engine, *await link.receive())
    link.writer.close()
    dispatcher.lose(engine)
    # Only its host knows whether a replica was meant to go.
    log.info(
        "engine left" if engine.is_retiring or engine.planned else "engine died", pid=engine.pid
    )
