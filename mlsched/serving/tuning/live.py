"""A running service, as `tune` and `load` see it."""

import http.client
import time

import msgspec
import numpy as np

from mlsched.errors import MlschedError, NotAllowed
from mlsched.serving import wire
from mlsched.serving.batcher import Setting
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.latency import Profile, doublings
from mlsched.serving.protocol import Status
from mlsched.serving.service import TOKEN_VARIABLE
from mlsched.serving.tuning.generator import Generator
from mlsched.serving.tuning.search import RUNS, Rig
from mlsched.serving.tuning.simulation import Costs
from mlsched.serving.tuning.sizes import RECOMMENDATION, Sizes, parse_sizes
from mlsched.serving.tuning.traffic import Traffic

#: A run is lengthened by up to this factor, until it has this many queries.
_STRETCH, _ENOUGH = 2, 60
_FEWEST_REAL_SIZES = 100
_PROBE_SECONDS, _PROBE_ROUNDS, _JITTER_SECONDS = 0.15, 3, 5.0


class LiveService:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.status = self.read_status()
        content = self._get("example")
        header_length = wire.PREFIX.unpack_from(content)[1]
        self.example = wire.unpack(memoryview(content)[wire.PREFIX.size :], header_length)[2]
        self.generator = Generator(endpoint, self.status.signature, self.example)

    def _get(self, page: str) -> bytes:
        url, name, *_ = self._endpoint
        try:
            status, content = self._endpoint.get(f"/mlsched/{name}/{page}", timeout_seconds=10)
        except (OSError, http.client.HTTPException) as error:
            raise MlschedError(
                f"{name} does not answer at {url} ({error}); loopback is open on its node only"
            ) from None
        if status == 401:
            raise NotAllowed(f"{name} needs its token in {TOKEN_VARIABLE}")
        if status != 200:
            raise MlschedError(f"what answers at {url} is not {name}")
        return content

    def read_status(self) -> Status:
        return msgspec.json.decode(self._get("status"), type=Status)

    def sizes(self, given: str | None) -> tuple[Sizes, str]:
        """The query sizes to generate, and a phrase that says where they come from."""
        status = self.status
        if given is None and len(status.sizes) >= _FEWEST_REAL_SIZES:
            return np.array(status.sizes), f"those of its last {len(status.sizes)} queries"
        if given is None and status.is_built_in:
            sizes = parse_sizes(RECOMMENDATION, 1024)
            return sizes.clip(max=status.max_size), RECOMMENDATION
        if given is None:
            items = status.signature.items(self.example)
            size = min(items * status.signature.item_size, status.max_size)
            return np.array([size]), f"{size}, as in its example"
        return parse_sizes(given, status.max_size), given

    def rig(self, sizes: Sizes, setting_seconds: float) -> Rig:
        status, seconds = self.status, setting_seconds / RUNS
        return Rig(
            self.generator.run,
            lambda rate: min(max(seconds, _ENOUGH / rate), _STRETCH * seconds),
            sizes,
            status.slo_seconds,
            status.max_size,
            status.cores,
            status.signature.splits,
            status.accelerators > 0,
        )

    def _probe(self, size: int, batch: int, count: int) -> list[float]:
        """CPU time for one query in the engines, the gateway and here, with every core busy."""
        before, own = self.read_status(), time.process_time()
        result = self.generator.run(Traffic(None, [size] * count, before.cores), Setting(batch))
        own, after = time.process_time() - own, self.read_status()
        if result.failed or not result.latencies:
            raise MlschedError(f"cannot measure size {size}: {result.error or 'it is overloaded'}")
        engine = after.engine_cpu_seconds - before.engine_cpu_seconds
        gateway = after.gateway_cpu_seconds - before.gateway_cpu_seconds
        return [seconds / len(result.latencies) for seconds in (engine, gateway, own)]

    def _jitter(self, size: int, gap_seconds: float) -> tuple[float, ...]:
        count = max(20, int(_JITTER_SECONDS / gap_seconds))
        evenly = Traffic([index * gap_seconds for index in range(count)], [size] * count)
        latencies = self.generator.run(evenly, Setting(size)).latencies
        return tuple(np.divide(latencies, np.median(latencies)).tolist())

    def measure_costs(self, queries: Sizes) -> Costs:
        """Measure CPU costs. All sizes are timed in turns, so a slow moment spoils none of them."""
        largest = min(max(8, 2 * int(queries.max())), self.status.max_size)
        # Costs jump where a batch outgrows a cache, so the sizes that occur are timed too.
        common = np.percentile(queries, (20, 50, 80, 95), method="lower").tolist()
        sizes = sorted({*doublings(largest), *common})
        cores, usual_size = self.status.cores, int(queries.mean())
        cut = min(8, sizes[-1]) if self.status.signature.splits else 1
        probes = [*((size, size) for size in sizes), (cut, cut), (cut, 1)]
        once = [sum(self._probe(*probe, cores)) for probe in probes]
        counts = [cores * max(2, int(_PROBE_SECONDS / seconds)) for seconds in once]
        rounds = [
            [self._probe(*probe, count) for probe, count in zip(probes, counts, strict=True)]
            for _ in range(_PROBE_ROUNDS)
        ]
        measured = np.median(rounds, axis=0)
        batch_seconds = max(0.0, float(measured[-1, 1] - measured[-2, 1])) / max(1, cut - 1)
        by_size = (measured[:-2] - (0, batch_seconds, 0)).clip(min=0).T.tolist()
        engine, gateway, generator = (Profile(tuple(sizes), tuple(each)) for each in by_size)
        usual = batch_seconds + sum(each.at(usual_size) for each in (engine, gateway, generator))
        jitter = self._jitter(usual_size, 2 * usual)
        return Costs(engine, gateway, batch_seconds, generator, self.status.accelerator, jitter)
