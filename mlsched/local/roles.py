"""How the command line reaches the scheduler and node packages, which load only when needed."""

import gc
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mlsched.model.node import Finding
from mlsched.model.settings import Settings


class NodeOptions(NamedTuple):
    #: None means the name in the node's credential, or else the host's.
    name: str | None
    cpus: int | None
    gpus: int | None
    labels: dict[str, str]
    #: The node's position among those of this machine, from 0, and their number.
    share: tuple[int, int]
    #: Whether the node works out its name and share with other replicas.
    replica: bool


def _load(name: str) -> ModuleType:
    """Import a daemon. All that this makes stays for good, so no collection need look at it."""
    gc.disable()
    module = import_module(name)
    gc.freeze()
    gc.enable()
    return module


def run_scheduler(url: str, settings: Settings, health_file: Path | None) -> None:
    _load("mlsched_beat.main").run(url, settings, health_file)


def run_node(url: str, settings: Settings, options: NodeOptions, health_file: Path | None) -> None:
    _load("mlsched_workers.main").run(url, settings, options, health_file)


def node_findings() -> Iterator[Finding]:
    findings: Callable[[], Iterator[Finding]] = import_module("mlsched_workers.doctor").findings
    return findings()


def gpu_findings(say: Callable[[str], None]) -> list[Finding]:
    return list(import_module("mlsched_workers.gpu_check").findings(say))
