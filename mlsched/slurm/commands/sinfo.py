"""`sinfo`: partitions and nodes. Nodes that look alike in the chosen columns share a row."""

import os
import time
from collections.abc import Callable
from operator import attrgetter

from mlsched.errors import BadInput
from mlsched.model.node import MAIN_PARTITION
from mlsched.slurm import console, hostlist, nodes
from mlsched.slurm.nodes import STATES, Member
from mlsched.slurm.options import Flags, Options, from_variables
from mlsched.slurm.selectors import CLUSTER_NAME
from mlsched.slurm.tables import Field, Table

_FLAGS = Flags(f"""
    {console.COMMON} a/all d/dead e/exact o/format= O/Format= hide R/list-reasons l/long N/Node
    noconvert h/noheader n/nodes= p/partition= r/responding S/sort= t/states= s/summarize
""")
_VARIABLES = {"SINFO_FORMAT": "format", "SINFO_PARTITION": "partition", "SINFO_SORT": "sort"}
_FORMATS = {
    "usual": "%{p}P %.5a %.10l %.6D %.6t %N",
    "long": "%{p}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    "summarize": "%{p}P %.5a %.10l %.16F %N",
    "Node": "%{n}N %.6D %.{p}P %6t",
    "Node long": "%{n}N %.6D %.{p}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    "list-reasons": "%20E %9u %19H %N",
}
_FILTERS = {"drain": {"draining", "drained"}, "alloc": {"allocated", "mixed"}, "all": set(STATES)}
Group = list[Member]


def _each(value: Callable[[Member], object]) -> Callable[[Group], object]:
    return lambda group: value(group[0])


def _fixed(text: object) -> Callable[[Group], object]:
    return lambda _: text


def _once(group: Group) -> list[Member]:
    return list({member.node.spec.name: member for member in group}.values())


def _names(value: Callable[[Member], str]) -> Callable[[Group], object]:
    return lambda group: hostlist.compress(
        sorted(set(map(value, group)), key=hostlist.natural_order)
    )


def _counts(group: Group) -> list[int]:
    """How many nodes are allocated, idle, out of use, and there in all."""
    states = [member.state for member in _once(group)]
    busy, idle = sum(s in ("allocated", "mixed", "draining") for s in states), states.count("idle")
    return [busy, idle, len(states) - busy - idle, len(states)]


def _cpus(group: Group) -> str:
    return "/".join(str(sum(each)) for each in zip(*(m.cpus for m in _once(group)), strict=True))


def _partition(member: Member) -> str:
    return member.partition + "*" * (member.partition == MAIN_PARTITION)


