"""A cluster that lasts for one command."""

import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mlsched.local import control
from mlsched.local.home import Home
from mlsched.local.shutdown import shut_down
from mlsched.local.up_options import UpOptions


@contextmanager
def throw_away_cluster(options: UpOptions, say: Callable[[str], None]) -> Iterator[str]:
    """Give the cluster's URL. Its jobs are cancelled afterwards, even on a signal."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="mlsched-demo-") as folder:
        home = Home(Path(folder))
        manager = control.start(home, options, say, to_files=True, detach=False)
        try:
            yield (home.read("running") or {})["url"]
        finally:
            shut_down(home, cancel=True, say=say)
            if manager:
                manager.wait()
