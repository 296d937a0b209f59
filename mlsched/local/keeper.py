"""The entry point of the process manager. SIGTERM stops it, and SIGUSR1 runs it afresh.

On `mlsched restart` a running process manager of any release executes this module by name, which
is how it picks up an upgrade. So the name has to stay.
"""

import os
import signal
import sys
from pathlib import Path
from urllib.parse import urlsplit

from mlsched.errors import MlschedError
from mlsched.local import redis_server
from mlsched.local.home import Home
from mlsched.local.locks import MANAGER_LOCK_VARIABLE
from mlsched.local.process_manager import STOP_SIGNALS, ProcessManager, log
from mlsched.local.up_options import UpOptions


def _socket_for(home: Home, restarting: bool) -> Path:
    """Return the path of Redis's socket. A restart keeps it, as clients are connected to it."""
    earlier = home.read("running") if restarting else None
    return Path(urlsplit(earlier["url"]).path) if earlier else redis_server.socket_path(home)


def main() -> int:
    home = Home.find()
    signals, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
    for number in (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    lock = int(os.environ.pop(MANAGER_LOCK_VARIABLE))
    options = UpOptions.load(home)
    assert options is not None
    socket_path = None if options.url else _socket_for(home, restarting="--again" in sys.argv)
    try:
        if ProcessManager(home, options, "--to-files" in sys.argv, socket_path).run(signals):
            signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGUSR1})
            arguments = [sys.executable, *dict.fromkeys([*sys.orig_argv[1:], "--again"])]
            os.execve(sys.executable, arguments, {**os.environ, MANAGER_LOCK_VARIABLE: str(lock)})
    except (MlschedError, OSError) as error:
        log().error(str(error))
        return 1
    finally:
        home.remove("running")
        if socket_path:
            redis_server.remove_socket_folder(home, socket_path)
    return 0


if __name__ == "__main__":
    sys.exit(main())
