"""The generated reference pages say what the code declares."""

from docs.generate import pages


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text() != text]
    assert not stale, "run `make docs`"
