"""The eight models on 40 simulated cores, tuned against the static setting.

The costs are measured live on this machine. The GPU is DeepRecSys's GTX 1080 Ti: its speed-ups
over a core at sizes 1, 64 and 1,024, read from the authors' chart, are applied to those costs.
"""

import statistics
import sys

import numpy as np
from harness import cluster
from services import SIZES, TARGETS_MS, served

from mlsched.serving.batcher import Setting
from mlsched.serving.latency import Profile
from mlsched.serving.tuning.search import RUNS, Search
from mlsched.serving.tuning.simulation import FREE, Costs, SimulatedServer

CORES, SCALE = 40, 1.0
GPU_SPEEDUPS = {
    "dlrm-rmc1": (0.4, 1.0, 1.1),
    "dlrm-rmc2": (0.4, 1.2, 1.2),
    "dlrm-rmc3": (0.7, 2.4, 3.1),
    "ncf": (0.25, 0.95, 2.9),
    "wnd": (0.5, 1.6, 4.6),
    "mt-wnd": (0.4, 1.4, 4.0),
    "din": (0.25, 0.5, 1.35),
    "dien": (0.4, 0.8, 2.0),
}


def on_gpu(name: str, core: Profile) -> Profile:
    speedups = np.interp(np.log2(core.sizes), (0, 6, 10), GPU_SPEEDUPS[name])
    return Profile(core.sizes, tuple((core.seconds / speedups).tolist()))


def tuned(name: str, costs: Costs) -> tuple[Setting, float, float]:
    """The best setting, its throughput and that of the static one, on fresh arrivals."""
    machine = SimulatedServer(costs, TARGETS_MS[name] / 1000, CORES, 1 if costs.accelerator else 0)
    search = Search(rig := machine.rig(SIZES, 1024))
    best = search.best(rig.static)
    search.race(list({best, rig.static}), 3 * RUNS)
    return best, search.measured[best].rate, search.measured[rig.static].rate


def main() -> None:
    gains: dict[str, list[float]] = {}
    with cluster():
        for name in sys.argv[1:] or TARGETS_MS:
            with served(name, SCALE) as service:
                costs = service.measure_costs(SIZES)._replace(generator=FREE)
            print(f"{name}: a median query takes {1000 * costs.engine.at(164):.1f} ms on a core")
            alone = Costs(costs.engine, jitter=costs.jitter)
            for label, variant in {
                "engines alone": alone,
                "with a GPU": alone._replace(accelerator=on_gpu(name, costs.engine)),
                "behind one gateway": costs,
            }.items():
                best, rate, static = tuned(name, variant)
                gains.setdefault(label, []).append(rate / static)
                print(
                    f"  {label}: static {static:.0f}/s, {best} {rate:.0f}/s, {rate / static:.2f}x"
                )
    for label, found in gains.items():
        print(f"{label}: geometric mean {statistics.geometric_mean(found):.2f}x")


if __name__ == "__main__":
    main()
