"""Giving command lines to the real parser, without carrying them out."""

import re
import shlex
from contextlib import suppress
from itertools import dropwhile, groupby
from pathlib import PurePath
from unittest.mock import patch

from mlsched.cli.main import _dispatch
from mlsched.cli.parser import Parser
from mlsched.local.config import parse_overrides
from mlsched.spec.options import OPTIONS, parse_options
from tests.docs.pages import commands


class _Parsed(Exception):
    pass


def invocations(script):
    """The arguments of each `mlsched` in shell commands."""
    for command in commands(script):
        command = re.sub(r'"(?=\$\()|(?<=\))"', "", command.replace("\\\n", ""))
        words = shlex.shlex(command, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for _, part in groupby(words, key=lambda word: word in ("&&", "|", ";", "(", ")")):
            program, *arguments = [*dropwhile(re.compile(r"\w+=").match, part)] or [""]
            if PurePath(program).name == "mlsched":
                yield arguments


def parse(arguments):
    """Raises `BadInput` for an unknown command, option or setting, or a bad value."""
    read = Parser.read

    def read_and_stop(parser, **options):
        given = {k: v for k, v in vars(read(parser, **options)).items() if v is not None}
        parse_overrides(given.get("set", ()))
        if "words" in given:  # `submit` and `run` check their values afterwards
            parse_options({name: given[name] for name in given.keys() & OPTIONS})
        raise _Parsed

    with patch.object(Parser, "read", read_and_stop), suppress(_Parsed):
        _dispatch(arguments)
