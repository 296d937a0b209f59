"""The learning curve."""

from collections.abc import Sequence
from typing import BinaryIO

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mlsched.learn.episodes import Score
from mlsched.learn.training import CurvePoint


def draw(
    file: BinaryIO, form: str, kind: str, curve: Sequence[CurvePoint], others: dict[str, Score]
) -> None:
    unit, seconds = ("hours", 3600) if curve[0].avg_jct > 7200 else ("minutes", 60)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([p.iteration for p in curve], [p.avg_jct / seconds for p in curve], "o-", label=kind)
    for index, (name, score) in enumerate(others.items(), 1):
        axes.axhline(score.avg_jct / seconds, color=f"C{index}", linestyle="--", label=name)
    axes.set(xlabel="iteration (0 is before reinforcement)", ylabel=f"mean JCT, {unit}")
    axes.set_title("On the validation episodes, simulated")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, format=form, dpi=150)
