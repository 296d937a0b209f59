"""A launcher's children on this machine: their scripts, signals, output and statuses."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

#: Runs another role of this package.
PROGRAM = [sys.executable, "-I", "-S", os.path.dirname(os.path.abspath(__file__))]


class Terminated(Exception):
    pass


def raise_on_sigterm() -> None:
    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise Terminated

    signal.signal(signal.SIGTERM, stop)


def spawn(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, **options)
    except FileNotFoundError:
        raise FileNotFoundError(f"command not found: {command[0]}") from None


def status_of(process: subprocess.Popen[bytes]) -> int:
    """Wait for the process, and return its status as a shell would: 128 + N for signal N."""
    return status if (status := process.wait()) >= 0 else 128 - status


def write_file(path: str, text: str, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))
