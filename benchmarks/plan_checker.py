"""Whether a plan keeps the rules in docs/serving/packing.md. It shares no planner code."""

import math
from collections import Counter, defaultdict
from typing import Any

from scipy.optimize import brentq

Table = dict[str, Any]
_ROUNDING = 1e-6


def carried(model: Table, device: Table, point: Table, alone: bool) -> float:
    """The requests a second that one such replica counts for."""
    rate, others = model["rate"], 0 if alone else 1 - point["compute"] / 100
    seconds = point["latency_ms"] / 1000 * (1 + device.get("interference", 20) / 100 * others)
    slack = model["slo_ms"] / 1000 - seconds - (point["batch"] - 1) / rate
    if slack < 0:
        return 0.0
    most = point["batch"] / seconds

    def excess(use: float) -> float:
        servers = max(1, rate / use / most)
        waits = use ** (math.sqrt(2 * servers + 2) - 1)
        return float(waits * math.exp(-2 * (rate / use - rate) * slack) - 0.05)

    return float(most * brentq(excess, 1e-9, 1))


def problems(document: Table, plan: Table, serves_all: bool = True) -> list[str]:
    devices = {device["name"]: device for device in document["device"]}
    models = {model["name"]: model for model in document["model"]}
    held = defaultdict(list)
    for replica in plan["replicas"]:
        model, key = models[replica["model"]], (replica["device"], replica["batch"])
        point = next(p for p in model["profile"] if (p["device"], p["batch"]) == key)
        held[replica["device"], replica["index"]].append((model, point))
    found, served = [], dict.fromkeys(models, 0.0)
    for (kind, index), replicas in held.items():
        for resource in "compute", "memory":
            if sum(point[resource] for _, point in replicas) > 100 + _ROUNDING:
                found.append(f"{kind} {index} has too little {resource}")
        for model, point in replicas:
            served[model["name"]] += (
                rate := carried(model, devices[kind], point, len(replicas) == 1)
            )
            if not rate:
                found.append(f"{model['name']} misses its target on {kind} {index}")
    for kind, used in Counter(kind for kind, _ in held).items():
        if used > devices[kind].get("count", math.inf):
            found.append(f"too many of {kind}")
    for name, model in models.items():
        if serves_all and served[name] < model["rate"] * (1 - _ROUNDING):
            found.append(f"{name} is short of its rate")
    goodput = sum(min(model["rate"], served[name]) for name, model in models.items())
    cost = sum(devices[kind]["price"] for kind, _ in held)
    for field, true in ("goodput", goodput), ("cost", cost):
        if not math.isclose(plan[field], true, rel_tol=1e-3):
            found.append(f"its {field} is {true}, and it says {plan[field]}")
    return found
