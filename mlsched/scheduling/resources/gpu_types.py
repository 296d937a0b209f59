"""The types of GPU that a cluster has, and what each counts as in shares, quotas and usage."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mlsched.model import cards
from mlsched.model.node import NodeSpec
from mlsched.model.settings import GpuWeights
from mlsched.model.spec import JobSpec

#: Cards are of one size unless their memory differs by about this ratio.
LARGER = 1.1


class GpuType(NamedTuple):
    name: str
    cards: int
    #: The most that one node has.
    per_node: int
    #: 0 if unknown.
    mem_mib: int
    power: float
    weight: float
    #: The names by which a request may ask for it.
    aliases: frozenset[str]

    def suits(self, spec: JobSpec) -> bool:
        if spec.on_gpu_type not in (None, self.name) or 0 < self.mem_mib < spec.card_mib:
            return False
        wanted = spec.gpu_types
        return not wanted or any(cards.matches(w, name) for w in wanted for name in self.aliases)


#: By name: the smallest cards first, and among those of one size the fastest.
GpuTypes = dict[str, GpuType]


def survey(nodes: Iterable[NodeSpec], weights: GpuWeights = None) -> GpuTypes:
    """A card weighs its power against the commonest card's, unless `weights` names it."""
    found: GpuTypes = {}
    for node in nodes:
        for name, count in Counter(node.gpu_types).items():
            gpu = node.gpus[node.gpu_types.index(name)]
            power = cards.look_up(name, gpu.mem_mib, gpu.capability).power
            old = found.get(name) or GpuType(name, 0, 0, 0, power, 1.0, frozenset())
            found[name] = old._replace(
                cards=old.cards + count,
                per_node=max(old.per_node, count),
                mem_mib=max(old.mem_mib, gpu.mem_mib),
                aliases=old.aliases.union(node.gpu_aliases(name)),
            )
    unit = max(((each.cards, each.power) for each in found.values()), default=(0, 1.0))[1]

    def weighed(kind: GpuType) -> GpuType:
        named = (
            w for text, w in weights or () if any(cards.matches(text, n) for n in kind.aliases)
        )
        return kind._replace(weight=next(named, max(0.01, round(kind.power / unit, 2))))

    ordered = sorted(found.values(), key=lambda k: (size_class(k), -k.power, -k.cards, k.name))
    return {kind.name: weighed(kind) for kind in ordered}


def size_class(kind: GpuType) -> int:
    """Equal for cards with about as much memory."""
    gib = kind.mem_mib / 1024 or cards.look_up(kind.name).gib or 16
    return round(2 * math.log2(gib))


def allowed(spec: JobSpec, gpu_types: GpuTypes) -> list[GpuType]:
    return [kind for kind in gpu_types.values() if kind.suits(spec)]


def least_weight(spec: JobSpec, gpu_types: GpuTypes) -> float:
    """The least that each of the job's GPUs can count as."""
    return min((kind.weight for kind in allowed(spec, gpu_types)), default=1.0)
