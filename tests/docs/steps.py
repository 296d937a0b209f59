"""The ways of accounting for a fenced block."""

import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.docs.pages import blocks, commands


@dataclass
class Step:
    _: KW_ONLY
    #: It is left to tests/slow.
    heavy: bool = False
    #: Programs and modules without which the rest of the walk is skipped.
    needs: tuple[str, ...] = ()
    #: It opens ports, so it runs only in a network namespace.
    listens: bool = False

    @property
    def has_heavy_parts(self):
        return self.heavy

    def take(self, reader):
        if self.heavy and not reader.heavy:
            return
        if self.listens:
            reader.need_namespace()
        for name in self.needs:
            if not (shutil.which(name) or find_spec(name)):
                pytest.skip(f"needs {name}")
        self._take(reader)


@dataclass
class Given(Step):
    """A command of the test's own: what a page takes for granted, or a check of the outcome."""

    command: str

    def _take(self, reader):
        reader.shell(self.command)


@dataclass
class Up(Step):
    """The cluster that a page takes for granted."""

    def _take(self, reader):
        reader.shell(f"mlsched up --detach {reader.hardware}")


@dataclass
class Example(Step):
    """The one block of a page that holds the `mark`."""

    page: str
    mark: str
    _: KW_ONLY
    #: For paths, secrets, sizes and targets that depend on the machine, what stands in for them.
    fill: Mapping[str, str] = field(default_factory=dict)

    @property
    def block(self):
        found = [block for block in blocks(self.page) if self.mark in block.text]
        assert len(found) == 1, f"{len(found)} blocks of {self.page} hold {self.mark!r}"
        return found[0]

    @property
    def text(self):
        text = self.block.text
        for placeholder, value in self.fill.items():
            assert placeholder in text, f"{self.block} has no {placeholder!r}"
            text = text.replace(placeholder, value)
        return text


@dataclass(kw_only=True)
class Shell(Example):
    """Its commands must succeed, and so must the jobs that they submit."""

    #: Words of the commands that cannot run here, each with the reason.
    not_run: Mapping[str, str] = field(default_factory=dict)
    #: Words of the commands that are left to tests/slow.
    slow: tuple[str, ...] = ()
    #: A pattern that the output must hold.
    prints: str = ""

    @property
    def has_heavy_parts(self):
        return self.heavy or bool(self.slow)

    def _take(self, reader):
        left_out = [*self.not_run, *(() if reader.heavy else self.slow)]
        text = re.sub(r"^mlsched up\b", rf"\g<0> {reader.hardware}", self.text, flags=re.M)
        lines = [line for line in commands(text) if not any(word in line for word in left_out)]
        down = [lines.pop()] if lines[-1].startswith("mlsched down") else []
        said = reader.shell(*lines)
        reader.settle()
        said += reader.shell(*down)
        assert re.search(self.prints, said, re.S), said


@dataclass(kw_only=True)
class Foreground(Example):
    """A command that runs until it is stopped."""

    #: A command that succeeds once it works.
    probe: str

    def _take(self, reader):
        reader.keep_running(self.text.strip(), self.probe)


@dataclass
class File(Example):
    """It is saved for the steps after it. A fragment gets what it leaves to the reader."""

    name: str
    _: KW_ONLY
    before: str = ""
    #: The part of mlsched that reads such a file.
    read: Callable[[Path], object] | None = None
    #: A command that uses it at once, and a pattern that the output of that must hold.
    use: str = ""
    prints: str = ""

    def _take(self, reader):
        (path := reader.folder / self.name).write_text(f"{self.before}\n{self.text}")
        if self.read:
            self.read(path)
        if self.use:
            said = reader.shell(self.use)
            reader.settle()
            assert re.search(self.prints, said, re.S), said


@dataclass
class Read(Example):
    """No program, but something for a part of mlsched to read."""

    check: Callable[[str], object]

    def _take(self, reader):
        self.check(self.text)


@dataclass
class NotRun(Example):
    reason: str


@dataclass
class Walk:
    """Steps that share a folder and a cluster, in order."""

    name: str
    #: What `mlsched up` declares.
    hardware: str
    steps: list[Step]
    #: All of it is left to tests/slow.
    heavy: bool = False

    @property
    def has_heavy_parts(self):
        return self.heavy or any(step.has_heavy_parts for step in self.steps)

    def take(self, reader):
        for step in self.steps:
            step.take(reader)
