"""The manual's examples work. tests/slow/test_manual.py runs the heavy ones."""

import re

import pytest

from mlsched import BadInput
from tests.docs.pages import PAGES, ROOT, blocks, commands, prose
from tests.docs.parsing import invocations, parse
from tests.docs.reader import Reader
from tests.docs.steps import Example, Shell
from tests.docs.walks import NOT_RUN, WALKS

EXAMPLES = [step for walk in WALKS for step in walk.steps if isinstance(step, Example)]


@pytest.mark.parametrize("walk", [w for w in WALKS if not w.heavy], ids=lambda walk: walk.name)
def test_the_light_examples_run(walk, make_cluster, tmp_path):
    walk.take(Reader(make_cluster, tmp_path, walk.hardware, heavy=False))


def test_every_block_is_run_or_has_a_reason_not_to_be():
    listed = sorted(str(example.block) for example in EXAMPLES + NOT_RUN)
    present = sorted(str(block) for page in PAGES for block in blocks(page))
    assert listed == present, "tests/docs/walks.py must list each block once"


def test_the_walks_name_nothing_that_their_blocks_lack():
    for example in EXAMPLES:
        lines = commands(example.text)
        for words in (*example.not_run, *example.slow) if isinstance(example, Shell) else ():
            assert any(words in line for line in lines), (str(example.block), words)


@pytest.mark.parametrize("page", PAGES)
def test_every_example_parses(page):
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M)
    for block in blocks(page):
        if block.language == "python":
            compile(block.text, str(block), "exec")
        elif block.language in ("sh", "ini"):
            assert set(re.findall(r"^make (\w+)", block.text, re.M)) <= set(targets)
            for arguments in invocations(block.text):
                parse(arguments)


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_prose_exist_with_their_options(page):
    """They may leave arguments out, and have placeholders for values."""
    spans = re.findall(r"`([^`]+)`", prose(page))
    unknown = []
    for span in (span for span in spans if "mlsched " in span and "COMMAND" not in span):
        for arguments in invocations(re.sub(r"[][\\\n]", " ", span)):
            try:
                parse(arguments)
            except BadInput as error:
                if str(error).startswith("unknown"):
                    unknown.append((span, error))
    assert not unknown


@pytest.mark.parametrize(
    "line",
    [
        "mlsched sumbit -- true",
        "mlsched status && mlsched submit --gpu 1 -- true",
        "mlsched submit \\\n  --stop soon -- true",
        "URL=$(mlsched serve wnd --slo 25)",
        'eval "$(mlsched completion csh)"',
        "MLSCHED_URL=redis://head mlsched node --set colour=red",
        "/opt/bin/mlsched policy train dl2 --fast",
    ],
)
def test_a_wrong_command_line_would_be_noticed(line):
    *_, wrong = invocations(line)
    with pytest.raises(BadInput):
        parse(wrong)
