"""Messages between a gateway and its engines: a JSON header, and then the arrays' raw bytes.

An engine may run in a user's own Python, so this needs only NumPy.
"""

import json
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from ssl import SSLSocket
from typing import Any

import numpy as np

from mlsched.serving.latency import Profile
from mlsched.serving.signature import DATATYPES, Array, Signature, from_raw, raw

#: The length of what follows, and of the header within that.
PREFIX = struct.Struct("<QQ")
_ALIGNMENT = 16
_encode = json.JSONEncoder(default=vars).encode


@dataclass(frozen=True)
class Contender:
    """A backend that was tried: its time for a query, or why it cannot be used."""

    backend: str
    seconds: float | None
    cause: str = ""


@dataclass(frozen=True)
class Loaded:
    """The model is loaded. Its example inputs follow."""

    signature: Signature
    profile: Profile
    #: As JSON, for counting the tokens of queries.
    tokenizer: str = ""
    #: The one in use comes first. None were tried if it is empty.
    contenders: tuple[Contender, ...] = ()


@dataclass(frozen=True)
class Born:
    pid: int


@dataclass(frozen=True)
class Joining:
    """A plan's replica asks to be admitted. The model's example inputs follow."""

    #: The fields of a `Hosted`.
    hosted: dict[str, Any]
    loaded: Loaded
    pid: int


@dataclass(frozen=True)
class Run:
    """Run a batch. Its inputs follow."""


@dataclass(frozen=True)
class Done:
    """The batch has run. Its outputs follow."""

    cpu_seconds: float


@dataclass(frozen=True)
class Failed:
    message: str
    #: False if the engine is at fault, and the input may be sound.
    by_input: bool = True


Message = Loaded | Born | Joining | Run | Done | Failed


def pack(message: Message, arrays: Sequence[Array] = ()) -> list[bytes | memoryview]:
    contents = list(map(raw, arrays))
    layouts = [(DATATYPES[a.dtype], a.shape, len(c)) for a, c in zip(arrays, contents, strict=True)]
    header = _encode((type(message).__name__, message, layouts)).encode()
    parts: list[bytes | memoryview] = [header]
    length = len(header)
    for content in contents:
        if padding := -length % _ALIGNMENT:
            parts.append(bytes(padding))
        parts.append(content)
        length += padding + len(content)
    parts[0] = PREFIX.pack(length, len(header)) + header
    return parts


def unpack(data: memoryview, header_length: int) -> tuple[str, dict[str, Any], list[Array]]:
    """A message's class name and fields, and its arrays."""
    kind, fields, layouts = json.loads(bytes(data[:header_length]))
    arrays, offset = [], header_length
    for datatype, shape, length in layouts:
        offset += -offset % _ALIGNMENT
        arrays.append(from_raw(data[offset : offset + length], datatype, shape))
        offset += length
    return kind, fields, arrays


def send_some(link: socket.socket, parts: list[bytes | memoryview]) -> None:
    """Write once, and remove from `parts` what was sent."""
    sent = link.send(parts[0]) if isinstance(link, SSLSocket) else link.sendmsg(parts[:512])
    while parts and sent >= len(parts[0]):
        sent -= len(parts.pop(0))
    if sent:
        parts[0] = memoryview(parts[0])[sent:]


def send(link: socket.socket, message: Message, arrays: Sequence[Array] = ()) -> None:
    parts = pack(message, arrays)
    while parts:
        send_some(link, parts)


def read_exactly(link: socket.socket, length: int) -> memoryview:
    data, filled = np.empty(length, np.uint8).data, 0
    flags = 0 if isinstance(link, SSLSocket) else socket.MSG_WAITALL
    while filled < length:
        if not (count := link.recv_into(data[filled:], 0, flags)):
            raise ConnectionResetError
        filled += count
    return data


def receive(link: socket.socket) -> list[Array]:
    """The arrays of the gateway's next message, which is all that an engine needs of it."""
    length, header_length = PREFIX.unpack(read_exactly(link, PREFIX.size))
    return unpack(read_exactly(link, length), header_length)[2]
