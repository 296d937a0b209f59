"""Traces and cluster files. The format is told from the columns."""

from collections.abc import Callable, Mapping
from os.path import isfile
from pathlib import Path

from mlsched.errors import BadInput
from mlsched.sim.readers import (
    alibaba,
    clusters,
    gavel,
    history,
    philly,
    pollux,
    sia,
    slurm,
    tiresias,
)
from mlsched.sim.readers.table import Table, fold, head, read_text
from mlsched.sim.trace import Machine, Trace

#: By name: the columns that a format must have, and its reader, which also gets `--profiles`.
FORMATS: dict[str, tuple[tuple[str, ...], Callable[[Table, Path | None], Trace]]] = {
    "history": (history.COLUMNS, history.read),
    "Tiresias": (tiresias.COLUMNS, tiresias.read),
    "Philly": (philly.COLUMNS, philly.read),
    "Pollux": (pollux.COLUMNS, pollux.read),
    "Alibaba": (alibaba.COLUMNS, alibaba.read),
    "Slurm": (slurm.COLUMNS, slurm.read),
}
_CLUSTER_FORMATS: dict[str, tuple[tuple[str, ...], Callable[[Table], list[Machine]]]] = {
    "history": (history.COLUMNS, lambda table: history.read(table, None).machines),
    "Tiresias": (clusters.UNIFORM_COLUMNS, clusters.read_uniform),
    "node list": (clusters.LIST_COLUMNS, clusters.read_list),
    "Sia": (clusters.TYPED_COLUMNS, clusters.read_typed),
}


def read_trace(path: Path, profiles: Path | None = None, cluster: str | None = None) -> Trace:
    """Only Sia's workloads depend on what `--cluster` was."""
    text = read_text(path)
    for columns, read in (*FORMATS.values(), (slurm.RAW_COLUMNS, slurm.read)):
        if table := Table.find(path, text, columns):
            trace = _read_sia(table, profiles, cluster) if read is pollux.read else None
            trace = trace or read(table, profiles)
            break
    else:
        if not (table := gavel.find(path, text)):
            raise _unknown(path, text, {name: each[0] for name, each in FORMATS.items()}, "Gavel")
        trace = gavel.read(table, profiles)
    if not trace.jobs:
        raise BadInput("; ".join([f"{path}: it has no jobs to replay", *trace.notes]))
    return trace


def _read_sia(table: Table, profiles: Path | None, cluster: str | None) -> Trace | None:
    if not sia.has_types(folders := pollux.find_applications(table, profiles)):
        return None
    return sia.read(table, folders, Path(cluster) if cluster and isfile(cluster) else None)


def read_machines(path: Path) -> list[Machine]:
    text = read_text(path)
    for columns, read in _CLUSTER_FORMATS.values():
        if table := Table.find(path, text, columns):
            if not (machines := read(table)):
                raise BadInput(f"{path}: it has no nodes")
            return machines
    raise _unknown(path, text, {name: each[0] for name, each in _CLUSTER_FORMATS.items()})


def _unknown(path: Path, text: str, formats: Mapping[str, tuple[str, ...]], *more: str) -> BadInput:
    """Name the columns that the nearest format misses."""
    if not text.strip():
        return BadInput(f"{path}: it is empty")
    near = [
        (len(missing) / len(columns), line, name, missing)
        for line, _, names in head(text)
        for name, columns in formats.items()
        if (missing := [c for c in columns if fold(c) not in map(fold, names)])
    ]
    share, line, name, missing = min(near, default=(1.0, 0, "", []))
    if share > 0.5:
        return BadInput(f"{path}: not a known format; those are {', '.join([*formats, *more])}")
    hint = f"; make it with: {slurm.COMMAND}" if name == "Slurm" else ""
    return BadInput(f"{path}: line {line}: a {name} file also needs {', '.join(missing)}{hint}")
