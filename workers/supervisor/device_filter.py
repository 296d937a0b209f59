"""Closing devices to a cgroup of version 2, which takes a BPF program."""

import ctypes
import errno
import os
import struct
from collections.abc import Sequence

_BPF_SYSCALLS = {"x86_64": 321, "aarch64": 280, "ppc64le": 361, "riscv64": 280}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
#: So that the filters of the cgroups above still apply.
_ALLOW_MULTI = 2
_CHARACTER_DEVICE = 2
_LOAD_WORD, _AND, _SKIP_UNLESS_EQUAL, _SET, _EXIT = 0x61, 0x57, 0x55, 0xB7, 0x95
_libc = ctypes.CDLL(None, use_errno=True)


def _instruction(code: int, target: int, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, target | source << 4, offset, value)


def _program(devices: Sequence[int]) -> bytes:
    """Return 0 for these devices, and 1 for others. Register 1 points to type, major and minor."""
    kind, major, minor = 2, 3, 4
    program = b"".join(
        _instruction(_LOAD_WORD, register, 1, 4 * word)
        for word, register in enumerate((kind, major, minor))
    )
    program += _instruction(_AND, kind, value=0xFFFF)
    for device in devices:
        program += _instruction(_SKIP_UNLESS_EQUAL, kind, offset=4, value=_CHARACTER_DEVICE)
        program += _instruction(_SKIP_UNLESS_EQUAL, major, offset=3, value=os.major(device))
        program += _instruction(_SKIP_UNLESS_EQUAL, minor, offset=2, value=os.minor(device))
        program += _instruction(_SET, 0, value=0) + _instruction(_EXIT, 0)
    return program + _instruction(_SET, 0, value=1) + _instruction(_EXIT, 0)


def _bpf(command: int, attributes: bytes) -> int:
    if (number := _BPF_SYSCALLS.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, "no device filter for this processor")
    if (result := _libc.syscall(number, command, attributes, len(attributes))) < 0:
        raise OSError(ctypes.get_errno(), f"bpf: {os.strerror(ctypes.get_errno())}")
    return int(result)


def attach(cgroup: str, denied_devices: Sequence[int]) -> None:
    program = _program(denied_devices)
    code, licence = map(ctypes.create_string_buffer, (program, b"Apache-2.0"))
    where = ctypes.addressof(code), ctypes.addressof(licence)
    folder = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
    try:
        loaded = _bpf(
            _PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(program) // 8, *where)
        )
        try:
            terms = struct.pack("IIII", folder, loaded, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI)
            _bpf(_PROG_ATTACH, terms)
        finally:
            os.close(loaded)
    finally:
        os.close(folder)