#: These sum over a row's nodes. The others decide which nodes share it.
_SUMS: list[Field[Group]] = [
    Field("N nodelist", "NODELIST", _names(attrgetter("node.spec.name"))),
    Field("D nodes", "NODES", lambda group: _counts(group)[3]),
    Field("A nodeai", "NODES(A/I)", lambda group: "/".join(map(str, _counts(group)[:2]))),
    Field("F nodeaiot", "NODES(A/I/O/T)", lambda group: "/".join(map(str, _counts(group)))),
    Field("C cpusstate", "CPUS(A/I/O/T)", _cpus),
]
FIELDS: list[Field[Group]] = [
    *_SUMS,
    Field("P partition", "PARTITION", _each(_partition)),
    Field("R partitionname", "PARTITION", _each(attrgetter("partition"))),
    Field("n nodehost", "HOSTNAMES", _each(attrgetter("node.spec.name"))),
    Field("o nodeaddr", "NODE_ADDR", _each(lambda m: m.node.spec.address or m.node.spec.host)),
    Field("t statecompact", "STATE", _each(lambda member: STATES[member.state])),
    Field("T statelong statecomplete", "STATE", _each(attrgetter("state"))),
    Field("E reason", "REASON", _each(lambda member: member.reason or "none")),
    Field("c cpus", "CPUS", _each(lambda member: member.cpus[3])),
    Field("O cpusload", "CPU_LOAD", _each(attrgetter("load"))),
    Field("m memory", "MEMORY", _each(attrgetter("node.spec.mem_mib"))),
    Field("e freemem", "FREE_MEM", _each(attrgetter("free_mem_mib"))),
    Field("allocmem", "ALLOCMEM", _each(attrgetter("node.booked.mem_mib"))),
    Field("G gres", "GRES", _each(attrgetter("gres"))),
    Field("gresused", "GRES_USED", _each(lambda member: f"gpu:{member.node.booked.gpus}")),
    Field("f features", "AVAIL_FEATURES", _each(attrgetter("features"))),
    Field("b features_act", "ACTIVE_FEATURES", _each(attrgetter("features"))),
    # Each CPU that a node offers counts as a core.
    Field("z socketcorethread", "S:C:T", _each(lambda member: f"1:{member.cpus[3]}:1")),
    Field("X sockets", "SOCKETS", _fixed(1)),
    Field("Y cores", "CORES", _each(lambda member: member.cpus[3])),
    Field("Z threads", "THREADS", _fixed(1)),
    Field("a available", "AVAIL", _fixed("up")),
    Field("l time", "TIMELIMIT", _fixed("infinite")),
    Field("L defaulttime", "DEFAULTTIME", _fixed("n/a")),
    Field("s size", "JOB_SIZE", _fixed("1-infinite")),
    Field("B maxcpuspernode", "MAX_CPUS_PER_NODE", _fixed("UNLIMITED")),
    Field("p prioritytier", "PRIO_TIER", _fixed(1)),
    Field("r root", "ROOT", _fixed("no")),
    Field("h oversubscribe", "OVERSUBSCRIBE", _fixed("NO")),
    Field("g groups", "GROUPS", _fixed("all")),
    Field("d disk", "TMP_DISK", _fixed(0)),
    Field("w weight", "WEIGHT", _fixed(1)),
    Field("u user", "USER", _fixed("Unknown")),
    Field("H timestamp", "TIMESTAMP", _fixed("Unknown")),
    Field("v version", "VERSION", _fixed(console.VERSION)),
    Field("V cluster", "CLUSTER", _fixed(CLUSTER_NAME)),
]


def _states(options: Options) -> set[str]:
    found = set()
    for word in map(str.lower, options.listed("states")):
        meant = {
            state for state, short in STATES.items() if state.startswith(word) or short == word
        }
        if not (meant := _FILTERS.get(word, meant)):
            raise BadInput(f"Invalid node state specified: {word}; there are {', '.join(STATES)}")
        found |= meant
    closed = {"down"} if "dead" in options else {"down", "draining", "drained"}
    usual = closed if "dead" in options or "list-reasons" in options else set(STATES)
    return (found or usual) - ({"down"} if "responding" in options else set())


def _table(options: Options, members: list[Member]) -> Table[Group]:
    table = Table(FIELDS)
    if "Format" in options:
        table.use_names(options.text("Format"))
        return table
    kinds = (kind for kind in reversed(_FORMATS) if all(word in options for word in kind.split()))
    widths = {
        "p": max([9, *(len(_partition(member)) for member in members)]),
        "n": max([9, *(len(member.node.spec.name) for member in members)]),
    }
    table.use_letters(options.text("format") or _FORMATS[next(kinds, "usual")].format(**widths))
    return table


def run(arguments: list[str]) -> None:
    first = from_variables(os.environ, _VARIABLES)
    if not (read := console.read_arguments("sinfo", arguments, _FLAGS, first=first)):
        return
    options, cluster = read[0], console.connect().overview()
    states, partitions = _states(options), options.listed("partition")
    named = options.get("nodes", hostlist.expand)
    members = [
        member
        for member in nodes.members(cluster)
        if member.state in states
        and member.partition in (partitions or [member.partition])
        and member.node.spec.name in (named or [member.node.spec.name])
    ]
    table, by_node = _table(options, members), "Node" in options
    if not by_node:
        order = list(nodes.partitions(cluster))
        members.sort(key=lambda m: (order.index(m.partition), list(STATES).index(m.state)))
    deciding = [field.value for field in table.columns if field not in _SUMS]
    groups: dict[object, Group] = {}
    for number, member in enumerate(members):
        kind = number if by_node else tuple(value([member]) for value in deciding)
        groups.setdefault(kind, []).append(member)
    table.sort(found := list(groups.values()), options.text("sort"))
    has_header = "noheader" not in options
    title = [time.ctime()] * (has_header and "long" in options)
    console.print_lines(title + table.lines(found, has_header))
