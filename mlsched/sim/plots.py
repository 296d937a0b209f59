"""The plots of the report, as SVG."""

import io
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator, PercentFormatter

from mlsched.model.wording import duration
from mlsched.sim.results import Result, TimeSeries, percentile

_POINTS = 200
_TIMES = (1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 60 * 86400)
_DASHES = ("-", "--", ":", "-.")


class Plot(NamedTuple):
    title: str
    caption: str
    svg: str


def draw(results: Sequence[Result]) -> Iterator[Plot]:
    summaries = [result.summary() for result in results]

    def plot(title: str, caption: str, paint: Callable[[Axes], None]) -> Plot:
        return Plot(title, caption, _svg(title, paint))

    yield plot(
        "Completion time (JCT)",
        "The share of jobs that were done within each time. Higher is better.",
        lambda axes: _shares(axes, results, lambda result: [job.jct for job in result.jobs]),
    )
    yield plot(
        "Waiting",
        "The share of jobs that spent no longer than this in the queue.",
        lambda axes: _shares(axes, results, lambda result: [job.wait for job in result.jobs]),
    )
    yield plot(
        "Utilisation over time",
        "The share of the GPUs that jobs held; of the cores, if no job takes a GPU.",
        lambda axes: _over_time(axes, results, lambda result: result.use, is_share=True),
    )
    yield plot(
        "Queue over time",
        "How many jobs were waiting.",
        lambda axes: _over_time(axes, results, lambda result: result.queue, is_share=False),
    )
    for key, title, caption, form, lacks in (
        ("deadline_ratio", "Deadlines met", "The share of jobs on time.", "{:.1%}", "deadlines"),
        (
            "accuracy_ratio",
            "Accuracy met",
            "The share of jobs that were accurate enough by their deadline.",
            "{:.1%}",
            "required accuracies",
        ),
        ("bandwidth_gb", "Traffic", "Gigabytes between nodes.", "{:,.0f}", "traffic between nodes"),
        (
            "decision_ms",
            "Decision time",
            "Real milliseconds for a round, on average.",
            "{:.2f}",
            "",
        ),
    ):
        figures = [summary[key] for summary in summaries]
        if None in figures or (key == "bandwidth_gb" and not any(figures)):
            yield Plot(title, f"These jobs have no {lacks}.", "")
        else:
            yield plot(title, caption, partial(_bars, results=results, figures=figures, form=form))


def _svg(name: str, paint: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9}):
        figure = Figure(figsize=(6.4, 3.3), layout="constrained")
        paint(axes := figure.subplots())
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(text := io.StringIO(), format="svg")
    svg = text.getvalue()
    # Inside HTML it needs no prologue, namespaces or metadata, and these are its only URLs.
    svg = re.sub(
        r'<metadata>.*?</metadata>| xmlns(:\w+)?="[^"]*"', "", svg[svg.index("<svg") :], flags=re.S
    )
    return svg.replace("'DejaVu Sans'", "system-ui").replace(
        "<svg", f'<svg role="img" aria-label="{name}"', 1
    )


def _labels(results: Sequence[Result]) -> list[str]:
    if len({result.policy for result in results}) == len(results):
        return [result.policy for result in results]
    return [f"{result.policy}, {result.placement}" for result in results]


def _lines(
    axes: Axes, results: Sequence[Result], lines: list[tuple[list[float], list[float]]]
) -> None:
    for index, (label, (xs, ys)) in enumerate(zip(_labels(results), lines, strict=True)):
        dashes = _DASHES[index // 10 % len(_DASHES)]
        axes.plot(
            xs, ys, dashes, color=f"C{index % 10}", label=label, linewidth=1.3, zorder=99 - index
        )
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _shares(axes: Axes, results: Sequence[Result], times: Callable[[Result], list[float]]) -> None:
    shares = [step / _POINTS for step in range(_POINTS + 1)]
    ordered = [sorted(times(result)) for result in results]
    _lines(axes, results, [([percentile(each, s) for s in shares], shares) for each in ordered])
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.set_xlim(
        min(each[0] for each in ordered) * 0.9, max(each[-1] for each in ordered) * 1.1 + 1
    )
    low, high = axes.get_xlim()
    ticks = [tick for tick in (0, *_TIMES) if low <= tick <= high]
    axes.xaxis.set_major_locator(FixedLocator(ticks if len(ticks) > 1 else [low, high]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _means(series: TimeSeries, edges: list[float]) -> list[float]:
    """The series' mean between each pair of adjacent edges."""
    areas = [0.0]
    for (begin, end), value in zip(pairwise(series.times), series.values, strict=False):
        areas.append(areas[-1] + (end - begin) * value)

    def area(until: float) -> float:
        last = bisect_right(series.times, until) - 1
        return areas[last] + (until - series.times[last]) * series.values[last] if last >= 0 else 0

    return [(area(end) - area(begin)) / (end - begin) for begin, end in pairwise(edges)]


def _over_time(
    axes: Axes, results: Sequence[Result], series: Callable[[Result], TimeSeries], is_share: bool
) -> None:
    begin = min(job.submitted_at for job in results[0].jobs)
    span = max(1.0, *(result.jobs[-1].finished_at - begin for result in results))
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit = next((name for name, seconds in units.items() if span > 3 * seconds), "seconds")
    edges = [begin + span * step / _POINTS for step in range(_POINTS + 1)]
    middles = [((a + b) / 2 - begin) / units.get(unit, 1) for a, b in pairwise(edges)]
    _lines(axes, results, [(middles, _means(series(result), edges)) for result in results])
    axes.set_xlabel(f"{unit} from the first arrival")
    axes.set_ylim(0, 1.03 if is_share else max(1, axes.get_ylim()[1]))
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _bars(axes: Axes, results: Sequence[Result], figures: list[float], form: str) -> None:
    colours = [f"C{index % 10}" for index in range(len(results))]
    bars = axes.barh(_labels(results), figures, color=colours, height=0.65)
    axes.bar_label(bars, [form.format(figure) for figure in figures], padding=3)
    axes.set_xlim(0, 1.18 * max(figures) or 1)
    axes.set_ylim(max(len(results), 4) - 0.5, -0.5)
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)
