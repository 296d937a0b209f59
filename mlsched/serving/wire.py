"""Messages between a gateway and its engines: a small header, and then the arrays' raw bytes."""

import math
import socket
import struct
from collections.abc import Sequence
from ssl import SSLSocket

import msgspec
import numpy as np
from msgspec import Struct

from mlsched.serving.deployment import Hosted
from mlsched.serving.latency import Profile
from mlsched.serving.signature import DATATYPES, DTYPES, Array, Signature, raw

#: The length of what follows, and of the header within that.
PREFIX = struct.Struct("<QQ")
_ALIGNMENT = 16


class Loaded(Struct, tag=True, frozen=True):
    """The model is loaded. Its example inputs follow."""

    signature: Signature
    profile: Profile


class Born(Struct, tag=True, frozen=True):
    pid: int


class Joining(Struct, tag=True, frozen=True):
    """A plan's replica asks to be admitted. The model's example inputs follow."""

    hosted: Hosted
    loaded: Loaded
    pid: int


class Run(Struct, tag=True, frozen=True):
    """Run a batch. Its inputs follow."""


class Done(Struct, tag=True, frozen=True):
    """The batch has run. Its outputs follow."""

    cpu_seconds: float


class Failed(Struct, tag=True, frozen=True):
    message: str
    #: False if the engine is at fault, and the input may be sound.
    by_input: bool = True


Message = Loaded | Born | Joining | Run | Done | Failed
_decode = msgspec.msgpack.Decoder(tuple[Message, list[tuple[str, tuple[int, ...]]]]).decode


def pack(message: Message, arrays: Sequence[Array] = ()) -> list[bytes | memoryview]:
    header = msgspec.msgpack.encode((message, [(DATATYPES[a.dtype], a.shape) for a in arrays]))
    parts: list[bytes | memoryview] = [header]
    length = len(header)
    for array in arrays:
        if padding := -length % _ALIGNMENT:
            parts.append(bytes(padding))
        parts.append(raw(array))
        length += padding + array.nbytes
    parts[0] = PREFIX.pack(length, len(header)) + header
    return parts


def unpack(data: bytes | memoryview, header_length: int) -> tuple[Message, list[Array]]:
    message, layouts = _decode(data[:header_length])
    arrays, offset = [], header_length
    for datatype, shape in layouts:
        offset += -offset % _ALIGNMENT
        array = np.frombuffer(data, DTYPES[datatype], math.prod(shape), offset)
        arrays.append(array.reshape(shape))
        offset += array.nbytes
    return message, arrays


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


def receive(link: socket.socket) -> tuple[Message, list[Array]]:
    length, header_length = PREFIX.unpack(read_exactly(link, PREFIX.size))
    return unpack(read_exactly(link, length), header_length)
