"""Runs the Redis of `docker-compose.yml`, and protects its append-only file as `up` does."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from mlsched.local import append_only


def main(data: Path, command: list[str]) -> int:
    if copy := append_only.drop_zero_tail(data):
        print(f"dropped zeros from the end of the append-only file; it is kept as {copy}")
    server = subprocess.Popen(command, cwd=data)
    signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    while server.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            server.wait(5 if append_only.keep_room(data) else 0.05)
    append_only.give_room_back(data)
    return server.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
