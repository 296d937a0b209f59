"""The nodes that take jobs, grouped by what they have to spare.

Finding a node then costs what the number of different groups makes it cost, however many nodes
there are. A copy is cheap, and bookings made in it leave the original as it was.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

from mlsched.core.access import accepts, door
from mlsched.core.accounts import memory_excess
from mlsched.core.ledger import Ledger
from mlsched.model import ids
from mlsched.model.job import Allocation
from mlsched.model.node import NodeSpec
from mlsched.model.shares import Amount

#: Whether it is overloaded, its idle GPUs, and its free cores.
Group = tuple[bool, int, int]


class _Kinds:
    """Which nodes are the same, but for their names and devices. Worked out if it is needed."""

    def __init__(self, ledgers: list[Ledger]) -> None:
        self._ledgers = ledgers.copy()

    @cached_property
    def doors(self) -> list[Ledger]:
        """One node for each different rule of whose jobs it takes."""
        return list({door(one.node.spec, one.roster): one for one in self._ledgers}.values())

    @cached_property
    def sizes(self) -> list[NodeSpec]:
        """One node for each different pair of cores and memory."""
        specs = (one.node.spec for one in self._ledgers)
        return list({(len(spec.cpus), spec.mem_mib): spec for spec in specs}.values())

    @cached_property
    def numbers(self) -> list[int]:
        numbers: dict[object, int] = {}
        kinds = (
            (door(s, one.roster), len(s.cpus), len(s.gpus), s.slices, s.mem_mib, *s.labels.items())
            for one in self._ledgers
            for s in (one.node.spec,)
        )
        return [numbers.setdefault(kind, len(numbers)) for kind in kinds]


class Room:
    __slots__ = (
        "_group_of",
        "_index",
        "_kinds",
        "_ledgers",
        "_members",
        "_own",
        "allowances",
        "capacity",
        "free_cores",
        "idle_gpus",
    )

    def __init__(self, ledgers: Iterable[Ledger]) -> None:
        self._ledgers = sorted(ledgers, key=lambda ledger: ledger.name)
        self._index = {ledger.name: index for index, ledger in enumerate(self._ledgers)}
        self._group_of: list[Group] = [(False, 0, 0)] * len(self._ledgers)
        self._kinds = _Kinds(self._ledgers)
        #: Each group's nodes, as the bits of their indices. Nodes without a free core are in none.
        self._members: dict[Group, int] = {}
        #: The ledgers that no other room refers to.
        self._own: set[int] = set()
        self.idle_gpus = self.free_cores = 0
        #: What each user who has a quota may still book.
        self.allowances: dict[str, Amount] = {}
        specs = [ledger.node.spec for ledger in self._ledgers]
        #: All its GPUs, and all its cores.
        self.capacity = (sum(len(s.gpus) for s in specs), sum(len(s.cpus) for s in specs))
        for index in range(len(self._ledgers)):
            self._regroup(index)

    def __len__(self) -> int:
        return len(self._ledgers)

    def __iter__(self) -> Iterator[Ledger]:
        return iter(self._ledgers)

    def __contains__(self, node: str) -> bool:
        return node in self._index

    def __getitem__(self, node: str) -> Ledger:
        return self._ledgers[self._index[node]]

    def copy(self) -> "Room":
        other = object.__new__(Room)
        other._ledgers, other._index = self._ledgers.copy(), self._index
        other._group_of, other._members = self._group_of.copy(), self._members.copy()
        other.idle_gpus, other.free_cores = self.idle_gpus, self.free_cores
        other.capacity, other.allowances = self.capacity, self.allowances.copy()
        other._kinds = self._kinds
        other._own, self._own = set(), set()
        return other

    def book(self, key: str, allocation: Allocation) -> None:
        if (index := self._index.get(allocation.node)) is not None:
            self._writable(index).book(key, allocation)
            self._regroup(index)
            if self.allowances:
                self._count(key, allocation, -1)

    def release(self, key: str, node: str) -> None:
        if (index := self._index.get(node)) is not None:
            if self.allowances:
                self._count(key, self._ledgers[index].holdings[key], 1)
            self._writable(index).release(key)
            self._regroup(index)

    def _count(self, key: str, allocation: Allocation, sign: int) -> None:
        job, _, task = ids.split_task_key(key)
        if left := self.allowances.get(user := ids.owner(job)):
            excess = memory_excess(allocation, self[allocation.node].node.spec)
            amount = Amount(
                len(allocation.gpu_slots), len(allocation.cpu_slots) + excess, task == 0
            )
            self.allowances[user] = left.plus(amount, sign)

    def cores_for_memory(self, mem_mib: int) -> int:
        """The fewest cores that this memory counts as, on any of the nodes."""
        return min((spec.cores_for_memory(mem_mib) for spec in self._kinds.sizes), default=0)

    def refresh(self, node: str) -> None:
        """After a change that was made to the node's ledger directly."""
        self._regroup(self._index[node])

    def groups(self, gpus: int, cores: int) -> list[Group]:
        """Those with at least so much to spare: the fullest first, and overloaded ones last."""
        return sorted([g for g in self._members if g[1] >= gpus and g[2] >= cores])

    def nodes(self, groups: Iterable[Group]) -> Iterator[Ledger]:
        """Group by group, and by name within each."""
        for group in groups:
            members = self._members[group]
            while members:
                lowest = members & -members
                members ^= lowest
                yield self._ledgers[lowest.bit_length() - 1]

    def emptiest(self) -> Iterator[Ledger]:
        """All nodes as they are now, from the most idle GPUs down, and then the most free cores."""
        still = self.copy()
        yield from still.nodes(sorted(still._members, key=lambda g: (g[0], -g[1], -g[2])))
        yield from (
            one for one, g in zip(still._ledgers, still._group_of, strict=True) if g[2] <= 0
        )

    def access(self, user: str) -> tuple[bool, ...]:
        """Equal for users whom the same nodes admit, and all true for one whom all do."""
        return tuple(accepts(one.node.spec, user, one.roster) for one in self._kinds.doors)

    def alike(self, gpus: int, cores: int) -> tuple[list[tuple[Ledger, int]], list[Ledger]]:
        """Of the nodes that lack so much, one of each kind with their number; and the others."""
        lacks = {g: 1 if g[1] < gpus else 2 * (g[2] < cores) for g in set(self._group_of)}
        keys = list(zip(self._kinds.numbers, map(lacks.__getitem__, self._group_of), strict=True))
        examples = dict(zip(keys, self._ledgers, strict=True))
        short = [(examples[key], count) for key, count in Counter(keys).items() if key[1]]
        return short, list(self.nodes(self.groups(gpus, cores)))

    def _writable(self, index: int) -> Ledger:
        if index not in self._own:
            self._ledgers[index] = self._ledgers[index].copy()
            self._own.add(index)
        return self._ledgers[index]

    def _regroup(self, index: int) -> None:
        ledger, members = self._ledgers[index], self._members
        gpus, cores = ledger.spare()
        old, new = self._group_of[index], (bool(ledger.node.reading.contended), gpus, cores)
        self._group_of[index] = new
        self.idle_gpus += gpus - old[1]
        self.free_cores += cores - old[2]
        if old[2] > 0 and (rest := members.pop(old) ^ 1 << index):
            members[old] = rest
        if cores > 0:
            members[new] = members.get(new, 0) | 1 << index
