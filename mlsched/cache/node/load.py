"""A real load on the cache and the memory bus, and what it achieves on an idle machine."""

import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

#: Buffers, as multiples of the cache: one that stays in it, and one that cannot.
CACHED, STREAMED = 0.25, 4.0
_CALIBRATION_SECONDS = 0.3


class Reader:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def rate(self) -> float:
        """The MB/s that the load has read since the previous call."""
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(b"\n")
        if not (answer := self._process.stdout.readline()):
            raise OSError("the cache load has ended")
        return float(answer)


@contextmanager
def reading(cpu: int, mib: float) -> Iterator[Reader]:
    """Run a load on one core. It exits when its input closes, so it never outlives this process."""
    program = str(Path(__file__).with_name("reader.py"))
    command = [sys.executable, "-I", "-S", program, str(cpu), str(max(4096, int(mib * 2**20)))]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        yield Reader(child)


class Calibration(NamedTuple):
    """Idle read rates in MB/s: one core from cache, one from memory, and each cache's cores."""

    cached: float
    streamed: float
    bandwidths: dict[str, int]

    def evicted(self, rate: float) -> float:
        """The share of a buffer that was pushed out of the cache, if it was read at this rate."""
        if self.cached <= 1.2 * self.streamed:
            return 0.0
        return min(
            1.0, max(0.0, (1 / rate - 1 / self.cached) / (1 / self.streamed - 1 / self.cached))
        )


def _rates(buffers: Mapping[int, float]) -> dict[int, float]:
    """Read buffers of these MiB on all these cores at once. Returns each core's best MB/s."""
    with ExitStack() as stack:
        readers = {cpu: stack.enter_context(reading(cpu, mib)) for cpu, mib in buffers.items()}
        tries = []
        for seconds in (_CALIBRATION_SECONDS / 2, _CALIBRATION_SECONDS / 2, 0):
            tries.append({cpu: reader.rate() for cpu, reader in readers.items()})
            time.sleep(seconds)
    return {cpu: max(each[cpu] for each in tries[1:]) for cpu in buffers}


def calibrate(cores: Mapping[int, Sequence[int]], mib: float) -> Calibration:
    """Measure the idle read rates. `cores` is by cache id, and `mib` is the size of one cache."""
    first = next(iter(cores.values()))[0]
    together = _rates({cpu: STREAMED * mib / len(own) for own in cores.values() for cpu in own})
    return Calibration(
        _rates({first: CACHED * mib})[first],
        _rates({first: STREAMED * mib})[first],
        {str(cache): round(sum(together[cpu] for cpu in own)) for cache, own in cores.items()},
    )
