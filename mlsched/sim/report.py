"""The report: one HTML page that loads nothing from outside."""

import shlex
from collections.abc import Sequence
from html import escape

from mlsched.sim import comparison, plots
from mlsched.sim.results import Result

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin: 0 }
p { color: #4c5666; margin: .25rem 0 } code { overflow-wrap: anywhere }
.scroll { overflow-x: auto; margin: 1.5rem 0 .5rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .5rem; text-align: right; white-space: nowrap;
  border-bottom: 1px solid #dde1e7 }
th { font-size: .75rem; color: #4c5666 } tr > :nth-child(-n+2) { text-align: left }
main { display: grid; gap: 2rem; margin-top: 2rem;
  grid-template-columns: repeat(auto-fit, minmax(min(30rem, 100%), 1fr)) }
section svg { width: 100%; height: auto }
"""
_LEGEND = (
    "JCT runs from submission to the end. USE is the share of GPU time that jobs held. ON TIME is "
    "the share of deadlines met, and ACCURATE that of required accuracies reached by the deadline. "
    "ROUND is the real time that a decision took; all else is simulated."
)


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def render(
    title: str, arguments: Sequence[str], notes: Sequence[str], results: Sequence[Result]
) -> str:
    header, rows = comparison.table([result.summary() for result in results])
    command = shlex.join(["mlsched", "simulate", *arguments])
    page = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>mlsched: {escape(title)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>Simulated: {escape(title)}</h1><p><code>{escape(command)}</code></p>",
        *(f"<p>{escape(note[0].upper() + note[1:])}.</p>" for note in notes),
        f'<div class="scroll"><table>{_row("th", header)}',
        *(_row("td", row) for row in rows),
        f"</table></div><p>{_LEGEND}</p><main>",
        *(
            f"<section><h2>{escape(plot.title)}</h2><p>{escape(plot.caption)}</p>{plot.svg}</section>"
            for plot in plots.draw(results)
        ),
        "</main></body></html>\n",
    ]
    return "\n".join(page).encode(errors="replace").decode()
