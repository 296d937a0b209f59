"""Partitions, constraints and node lists, as a job's selector of nodes; and types of GPU."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlsched.model.node import DECLARED, NodeSpec
from mlsched.slurm import hostlist, values
from mlsched.slurm.flags import ELSEWHERE
from mlsched.slurm.options import Flags, Given, Options

CLUSTER_NAME = "mlsched"
Selector = list[tuple[str, ...]]
NO_SUCH_NODE = "Requested node configuration is not available"
_MOST_GROUPS = 64


class Unknown(NamedTuple):
    """An option that names something which this cluster does not have."""

    given: Given
    #: In Slurm's words, which clients look for, and then what there is.
    problem: str
    #: The part of the option that is meant, if not all of it.
    part: str = ""


def constraint(text: str) -> Selector:
    """Read features joined by `&`, `,` and `|`, from left to right, and with parentheses."""
    if re.search(r"[][*]", text) or len(text) > 400:
        raise ValueError("expected features with &, | and parentheses; counts and [] are not known")
    words = iter(re.findall(r"[&,|()]|[^&,|()\s]+", text))

    def term() -> Selector:
        if (word := next(words, ")")) in tuple("&,|)"):
            raise ValueError("a feature is missing")
        return expression(")") if word == "(" else [(f"feature={word}",)]

    def expression(end: str) -> Selector:
        groups = term()
        while (word := next(words, "")) != end:
            if word not in ("&", ",", "|"):
                raise ValueError("expected &, | and matching parentheses")
            right = term()
            groups = [a + b for a in groups for b in right] if word == "|" else groups + right
            if len(groups) > _MOST_GROUPS:
                raise ValueError("it is too intricate")
        return groups

    return expression("")


def select(options: Options, nodes: Sequence[NodeSpec]) -> tuple[Selector, list[Unknown]]:
    """While the cluster has no node, every name is taken on trust."""
    selector, unknown = Selector(), list(_not_here(options))
    tags = {tag for node in nodes for tag in node.tags}
    for name, groups, problem, label in _wishes(options):
        lacking = [group for group in groups if nodes and tags.isdisjoint(group)]
        if not lacking:
            selector += groups
            continue
        kind = lacking[0][0].partition("=")[0]
        known = sorted(
            tag.partition("=")[2]
            for tag in tags
            if tag.startswith(f"{kind}=") and tag.count("=") == 1
        )
        there = f"the cluster has {', '.join(known[:20]) or 'none'}"
        remedy = f"; a node gets one with --label {label}" if label else ""
        unknown.append(Unknown(options[name], f"{problem}; {there}{remedy}"))
    selector += ((f"!node={name}",) for name in options.get("exclude", hostlist.expand) or ())
    return selector, unknown


def _wishes(options: Options) -> Iterator[tuple[str, Selector, str, str]]:
    if names := options.text("partition"):
        groups = [tuple(f"partition={name}" for name in names.split(","))]
        yield "partition", groups, "Invalid partition name specified", "partition=NAME"
    if options.text("constraint") and (groups := options.get("constraint", constraint) or []):
        yield "constraint", groups, "Invalid feature specification", "features=A,B"
    if nodes := options.get("nodelist", hostlist.expand):
        yield "nodelist", [tuple(f"node={n}" for n in nodes)], "Invalid node name specified", ""


def gpu_type(options: Options, nodes: Sequence[NodeSpec]) -> tuple[str | None, list[Unknown]]:
    """The type of GPU that is asked for. It is unknown only if no GPU here has a type."""
    for name in ("gres", "gpus", "gpus-per-node", "gpus-per-task"):
        if kind := values.gpus_of(options, name)[1]:
            if {each for node in nodes for each in node.gpu_types} != {DECLARED}:
                return kind, []
            problem = f"{NO_SUCH_NODE}; a node's declared GPUs get a type with --label gpu=TYPE"
            return None, [Unknown(options[name], problem, f"the type {kind}")]
    return None, []


def _not_here(options: Options) -> Iterator[Unknown]:
    for name in (name for name in Flags(ELSEWHERE) if name in options):
        yield Unknown(options[name], f"mlsched has no {name.removesuffix('s')}s")
    if "clusters" in options and {"all", CLUSTER_NAME}.isdisjoint(options.listed("clusters")):
        yield Unknown(options["clusters"], f"the one cluster is {CLUSTER_NAME}")
    for other in (options.get("gres", values.gres) or (0, None, []))[2]:
        problem = "Invalid generic resource (gres) specification; there are only GPUs"
        yield Unknown(options["gres"], problem, other)
