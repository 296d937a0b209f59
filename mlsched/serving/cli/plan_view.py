"""A plan as a table and as a picture."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from mlsched.api.display import printable
from mlsched.cli.terminal import print_table, say, shorten
from mlsched.serving.packing import PackingPlan, Shortfall

MOST_DRAWN = 40


def describe(short: Shortfall) -> str:
    fate = (
        f"gets {short.served:.4g} of its {short.rate:g} a second"
        if short.served
        else "is not served"
    )
    return f"{short.model} {fate}: {short.cause}"


def _totals(cost: float, goodput: float) -> str:
    return f"{cost:.10g} an hour for {round(goodput, 1):.10g} requests a second"


def show(plan: PackingPlan, about: Mapping[str, Any]) -> None:
    header = "DEVICE", "MODEL", "BATCH", "COMPUTE", "MEMORY", "WAIT_MS", "LATENCY_MS", "RATE"
    rows = [
        (
            *(f"{r.device} {r.index}", r.model, r.batch, f"{r.compute:.3g}%", f"{r.memory:.3g}%"),
            *(r.wait_ms, r.latency_ms, round(r.rate, 0 if r.rate > 100 else 2)),
        )
        for r in plan.replicas
    ]
    print_table(header, rows)
    print()
    kinds = Counter(kind for kind, _ in plan.by_device())
    used = ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no device"
    lines = [("plan", f"{_totals(plan.cost, plan.goodput)}, on {used}")]
    lines += [(k.replace("_", " "), _totals(**v)) for k, v in about.get("baselines", {}).items()]
    print_table(None, lines + [(key, about[key]) for key in ("id", "url") if key in about])


def _label(text: str, width: int = 30) -> str:
    return shorten(printable(text), width)


def draw(file: BinaryIO, path: Path, plan: PackingPlan) -> None:
    """Draw a row for each device, with its compute on the left and its memory on the right."""
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure

    devices = list(plan.by_device().items())
    if len(devices) > MOST_DRAWN:
        say(f"the picture has the first {MOST_DRAWN} of {len(devices)} devices")
    devices, palette = devices[:MOST_DRAWN], colormaps["Set3"]
    names = dict.fromkeys(replica.model for _, own in devices for replica in own)
    colours = {name: palette(number % palette.N) for number, name in enumerate(names)}
    rows, bars = range(max(1, len(devices))), {}
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(11, 1.5 + 0.4 * len(rows)), layout="constrained")
        for axes, part in zip(
            figure.subplots(1, 2, sharey=True), ("compute", "memory"), strict=True
        ):
            axes.barh(rows, 100, color="0.95")
            for row, (_, replicas) in enumerate(devices):
                left = 0.0
                for name, width in ((each.model, getattr(each, part)) for each in replicas):
                    bars[name] = axes.barh(
                        row, width, left=left, color=colours[name], ec="0.4", lw=0.5
                    )
                    if width >= 1.6 * min(6, len(name)):
                        text = _label(name, int(width / 1.5))
                        axes.text(left + width / 2, row, text, ha="center", va="center")
                    left += width
            axes.set_yticks(range(len(devices)), [_label(f"{k} {n}") for (k, n), _ in devices])
            axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5), xlabel=f"{part}, %")
            axes.spines[["top", "right"]].set_visible(False)
        if 0 < len(bars) <= palette.N:
            figure.legend(bars.values(), map(_label, bars), loc="outside lower center", ncols=6)
        figure.suptitle(_totals(plan.cost, plan.goodput))
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
