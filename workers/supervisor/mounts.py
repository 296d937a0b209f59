"""The system calls for mounts, which Python 3.11 lacks."""

import ctypes
import os

_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_NEW_NAMESPACE, _DETACH = 0x20000, 2
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = [*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_void_p]


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def path_of(descriptor: int) -> str:
    """A path for an open file, which nobody can redirect with a link."""
    return f"/proc/self/fd/{descriptor}"


def bind(source: str, target: str) -> None:
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, _BIND | _RECURSIVE, None))


def stop_propagation(path: str) -> None:
    """Keep changes to these mounts from reaching their originals. The other way still works."""
    _check(_libc.mount(None, os.fsencode(path), None, _SLAVE | _RECURSIVE, None))


def enter_own_namespace() -> None:
    """Give the calling thread mounts of its own."""
    _check(_libc.unshare(_NEW_NAMESPACE))
    stop_propagation("/")


def open_namespace() -> int:
    return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)


def return_to(namespace: int) -> None:
    _check(_libc.setns(namespace, _NEW_NAMESPACE))


def detach(path: str) -> None:
    _check(_libc.umount2(os.fsencode(path), _DETACH))
