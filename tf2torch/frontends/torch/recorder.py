"""Record a run of a torch model as an op graph. Unlike torch.fx, this allows any control flow."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tf2torch.checkpoint import Tensor as Stored
from tf2torch.frontends.torch.state import describe, state_of
from tf2torch.graph import Graph, Node, Operand, TensorType
from tf2torch.graph.dataflow import Dataflow, DataOp
from tf2torch.graph.op_table import READS_FIRST
from tf2torch.readers.storage import UnreadableStorage


@dataclass(eq=False, slots=True, kw_only=True)
class TorchOp(Node):
    """One call of a torch function. `kind` is the function's name, without underscores at its ends."""

    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with an Operand in the place of each tensor
    scope: str  # the innermost module whose `forward` was running
    in_place: bool


class Recorder(TorchFunctionMode):
    """Adds to `graph` while it is entered. It keeps no values, but shows each one that it meets to `keep`."""

    def __init__(self, model: nn.Module, keep: Callable[[str, Tensor], None] | None = None) -> None:
        super().__init__()
        self.graph = Graph()
        self._keep, self._is_paused, self._numbers = keep, False, count()
        self._scopes: dict[int, str] = {id(module): name for name, module in model.named_modules()}
        self._fed_text = ""  # the label of the inputs, if one of them is text
        self._buffers = set(map(id, model.buffers()))
        self._names: Any = WeakIdKeyDictionary()
        parameters, unread = describe(model), UnreadableStorage("a recorded run only names its weights.")
        for key, tensor in state_of(model).items():
            parameter = parameters[key]
            weight = Stored(parameter.tied_to or key, parameter.shape, parameter.dtype, unread)
            node = self.graph.put(Node(self._new_name("weight"), "Variable", types=[_type_of(tensor)], weight=weight))
            self._names[tensor] = node.outputs[0]

    def add_input(self, tensor: Tensor, label: str) -> str:
        """From now on the tensor counts as fed from outside, whatever made it."""
        with self.paused():
            node = Node(self._new_name("input"), "Placeholder", origin=label)
            self.graph.inputs[node.name] = self._add(node, [tensor])[0]
        return self.graph.inputs[node.name]

    def add_text(self, label: str) -> None:
        """No op leads from text to a tensor, so from now on a tensor that is made of Python's data counts as fed."""
        self._fed_text = label

    def name_of(self, tensor: Tensor) -> str:
        """The graph's name for the tensor's present value. One that was made unseen is a constant."""
        if tensor not in self._names and self._fed_text and id(tensor) not in self._buffers:
            return self.add_input(tensor, self._fed_text)
        if tensor not in self._names:
            return self._add(Node(self._new_name("constant"), "Const"), [tensor])[0]
        name: str = self._names[tensor]
        if self._keep:
            self._keep(name, tensor)
        return name

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if self._is_paused or name in ("size", "dim", "__len__"):
            return function(*args, **kwargs)
        inputs: list[str] = []

        def operand(tensor: Tensor) -> Operand:
            inputs.append(self.name_of(tensor))
            return Operand(len(inputs) - 1)

        arguments = tree_map_only(Tensor, operand, (args, kwargs))
        result = function(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(args[0] if name == "__setitem__" else result) if isinstance(leaf, Tensor)]
        if not made or (self._fed_text and not inputs and name in ("tensor", "as_tensor") and made[0].ndim):
            return result
        writes = name.startswith(("__setitem", "__i")) or kwargs.get("inplace") or re.search("[^_]_$", name)
        in_place = bool(writes and args and made[0] is args[0])
        self._add_op(name.strip("_"), function, arguments, inputs, made, in_place)
        view, base = made[0], made[0]._base
        if (in_place or view is kwargs.get("out")) and base is not None and base in self._names:
            # Writing to a view also gives its base a new value.
            write = partial(_write, view.shape, view.stride(), view.storage_offset() - base.storage_offset())
            operands = [self.name_of(base), self.name_of(view)]
            self._add_op("copy", write, ((Operand(0), Operand(1)), {}), operands, [base], in_place=True)
        return result

    def _add_op(
        self, kind: str, function: Any, arguments: Any, inputs: list[str], made: list[Tensor], in_place: bool
    ) -> None:
        name, scope = self._new_name(kind), self._scope()
        self._add(
            TorchOp(name, kind, inputs, function=function, arguments=arguments, scope=scope, in_place=in_place), made
        )

    def _add(self, node: Node, made: list[Tensor]) -> list[str]:
        node.types = list(map(_type_of, made))
        for name, tensor in zip(self.graph.put(node).outputs, made, strict=True):
            self._names[tensor] = name
            if self._keep:
                self._keep(name, tensor)
        return node.outputs

    def _new_name(self, kind: str) -> str:
        return f"{kind.replace(':', '_')}_{next(self._numbers)}"

    def _scope(self) -> str:
        """Read from the call stack, since hooks miss a direct call of `forward`."""
        frame = inspect.currentframe()
        while frame:
            if frame.f_code.co_name == "forward" and (owner := id(frame.f_locals.get("self"))) in self._scopes:
                return self._scopes[owner]
            frame = frame.f_back
        return ""


def _type_of(tensor: Tensor) -> TensorType:
    return TensorType(str(tensor.dtype).removeprefix("torch."), None if tensor.is_nested else tuple(tensor.shape))


def _write(shape: Any, strides: Any, offset: Any, base: Tensor, values: Tensor) -> Tensor:
    base.as_strided(shape, strides, offset).copy_(values)
    return base


def data_ops(graph: Graph) -> list[DataOp]:
    """The data path of a recorded run, in execution order. It includes ops whose results the model drops."""
    whole = graph.copy()
    whole.outputs = {name: f"{name}:0" for name in graph.nodes}
    for node in whole.nodes.values():
        if node.kind in READS_FIRST:
            node.inputs = node.inputs[:1]
    ops = []
    for op in Dataflow(whole).ops:
        ops += _attention_ops(op, whole) if op.kind == "multi_head_attention_forward" else [op]
    return ops


def _attention_ops(op: DataOp, graph: Graph) -> list[DataOp]:
    """nn.MultiheadAttention is one op in torch, and four layers in TensorFlow. `part` numbers the projections."""
    inward = [key for key in op.weights if re.search(r"(in|q|k|v)_proj_(weight|bias)$", key)]
    ops, projected = [], [f"{op.name}/projection:{part}" for part in range(3)]
    for part, (given, value) in enumerate(zip(graph.nodes[op.name].inputs, projected, strict=False)):
        ops.append(DataOp(op.name, "linear", [given], [value], inward, {"part": part}))
        if given not in op.inputs:  # a learned query, which is a table
            tables = [node.weight.path for node in graph.upstream([given]) if node.weight]
            ops.append(DataOp(op.name, "add", [value], [value], tables))
    taken = {key for earlier in ops for key in earlier.weights}
    return [*ops, replace(op, inputs=projected, weights=[key for key in op.weights if key not in taken])]
