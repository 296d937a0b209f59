"""A task's folder on its node: all that passes between the node and the task's supervisor."""

import fcntl
import json
import os
import select
import termios
from contextlib import suppress
from typing import Any

FORMAT = 1
#: The command that precedes a stop, and carries its terms if it is an early stop.
EARLY_ORDER = "early-order"
#: The command that suspends or resumes the task.
SUSPENSION_ORDER = "suspension-order"
#: The command that gives a persistent task the cores that it has now.
CORES = "cores"
#: The commands that change the time limit, send signals, and attach a further client.
TIME_LIMIT, SIGNALS, ATTACH = "time-limit", "signals", "attach"


class TaskFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.key = os.path.basename(path)
        self.snapshot = f"{path}/snapshot.zip"
        #: Created exactly once, and synced to disk before the command starts.
        self.claimed = f"{path}/claimed.json"
        self.started = f"{path}/started.json"
        self.result = f"{path}/result.json"
        #: What the supervisor has learned of the task, and the orders that it has carried out.
        self.notes = f"{path}/notes.json"
        #: A pipe for the node's requests to stop.
        self.commands = f"{path}/commands"


def _write(descriptor: int, content: dict[str, Any]) -> None:
    data = json.dumps({"format": FORMAT, **content}).encode()
    while data:
        data = data[os.write(descriptor, data) :]


def write_json(path: str, content: dict[str, Any], durable: bool = False) -> None:
    """Replace a file in one step, readable by this account alone."""
    descriptor = os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        _write(descriptor, content)
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
    os.replace(path + ".new", path)


def claim(folder: TaskFolder, content: dict[str, Any]) -> bool:
    """Claim the task durably, so that it starts only once. False if it was claimed before."""
    try:
        descriptor = os.open(folder.claimed, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    except FileExistsError:
        return False
    try:
        _write(descriptor, content)
        os.fsync(descriptor)
    except OSError:
        os.unlink(folder.claimed)
        raise
    finally:
        os.close(descriptor)
    return True


def read_bytes(path: str) -> bytes:
    """Read a file with half the system calls that `open` makes."""
    descriptor, parts = os.open(path, os.O_RDONLY), []
    try:
        while part := os.read(descriptor, 65536):
            parts.append(part)
    finally:
        os.close(descriptor)
    return b"".join(parts)


def read_json(path: str) -> dict[str, Any] | None:
    """Read a JSON object. None if the file is absent, or was cut short by a loss of power."""
    try:
        return dict(json.loads(read_bytes(path)))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def remove_control(path: str) -> None:
    """Remove a control folder without following anything that the job has put there."""
    with suppress(OSError):
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            for name in os.listdir(folder):
                with suppress(OSError):
                    os.unlink(name, dir_fd=folder)
        finally:
            os.close(folder)
        os.rmdir(path)


def send_line(pipe: str, line: str) -> bool:
    """Write to a named pipe without waiting. False if nobody reads it, or it is full."""
    with suppress(OSError):
        descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        try:
            # A long write may be cut short, unless the pipe is empty and holds all of it.
            if len(data := line.encode() + b"\n") > select.PIPE_BUF:
                if any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))):
                    return False
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, len(data))
            os.write(descriptor, data)
            return True
        finally:
            os.close(descriptor)
    return False


def open_pipe(path: str) -> int:
    """Make a named pipe and open it so that it never reads as ended."""
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def write_control(control_dir: str, name: str, text: str) -> None:
    """Write a control file for the job. The job owns the folder, so no link is followed."""
    draft = f"{control_dir}/.{os.urandom(8).hex()}"
    with suppress(OSError):
        descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY)
        try:
            os.fchmod(descriptor, 0o644)
            with suppress(OSError):  # on a full disk the name alone must do
                os.write(descriptor, text.encode())
        finally:
            os.close(descriptor)
        os.rename(draft, f"{control_dir}/{name}")
