"""An exported graph as steps: what each computes, waits for, allocates and lets go."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from mlsched.serving.engine import programs
from mlsched.serving.estimating import calls
from mlsched.serving.estimating.work import VIEW, Call, Operand, OperatorWork, guess, work_of

#: Operators that return a view where they can, and otherwise copy.
_MAY_COPY = ("reshape", "flatten", "contiguous", "to", "type_as")
_HEAVY = ("matmul", "bmm", "conv", "pointwise_conv", "depthwise", "lstm", "gru", "attention")


class Step(NamedTuple):
    work: OperatorWork
    #: Positions of the steps whose results it needs.
    parents: tuple[int, ...]
    new_bytes: int
    #: The size of the tensors whose last use is this step.
    freed_bytes: int
    weight_bytes: int
    #: The operator's name, if no regressor covers it.
    unknown: str | None


class Walk(NamedTuple):
    steps: list[Step]
    weight_bytes: int
    input_bytes: int


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in calls.flat(value) if isinstance(each, torch.Tensor)]


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


class _Operation(NamedTuple):
    node: Node
    name: str
    args: dict[str, Any]
    #: Whether its result lies in the memory of its first argument.
    is_alias: bool


class Graph:
    """`is_eager` means that the original Python will run, and not the exported graph."""

    def __init__(self, program: ExportedProgram, is_eager: bool) -> None:
        self._symbols, self._inputs = programs.item_symbols(program), programs.inputs(program)
        self._weights = programs.weights(program)
        self._weight_bytes = programs.held_bytes(self._weights.values())
        self._hints = self._example_sizes(program)
        #: The number of items, if the graph allows only one.
        self.fixed_items = None if self._symbols else self._first_length()
        self._operations: list[_Operation] = []
        #: For each node, the one that allocated its memory and the one that computed it.
        self._owners: dict[Node, Node] = {}
        self._makers: dict[Node, int] = {}
        self._read(program.graph)
        self._last_uses = self._find_last_uses(is_eager)
        for result in program.graph.output_node().all_input_nodes:
            self._last_uses.pop(self._owner(result), None)

    def _find_last_uses(self, is_eager: bool) -> dict[Node, int]:
        """The last step that needs each tensor. Python holds arguments until a module returns."""
        nodes = [operation.node for operation in self._operations]
        ends = {call: position for position, node in enumerate(nodes) for call in _calls(node)}
        last_uses: dict[Node, int] = {}
        for position, node in enumerate(nodes):
            for used in node, *node.all_input_nodes:
                entered = _calls(node) - _calls(used) if is_eager else ()
                until = max(position, last_uses.get(owner := self._owner(used), 0))
                last_uses[owner] = max([until, *(ends[call] for call in entered)])
        return last_uses

    def _first_length(self) -> int:
        return max((int(n) for node in self._inputs for n in _value(node).shape[:1]), default=1)

    def _example_sizes(self, program: ExportedProgram) -> dict[Any, int]:
        """The example's value of each symbolic length, such as that of a sequence."""
        examples = torch.utils._pytree.tree_leaves(program.example_inputs)
        return {
            open_length.node.expr: length
            for node, example in zip(self._inputs, _tensors(examples), strict=False)
            for open_length, length in zip(_value(node).shape, example.shape, strict=True)
            if isinstance(open_length, torch.SymInt)
        }

    def _lengths(self, items: int) -> Callable[[Any], int]:
        known = self._hints | dict.fromkeys(self._symbols, items)

        @cache
        def evaluate(expression: Any) -> int:
            # A length that depends on the data is taken to be the number of items.
            return int(expression.subs({s: known.get(s, items) for s in expression.free_symbols}))

        return lambda n: evaluate(n.node.expr) if isinstance(n, torch.SymInt) else int(n)

    def _owner(self, node: Node) -> Node:
        return self._owners.get(node, node)

    def _read(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if node.op != "call_function" or not _tensors(_value(node)):
                continue
            if node.target is operator.getitem:
                self._stand_for(node, node.all_input_nodes[0])
            elif inner := _wrapped(node):
                self._read_wrapped(node, *inner)
            else:
                name = calls.name_of(node.target)
                args = calls.named_arguments(node.target, node.args, node.kwargs)
                if is_alias := self._is_alias(node, name, args):
                    self._owners[node] = self._owner(node.all_input_nodes[0])
                self._makers[node] = len(self._operations)
                self._operations.append(_Operation(node, name, args, is_alias))

    def _stand_for(self, node: Node, other: Node) -> None:
        self._owners[node] = self._owner(other)
        if other in self._makers:
            self._makers[node] = self._makers[other]

    def _read_wrapped(self, node: Node, graph: torch.fx.Graph, args: list[Node]) -> None:
        for inner, outer in zip(graph.find_nodes(op="placeholder"), args, strict=False):
            self._stand_for(inner, outer)
        self._read(graph)
        for result in graph.output_node().all_input_nodes[-1:]:
            self._stand_for(node, result)

    def _is_alias(self, node: Node, name: str, args: dict[str, Any]) -> bool:
        if "dropout" in name and not args.get("train"):
            return True
        if name not in _MAY_COPY:
            returns = getattr(getattr(node.target, "_schema", None), "returns", ())
            return any(each.alias_info for each in returns)
        length, given, result = self._lengths(3), _value(node.args[0]), _value(node)
        shape, strides = ([length(n) for n in part] for part in (given.shape, given.stride()))
        meta = torch.empty_strided(shape, strides, device="meta")
        if name == "contiguous":
            return meta.is_contiguous()
        try:
            meta.view([length(n) for n in result.shape])
        except RuntimeError:
            return False
        return bool(given.dtype == result.dtype)

    def walk(self, items: int) -> Walk:
        length = self._lengths(items)

        @cache
        def describe(node: Node) -> Any:
            value, is_weight = _value(node), self._owner(node).name in self._weights
            is_tensor = isinstance(value, torch.Tensor)
            return calls.operand(value, length, is_weight) if is_tensor else value

        def convert(value: Any) -> Any:
            if isinstance(value, Node):
                return describe(value)
            return calls.operand(value, length) if isinstance(value, torch.Tensor) else value

        steps, sizes = [], {}
        for node, name, args, is_alias in self._operations:
            call = calls.call(name, args, node if _is_single(node) else _value(node), convert)
            work, unknown = _work(call, node, is_alias)
            sizes[node] = 0 if is_alias else sum(each.nbytes for each in call.outputs)
            parents = {self._makers[n] for n in node.all_input_nodes if n in self._makers}
            read = sum(each.nbytes for each in call.inputs if each.is_weight)
            read = read if work.family in _HEAVY else 0
            steps.append(Step(work, tuple(parents), sizes[node], 0, read, unknown))
        for node, position in self._last_uses.items():
            if node in sizes:
                freed = steps[position].freed_bytes + sizes[node]
                steps[position] = steps[position]._replace(freed_bytes=freed)
        inputs: list[Operand] = [describe(node) for node in self._inputs]
        return Walk(steps, self._weight_bytes, sum(each.nbytes for each in inputs))


def _calls(node: Node) -> set[str]:
    """The module calls within which the node was computed."""
    return set(node.meta.get("nn_module_stack") or ())


def _is_single(node: Node) -> bool:
    return isinstance(_value(node), torch.Tensor)


def _wrapped(node: Node) -> tuple[torch.fx.Graph, list[Node]] | None:
    """The graph and the arguments of a block under `no_grad` or `autocast`."""
    if not calls.name_of(node.target).startswith("higher_order::wrap_with"):
        return None
    block, *args = (each for each in node.args if isinstance(each, Node))
    return getattr(node.graph.owning_module, str(block.target)).graph, args


def _work(call: Call, node: Node, is_alias: bool) -> tuple[OperatorWork, str | None]:
    if is_alias and (not call.name.endswith("_") or "dropout" in call.name):
        return VIEW, None
    try:
        work = work_of(call, calls.is_pointwise(node.target))
    except (ArithmeticError, LookupError, TypeError, ValueError):  # an unforeseen form
        work = None
    if work is None:
        return guess(call), call.name
    dtype = _tensors(_value(node))[0].dtype
    if work.family in _HEAVY and dtype is not torch.float32:
        return work, f"{call.name} in {str(dtype).removeprefix('torch.')}"
    return work, None
