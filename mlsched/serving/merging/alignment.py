"""Laying the graphs of several models over each other.

An operator that uses weights is one step for all models that use the same weights in the same way,
whatever came before it. Any other is one step for the models in which its inputs are.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate

from mlsched.serving.engine import programs
from mlsched.serving.merging.weights import identity

ITEMS = sympy.Symbol("items", integer=True, positive=True)


class NotJoinable(Exception):
    pass


@dataclass(eq=False)
class Formula:
    """A value that follows from weights and the number of items alone."""

    #: An operator, a tensor, or an expression in `ITEMS`.
    source: Any
    arguments: Any = None
    has_weights: bool = False


@dataclass(eq=False)
class AlignedStep:
    """A value that depends on the inputs. Without an operator, it is one of them."""

    operator: Any
    #: The axis along which its items lie, or a list of axes if it gives several tensors.
    axis: Any
    #: By model: (args, kwargs), with steps and formulas in place of nodes.
    arguments: dict[int, Any] = field(default_factory=dict)


@dataclass
class Alignment:
    #: Sorted so that each model's own order is kept.
    steps: list[AlignedStep]
    #: By model.
    inputs: list[list[AlignedStep]]
    outputs: list[list[AlignedStep]]


def leaves(arguments: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(arguments, found.append)
    return found


class _Aligner:
    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._order: TopologicalSorter[AlignedStep] = TopologicalSorter()
        self.inputs: list[list[AlignedStep]] = []
        self.outputs: list[list[AlignedStep]] = []

    def add(self, model: int, program: ExportedProgram) -> None:
        if not (symbols := programs.item_symbols(program)):
            raise NotJoinable("one takes a fixed number of items")
        self._symbols, self._seen = dict.fromkeys(symbols, ITEMS), Counter[Hashable]()
        values: dict[Node, Any] = {}
        weights, inputs, earlier = programs.weights(program), programs.inputs(program), ()
        for node in program.graph.nodes:
            if node.name in weights:
                formula = Formula(weight := weights[node.name], has_weights=True)
                values[node] = self._known.setdefault(identity(weight), formula)
            elif node in inputs:
                values[node] = self._step(("input", self._form(node)), None, node, model, ((), {}))
            elif node.op == "placeholder":
                values[node] = node.meta.get("val")
            elif node.op == "get_attr":
                raise NotJoinable("one has control flow, or a block in another mode")
            elif node.op == "call_function" and node.meta.get("val") is not None:
                values[node] = self._call(node, model, values)
            if isinstance(step := values.get(node), AlignedStep):
                self._order.add(step, *earlier)
                earlier = (step,)  # type: ignore[assignment]
        results = [
            values.get(n) for n in leaves(program.graph.output_node().args) if isinstance(n, Node)
        ]
        if not all(isinstance(result, AlignedStep) for result in results):
            raise NotJoinable("an output does not depend on the inputs")
        self.inputs.append([values[node] for node in inputs])
        self.outputs.append(results)  # type: ignore[arg-type]

    def _length(self, length: Any) -> Any:
        if not isinstance(length, torch.SymInt | torch.SymBool | torch.SymFloat):
            return length
        expression = length.node.expr.subs(self._symbols)
        if expression.free_symbols - {ITEMS}:
            raise NotJoinable("a length other than the number of items varies")
        return expression if expression.free_symbols else length.node.hint

    def _form(self, node: Node) -> Hashable:
        value = node.meta["val"]
        return (
            (*map(self._length, value.shape), value.dtype)
            if isinstance(value, torch.Tensor)
            else ()
        )

    def _axis(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._axis(each) for each in value]
        lengths = map(self._length, value.shape) if isinstance(value, torch.Tensor) else ()
        return next((axis for axis, n in enumerate(lengths) if not isinstance(n, int)), None)

    def _step(
        self, key: Hashable, operator: Any, node: Node, model: int, arguments: Any
    ) -> AlignedStep:
        self._seen[key] += 1
        fresh = AlignedStep(operator, self._axis(node.meta["val"]))
        step: AlignedStep = self._known.setdefault((key, self._seen[key]), fresh)
        step.arguments[model] = arguments
        return step

    def _call(self, node: Node, model: int, values: dict[Node, Any]) -> Any:
        if not isinstance(value := node.meta["val"], torch.Tensor | list | tuple):
            length = self._length(value)
            is_open = isinstance(length, sympy.Basic)
            return (
                self._known.setdefault(("length", length), Formula(length)) if is_open else length
            )
        if _writes(node) and (
            node.kwargs.get("out") or not _is_private(node.all_input_nodes[0], values)
        ):
            raise NotJoinable(f"{node.target} changes a tensor that is also used elsewhere")
        arguments = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        given = leaves(arguments)
        has_weights = any(isinstance(each, Formula) and each.has_weights for each in given)
        head = node.target, str(map_aggregate(arguments, lambda _: 0))
        if not any(isinstance(each, AlignedStep) for each in given):
            formula = Formula(node.target, arguments, has_weights)
            return self._known.setdefault((head, *map(_typed, given)), formula)
        nodes = leaves((node.args, node.kwargs))
        parts = (
            self._form(own) if has_weights and isinstance(each, AlignedStep) else _typed(each)
            for own, each in zip(nodes, given, strict=True)
        )
        return self._step((head, *parts), node.target, node, model, arguments)

    def steps(self) -> list[AlignedStep]:
        try:
            return list(self._order.static_order())
        except CycleError:
            raise NotJoinable("they use their shared weights in different orders") from None


def _writes(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def _is_private(node: Any, values: dict[Node, Any]) -> bool:
    """Whether only the writer sees a write to this node. Joining may turn a view into a copy."""
    readers = [
        user
        for user in node.users
        if user.op == "output" or not isinstance(user.meta.get("val"), torch.SymInt | None)
    ]
    if len(readers) > 1 or not isinstance(values[node], AlignedStep):
        return False
    returns = getattr(getattr(node.target, "_schema", None), "returns", None)
    is_fresh = returns and not (returns[0].alias_info or "dropout" in str(node.target))
    return (
        node.op == "placeholder" or bool(is_fresh) or _is_private(node.all_input_nodes[0], values)
    )


def _typed(value: Any) -> tuple[Any, Any]:
    """Pair a value with its type for use as a key, since 1 equals 1.0 and True."""
    return type(value), value


def align(exported: Sequence[ExportedProgram]) -> Alignment:
    aligner = _Aligner()
    for model, program in enumerate(exported):
        aligner.add(model, program)
    return Alignment(aligner.steps(), aligner.inputs, aligner.outputs)
