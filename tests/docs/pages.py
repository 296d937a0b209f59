"""The manual's pages, taken apart into prose and fenced blocks."""

import re
import textwrap
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(p.relative_to(ROOT)) for p in (ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^ *(`{3,}|~{3,}) *(\S*)[^\n]*\n(.*?)^ *\1 *$", re.M | re.S)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def blocks(page):
    text = (ROOT / page).read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))
        for found in _FENCED.finditer(text)
    ]


@cache
def prose(page):
    return _FENCED.sub("", (ROOT / page).read_text())


def commands(script):
    """Each command of a shell block as it is written, with its continuation lines."""
    return [each for each in re.split(r"(?<!\\)\n", script) if each.strip()[:1] not in ("", "#")]
