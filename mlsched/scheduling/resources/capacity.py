"""The nodes that take jobs, grouped by what they have free.

Finding a node takes time in proportion to the number of groups, not of nodes. A copy is cheap, and
bookings made in it do not change the original.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

from mlsched.model import ids
from mlsched.model.job import Allocation
from mlsched.model.node import NodeSpec
from mlsched.model.shares import Amount
from mlsched.scheduling.resources.accounts import gpu_weight, memory_excess
from mlsched.scheduling.resources.fit import accepts, access_key
from mlsched.scheduling.resources.gpu_types import GpuTypes, survey
from mlsched.scheduling.resources.node_info import NodeInfo

#: Whether a node is overloaded, its idle GPUs, and its free cores.
Group = tuple[bool, int, int]


class _Kinds:
    """Classifies nodes that differ only in their names and devices. Computed lazily."""

    def __init__(self, node_infos: list[NodeInfo]) -> None:
        self._node_infos = node_infos.copy()

    @cached_property
    def access_kinds(self) -> list[NodeInfo]:
        """One node for each distinct rule of which users it admits."""
        return list(
            {access_key(one.node.spec, one.roster): one for one in self._node_infos}.values()
        )

    @cached_property
    def booked_for(self) -> list[str]:
        """The users for whom some node is booked."""
        return sorted({b.user for one in self._node_infos for b in one.node.bookings if b.user})

    @cached_property
    def sizes(self) -> list[NodeSpec]:
        """One node for each different pair of cores and memory."""
        specs = (one.node.spec for one in self._node_infos)
        return list({(len(spec.cpus), spec.mem_mib): spec for spec in specs}.values())

    @cached_property
    def with_gpu_type(self) -> Counter[str]:
        """The nodes that have each type of GPU, as the bits of their indices."""
        found = Counter[str]()
        for index, one in enumerate(self._node_infos):
            found.update(dict.fromkeys(one.node.spec.gpu_types, 1 << index))
        return found

    @cached_property
    def numbers(self) -> list[int]:
        numbers: dict[object, int] = {}
        kinds = (
            (
                access_key(s, one.roster),
                len(s.cpus),
                s.gpu_types,
                s.slices,
                s.mem_mib,
                s.revision,
                one.node.bookings,
                *s.labels.items(),
            )
            for one in self._node_infos
            for s in (one.node.spec,)
        )
        return [numbers.setdefault(kind, len(numbers)) for kind in kinds]


class Capacity:
    __slots__ = (
        "_among",
        "_group_of",
        "_idle_of",
        "_index",
        "_kinds",
        "_members",
        "_node_infos",
        "_own",
        "allowances",
        "free_cores",
        "gpu_types",
        "idle_by_type",
        "idle_gpus",
        "total",
    )

    def __init__(self, node_infos: Iterable[NodeInfo], gpu_types: GpuTypes | None = None) -> None:
        """`gpu_types` are those of the whole cluster, if some of its nodes are left out here."""
        self._node_infos = sorted(node_infos, key=lambda node_info: node_info.name)
        self._index = {node_info.name: index for index, node_info in enumerate(self._node_infos)}
        self._group_of: list[Group] = [(False, 0, 0)] * len(self._node_infos)
        self._kinds = _Kinds(self._node_infos)
        #: Each group's nodes, as the bits of their indices. Nodes without a free core are in none.
        self._members: dict[Group, int] = {}
        #: The indices of the node infos that no copy shares, and that may be changed in place.
        self._own: set[int] = set()
        self.idle_gpus = self.free_cores = 0
        #: What each user who has a quota may still book.
        self.allowances: dict[str, Amount] = {}
        specs = [node_info.node.spec for node_info in self._node_infos]
        #: The total GPUs and cores.
        self.total = (sum(len(s.gpus) for s in specs), sum(len(s.cpus) for s in specs))
        self.gpu_types = survey(specs) if gpu_types is None else gpu_types
        #: Only if there are several types: the idle GPUs of each, and their types on each node.
        self.idle_by_type = dict.fromkeys(self.gpu_types, 0)
        self._idle_of: dict[int, list[str]] = {}
        #: The nodes that `nodes` may give, as bits.
        self._among = -1
        for index in range(len(self._node_infos)):
            self._regroup(index)

    def __len__(self) -> int:
        return len(self._node_infos)

    def __iter__(self) -> Iterator[NodeInfo]:
        return iter(self._node_infos)

    def __contains__(self, node: str) -> bool:
        return node in self._index

    def __getitem__(self, node: str) -> NodeInfo:
        return self._node_infos[self._index[node]]

    def copy(self) -> "Capacity":
        other = object.__new__(Capacity)
        other._node_infos, other._index = self._node_infos.copy(), self._index
        other._group_of, other._members = self._group_of.copy(), self._members.copy()
        other.idle_gpus, other.free_cores = self.idle_gpus, self.free_cores
        other.total, other.allowances = self.total, self.allowances.copy()
        other._kinds, other._among, other.gpu_types = self._kinds, self._among, self.gpu_types
        other.idle_by_type, other._idle_of = self.idle_by_type.copy(), self._idle_of.copy()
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
                self._count(key, self._node_infos[index].allocations[key], 1)
            self._writable(index).release(key)
            self._regroup(index)

    def _count(self, key: str, allocation: Allocation, sign: int) -> None:
        job, _, task = ids.split_task_key(key)
        if left := self.allowances.get(user := ids.owner(job)):
            if not allocation.cpu_slots:  # a suspended task counts against no quota
                return
            node = self[allocation.node].node.spec
            cores = len(allocation.cpu_slots) + memory_excess(
                allocation.resumes_as or allocation, node
            )
            amount = Amount(gpu_weight(allocation, node, self.gpu_types), cores, task == 0)
            self.allowances[user] = left.plus(amount, sign)

    @property
    def mean_gpu_weight(self) -> float:
        kinds = self.gpu_types.values()
        return (
            sum(k.cards * k.weight for k in kinds) / sum(k.cards for k in kinds) if kinds else 1.0
        )

    @contextmanager
    def narrowed_to(self, gpu_type: str | None) -> Iterator[None]:
        """Meanwhile, `nodes` skips those without this type of GPU, which only saves time."""
        self._among = -1 if gpu_type is None else self._kinds.with_gpu_type[gpu_type]
        try:
            yield
        finally:
            self._among = -1

    def cores_for_memory(self, mem_mib: int) -> int:
        """The fewest cores that this memory counts as, on any of the nodes."""
        return min((spec.cores_for_memory(mem_mib) for spec in self._kinds.sizes), default=0)

    def refresh(self, node: str) -> None:
        """Regroup a node whose `NodeInfo` was changed directly."""
        self._regroup(self._index[node])

    def groups(self, gpus: int, cores: int) -> list[Group]:
        """The groups with at least this much free: the fullest first, and overloaded ones last."""
        return sorted([g for g in self._members if g[1] >= gpus and g[2] >= cores])

    def nodes(self, groups: Iterable[Group]) -> Iterator[NodeInfo]:
        """The nodes of these groups, group by group and by name within each."""
        for group in groups:
            yield from self._listed(self._members[group] & self._among)

    def with_gpu_type(self, name: str) -> Iterator[NodeInfo]:
        return self._listed(self._kinds.with_gpu_type[name])

    def _listed(self, members: int) -> Iterator[NodeInfo]:
        while members:
            lowest = members & -members
            members ^= lowest
            yield self._node_infos[lowest.bit_length() - 1]

    def emptiest(self) -> Iterator[NodeInfo]:
        """All nodes as they are now, from the most idle GPUs down, and then the most free cores."""
        still = self.copy()
        yield from still.nodes(sorted(still._members, key=lambda g: (g[0], -g[1], -g[2])))
        yield from (
            one for one, g in zip(still._node_infos, still._group_of, strict=True) if g[2] <= 0
        )

    def access(self, user: str) -> tuple[bool, ...]:
        """A key that is equal for users whom the same nodes admit. All true means every node."""
        admitted = (accepts(one.node.spec, user, one.roster) for one in self._kinds.access_kinds)
        return (*admitted, *(user == other for other in self._kinds.booked_for))

    def alike(self, gpus: int, cores: int) -> tuple[list[tuple[NodeInfo, int]], list[NodeInfo]]:
        """The nodes that lack this much, as one example per kind with a count; and the rest."""
        lacks = {g: 1 if g[1] < gpus else 2 * (g[2] < cores) for g in set(self._group_of)}
        keys = list(zip(self._kinds.numbers, map(lacks.__getitem__, self._group_of), strict=True))
        examples = dict(zip(keys, self._node_infos, strict=True))
        short = [(examples[key], count) for key, count in Counter(keys).items() if key[1]]
        return short, list(self.nodes(self.groups(gpus, cores)))

    def _writable(self, index: int) -> NodeInfo:
        if index not in self._own:
            self._node_infos[index] = self._node_infos[index].copy()
            self._own.add(index)
        return self._node_infos[index]

    def _regroup(self, index: int) -> None:
        node_info, members = self._node_infos[index], self._members
        gpus, cores = node_info.spare()
        old, new = self._group_of[index], (bool(node_info.node.reading.contended), gpus, cores)
        self._group_of[index] = new
        self.idle_gpus += gpus - old[1]
        self.free_cores += cores - old[2]
        if len(self.gpu_types) > 1:
            for name in self._idle_of.get(index, ()):
                self.idle_by_type[name] -= 1
            types = node_info.node.spec.gpu_types
            self._idle_of[index] = [types[slot] for slot in node_info.idle_gpu_slots()]
            for name in self._idle_of[index]:
                self.idle_by_type[name] += 1
        if old[2] > 0 and (rest := members.pop(old) ^ 1 << index):
            members[old] = rest
        if cores > 0:
            members[new] = members.get(new, 0) | 1 << index
