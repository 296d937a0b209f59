"""What an exported program holds: its weights, its inputs, and the number of items."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node


def weights(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """Parameters, buffers and constants, by their node's name."""
    stored = program.state_dict | program.constants
    found = {s.arg.name: stored.get(s.target or "") for s in program.graph_signature.input_specs}
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}


def held_bytes(tensors: Iterable[torch.Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def inputs(program: ExportedProgram) -> list[Node]:
    """The tensors that a caller gives, in order."""
    specs = program.graph_signature.input_specs
    names = {spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT}
    nodes = (node for node in program.graph.find_nodes(op="placeholder") if node.name in names)
    return [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]


def item_symbols(program: ExportedProgram) -> set[Any]:
    """The symbols for the number of items in the graph's shapes. Empty if that number is fixed."""
    firsts = (length for node in inputs(program) for length in node.meta["val"].shape[:1])
    expressions = (first.node.expr for first in firsts if isinstance(first, torch.SymInt))
    return {symbol for expression in expressions for symbol in expression.free_symbols}
