"""Links lead to files and headings that exist, and every page can be reached."""

import os
import re
from collections import Counter
from pathlib import PurePath

import pytest

from tests.docs.pages import PAGES, ROOT, prose


def links(page):
    """Each link within the repository, as its path from the root and its anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield os.path.normpath(PurePath(page).parent / path) if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.M):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not (ROOT / path).exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


@pytest.mark.parametrize("page", PAGES[1:])
def test_a_page_is_linked_from_the_readme_and_a_topic_from_its_chapter(page):
    chapter = f"{PurePath(page).parent}.md"
    for source in ("README.md", *[chapter] * (chapter != "docs.md")):
        assert page in dict(links(source)), source
