"""Giving each job its own cache ways through resctrl, and restoring the original masks.

Only the ways of the default group are divided. Jobs get adjacent runs from the bottom, and the
default group keeps the top, where devices write. Jobs join their groups by core, not by process.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from operator import and_
from pathlib import Path
from typing import NamedTuple

from mlsched.cache.node.resctrl import DEFAULT_GROUP, Resctrl, Schemata
from mlsched.local.home import write_private
from mlsched.model.cache import share_out

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
_PREFIX = "mlsched-"


class Partition(NamedTuple):
    cpus: frozenset[int]
    #: By cache id.
    ways: Mapping[int, int]
    #: Set while the job is being profiled, so that it gets no spare ways.
    exact: bool = False


class Area(NamedTuple):
    """The ways of one cache that may be divided."""

    offset: int
    ways: int
    kept: int


def _run(offset: int, ways: int) -> int:
    return (1 << ways) - 1 << offset


class Partitions:
    def __init__(self, resctrl: Resctrl, owner: str, record: Path) -> None:
        """`record` is the file that keeps the default group's masks while that is narrowed."""
        self.resctrl, self._prefix, self._record = resctrl, f"{_PREFIX}{owner}-", record

    def _recorded(self) -> Schemata | None:
        saved = json.loads(self._record.read_bytes()) if self._record.exists() else None
        if not saved or saved["boot"] != BOOT_ID:  # a reboot has put everything back
            return None
        return {name: {int(c): m for c, m in masks.items()} for name, masks in saved["was"].items()}

    def areas(self) -> dict[int, Area]:
        """The longest run of ways in the default group's original mask, by cache id."""
        was, found = self._recorded() or self.resctrl.schemata(DEFAULT_GROUP), {}
        for cache in next(iter(was.values())):
            mask = reduce(and_, (masks[cache] for masks in was.values()))
            bits = f"{mask:b}"[::-1]
            run = max(bits.split("0"), key=len)
            offset, kept = bits.index(run), self.resctrl.min_ways
            while (
                kept < len(run) - 1 and self.resctrl.shareable >> offset + len(run) - kept - 1 & 1
            ):
                kept += 1
            found[cache] = Area(offset, len(run), min(kept, len(run)))
        return found

    def capacity(self) -> int:
        """How many jobs can have a resctrl group, given the groups of other programs."""
        return self.resctrl.limit - sum(
            not group.startswith(self._prefix) for group in self.resctrl.groups()
        )

    def bytes_moved(self, name: str) -> int | None:
        return self.resctrl.bytes_moved(self._prefix + name)

    def apply(self, wanted: Mapping[str, Partition], others_run: bool = True) -> str | None:
        """Make these the only partitions. Returns the reason if some could not be made."""
        try:
            with self.resctrl.files.locked():
                return self._apply({self._prefix + n: p for n, p in wanted.items()}, others_run)
        except BlockingIOError:
            return "another program has locked resctrl"
        except OSError as error:
            return self.resctrl.explain(error)

    def _apply(self, wanted: dict[str, Partition], others_run: bool) -> str | None:
        resctrl, problem = self.resctrl, None
        groups = resctrl.groups()
        if any(g.startswith(_PREFIX) and not g.startswith(self._prefix) for g in groups):
            wanted, problem = {}, "another mlsched node partitions this cache"
        for group in groups:
            if group.startswith(self._prefix) and group not in wanted:
                resctrl.files.remove(group)
        areas, made = self.areas(), dict[str, Partition]()
        for group, partition in wanted.items():
            try:
                self._check_capacity(partition, made, areas)
                if group not in groups:
                    resctrl.files.make(group)
                made[group] = partition
            except OSError as error:
                problem = resctrl.explain(error) if error.errno else str(error)
                with suppress(FileNotFoundError):
                    resctrl.files.remove(group)
        was = self._recorded()
        if made:
            self._narrow(made, areas, was, others_run or len(made) < len(wanted))
            return self._move_cpus(made) or problem
        if was:
            resctrl.set_schemata(DEFAULT_GROUP, was)
        self._record.unlink(missing_ok=True)
        return problem

    def _check_capacity(
        self, partition: Partition, made: dict[str, Partition], areas: dict[int, Area]
    ) -> None:
        if len(made) >= self.capacity():
            raise OSError("resctrl has no class left")
        for cache, ways in partition.ways.items():
            area = areas.get(cache, Area(0, 0, 0))
            taken = sum(other.ways.get(cache, 0) for other in made.values())
            is_whole = partition.exact and not taken and ways == area.ways
            if ways < self.resctrl.min_ways or (
                ways + taken > area.ways - area.kept and not is_whole
            ):
                raise OSError(f"cache {cache} has no room for {ways} ways")

    def _narrow(
        self,
        made: dict[str, Partition],
        areas: dict[int, Area],
        was: Schemata | None,
        others_run: bool,
    ) -> None:
        resctrl = self.resctrl
        if was is None:
            was = resctrl.schemata(DEFAULT_GROUP)
            write_private(self._record, json.dumps({"boot": BOOT_ID, "was": was}))
        masks = {group: resctrl.uniform({}) for group in (*made, DEFAULT_GROUP)}
        for cache, area in areas.items():
            here = {g: p for g, p in made.items() if cache in p.ways}
            runs = _lay_out(area, here, cache, others_run)
            for group, schemata in masks.items():
                for name in schemata:
                    common = runs.get(DEFAULT_GROUP) or was[name][cache]
                    schemata[name][cache] = runs.get(group, common)
        for group, schemata in masks.items():
            resctrl.set_schemata(group, schemata)

    def _move_cpus(self, made: dict[str, Partition]) -> str | None:
        """Assign cores to groups, except those that another program's group would lose."""
        free = set[int]().union(*map(self.resctrl.cpus, (*made, DEFAULT_GROUP)))
        for group, partition in made.items():
            self.resctrl.set_cpus(group, free & partition.cpus)
        if all(partition.cpus <= free for partition in made.values()):
            return None
        return "some cores are in another program's resctrl group"


def _lay_out(
    area: Area, here: dict[str, Partition], cache: int, others_run: bool
) -> dict[str, int]:
    """Each group's mask in one cache, including the default group's if that is narrowed."""
    booked = [partition.ways[cache] for partition in here.values()]
    if not any(partition.exact for partition in here.values()):
        spare_for_default = share_out(area.ways, [*booked, area.kept])[:-1]
        booked = spare_for_default if others_run else share_out(area.ways - area.kept, booked)
    masks, offset = {}, area.offset
    for group, ways in zip(here, booked, strict=True):
        masks[group], offset = _run(offset, ways), offset + ways
    if here and (left := area.offset + area.ways - offset):
        masks[DEFAULT_GROUP] = _run(offset, left)
    return masks
