"""What a converter works with: the node's operands, and the model that is being written."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.codegen import weights
from tf2torch.codegen.registry import Unsupported, converter_of
from tf2torch.codegen.syntax import Code, as_code, call, code, method, subscript
from tf2torch.codegen.translation import Member, MemberKind, Rule, Step, Translation
from tf2torch.codegen.values import Constant, Order, Size, Sizes, Term, Value, as_permuted, channels_first_order
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.graph import Graph, Layer, Node, Operand, PartialShape, TensorType
from tf2torch.readers.storage import computed
from tf2torch.recipes import RECIPES, Misfit


class Builder:
    def __init__(self, graph: Graph, checkpoint: Checkpoint) -> None:
        self.graph, self.checkpoint = graph, checkpoint
        self.translation = Translation()
        self.node = Node("", "")  # the one that is being converted
        self.terms: dict[str, Term] = {}  # by the graph's names for its tensors
        self.consumers = graph.consumers()
        self._numbers = count(1)
        self._shared: dict[object, Member] = {}
        self._arranged: dict[tuple[str, Order], Code] = {}

    def convert(self, node: Node, operands: Sequence[Term] | None = None) -> list[Term]:
        """Translate a node. One that is not in the graph, such as a wrapped layer, is given its `operands`."""
        if operands is not None:
            node = replace(node, inputs=[self._named(term) for term in operands])
        converter, outer = converter_of(node), self.node
        self.node = node
        try:
            made = converter.convert(self, node)
        finally:
            self.node = outer
        results = list(made) if isinstance(made, Sequence) else [made]
        first = self.terms[node.inputs[0]] if node.inputs else None
        if converter.keeps_mask and isinstance(first, Value):
            results = [replace(x, mask=first.mask) if isinstance(x, Value) else x for x in results]
        return results

    def _named(self, term: Term) -> str:
        self.terms[name := f"#{next(self._numbers)}:0"] = term
        return name

    # Operands. Each is given by its position among the node's inputs, or as a term.

    def term(self, operand: int | Operand | Term) -> Term:
        if isinstance(operand, Operand):
            operand = operand.position
        return self.terms[self.node.inputs[operand]] if isinstance(operand, int) else operand

    def value(self, operand: int | Operand | Term = 0) -> Value:
        """As a torch tensor, with its axes in whatever order they have."""
        term = self.term(operand)
        if isinstance(term, Constant):
            return Value(self.stored(term).code, term.dtype, term.shape)
        if isinstance(term, Sizes):
            return self.let(call("torch.tensor", term.items[0] if term.is_scalar else list(term.items)), term)
        return term

    def values(self) -> list[Value]:
        return [self.value(position) for position in range(len(self.node.inputs))]

    def array(self, operand: int | Operand | Term) -> Array:
        """The values of an operand that must be known now, such as an axis."""
        term = self.term(operand)
        if isinstance(term, Sizes) and all(isinstance(item, int) for item in term.items):
            return np.array(term.items, term.dtype).reshape(term.shape)
        if not isinstance(term, Constant):
            raise Unsupported("an operand that is usually a constant is computed")
        return term.array

    def sizes(self, operand: int | Operand | Term) -> tuple[Size, ...]:
        """The items of a scalar or a vector of integers, as Python ints."""
        term = self.term(operand)
        if isinstance(term, Sizes):
            return term.items
        if isinstance(term, Constant):
            return tuple(term.array.reshape(-1).tolist())
        if term.shape == ():
            return (call("int", term),)
        if term.shape is None or term.shape[0] is None:
            raise Unsupported("it takes a shape whose length is not known")
        return tuple(call("int", subscript(term, index)) for index in range(term.shape[0]))

    def constant(self, values: Any, dtype: str, name: str = "") -> Constant:
        array = np.asarray(values, DTYPES[dtype].numpy)
        return Constant(computed(name or self.node.origin, array.shape, DTYPES[dtype], lambda: array))

    # Layouts.

    def arranged(self, operand: int | Operand | Term, order: Order) -> Value:
        """With its axes in this order."""
        x = self.value(operand)
        if x.permuted == as_permuted(order):
            return x
        key = ast.dump(x.code), tuple(map(x.order.index, order))
        if key not in self._arranged:
            dims = key[1]
            moved = [at for at, dim in enumerate(dims) if at != dim]
            change = method(x, "transpose", *moved) if len(moved) == 2 else method(x, "permute", *dims)
            self._arranged[key] = self.assign(change)
            self.translation.permutes += 1
        return replace(x, code=self._arranged[key], permuted=as_permuted(order))

    def plain(self, operand: int | Operand | Term = 0) -> Value:
        """With its axes in TensorFlow's order."""
        x = self.value(operand)
        return self.arranged(x, tuple(range(x.rank))) if x.permuted else x

    def channels_first(self, operand: int | Operand | Term = 0, channel_axis: int = -1) -> Value:
        x = self.value(operand)
        axis = channel_axis % x.rank
        return self.arranged(x, (0, axis, *(other for other in range(1, x.rank) if other != axis)))

    def aligned(self, *operands: int | Operand | Term) -> tuple[list[Code], Order]:
        """The operands of an op that broadcasts, and the `permuted` of its result. Scalars become Python numbers."""
        terms = [self.term(operand) for operand in operands]
        order: Order = ()
        if all(term.shape is not None for term in terms):
            rank = max(len(term.shape or ()) for term in terms)
            orders = [term.permuted for term in terms if isinstance(term, Value) and term.rank == rank]
            order = max(orders, key=lambda one: (orders.count(one), one == channels_first_order(rank)), default=())
        return [self._broadcast(term, order) for term in terms], order

    def _broadcast(self, term: Term, order: Order) -> Code:
        if isinstance(term, Sizes) and term.is_scalar:
            return as_code(term.items[0])
        if isinstance(term, Constant) and not term.is_weight and not term.shape:
            return as_code(term.array[()])
        if not order:
            return self.plain(term).code
        added = len(order) - len(term.shape or ())
        own = tuple(axis - added for axis in order if axis >= added)
        needed = order[next((at for at, axis in enumerate(order) if axis >= added), len(order)) :]
        if isinstance(term, Constant):
            return self.stored(term, own, tuple(term.shape[a - added] if a >= added else 1 for a in needed)).code
        x = self.arranged(term, own)
        key = [slice(None) if axis >= added else None for axis in needed]
        return subscript(x, *key) if None in key else x.code

    # Statements.

    def variable(self, hint: str = "") -> ast.Name:
        """`hint` is a word to name it by, such as "mask", where `x` would mislead."""
        return ast.Name(f"_v{next(self._numbers)}_{hint}", ast.Load())

    def step(self, statement: ast.stmt, results: Sequence[ast.Name] = ()) -> None:
        self.translation.steps.append(Step(statement, tuple(name.id for name in results), self.node))

    def assign(self, expression: Code, hint: str = "") -> Code:
        """A variable that holds the expression. One that is read only once is put back in its place later."""
        if isinstance(expression, ast.Name):
            return expression
        self.step(ast.Assign([name := self.variable(hint)], expression), [name])
        return name

    def unpack(self, expression: Code, *hints: str) -> list[ast.Name]:
        """A variable for each item of a tuple."""
        names = [self.variable(hint) for hint in hints]
        self.step(ast.Assign([as_code(tuple(names))], expression), names)
        return names

    @contextmanager
    def block(self) -> Iterator[list[ast.stmt]]:
        """Yield a list, which in the end holds the statements made meanwhile: the body of a loop or a branch."""
        outer, arranged = self.translation.steps, dict(self._arranged)
        body: list[ast.stmt] = []
        self.translation.steps = []
        try:
            yield body
            body += [step.statement for step in self.translation.steps]
        finally:
            self.translation.steps, self._arranged = outer, arranged

    def let(self, expression: Code, like: Term | TensorType, permuted: Order | None = None, hint: str = "") -> Value:
        """A tensor with the dtype and shape of `like`, and by default its order of axes too."""
        if permuted is None:
            permuted = like.permuted if isinstance(like, Value) else ()
        return Value(self.assign(expression, hint), like.dtype, like.shape, as_permuted(permuted))

    def result(self, expression: Code, permuted: Order = (), index: int = 0) -> Value:
        """One of the node's outputs, with the type that the graph gives it."""
        types = self.node.types
        dtype, shape = types[index] if index < len(types) else TensorType("")
        unknown: PartialShape | None = (None,) * len(permuted) if permuted else None
        return self.let(expression, TensorType(dtype or "float32", unknown if shape is None else shape), permuted)

    def note(self, text: str) -> None:
        if text not in self.translation.notes:
            self.translation.notes.append(text)

    # Members.

    def layer_rules(
        self, recipe: str, options: Mapping[str, Any] | None = None, tensors: Mapping[str, Tensor] | None = None
    ) -> tuple[list[Rule], dict[str, Shape]]:
        """The rules that fill a module from the layer's weights, and the shapes that they write."""
        assert isinstance(self.node, Layer)
        held = self.node.weights if tensors is None else tensors
        return weights.layer_rules(self.checkpoint, held, recipe, options or {})

    def module(self, constructor: Code, rules: Sequence[Rule] = (), part: str = "") -> Member:
        """The node's module, or one `part` of several. All calls of a shared layer get the same one."""
        node = self.node
        key = (node.origin, part, ast.dump(constructor), repr(rules))
        is_frozen = any("from" in rule for rule in rules) and node.attrs.get("trainable") is False
        name = f"{node.origin}_{part}" if part else node.origin
        return self._member(key, "module", constructor, name, rules, ("",) if is_frozen else ())

    def recipe_module(self, recipe: str, options: Mapping[str, Any] | None = None, **settings: Any) -> Member:
        """The module that the recipe builds for this layer, with these `settings` in the place of the layer's own."""
        rules, shapes = self.layer_rules(recipe, options)
        build = RECIPES[recipe].build
        assert build is not None
        try:
            made = build({**self.node.attrs, **settings}, shapes)
        except Misfit as misfit:
            raise Unsupported(str(misfit)) from None
        return self.module(call(made.module, *made.args, **made.kwargs), rules)

    def stored(self, constant: Constant, order: Order | None = None, shape: Shape | None = None) -> Member:
        """A parameter for a weight, and otherwise a buffer. `shape` may add or remove axes of size 1."""
        order = tuple(range(len(constant.shape))) if order is None else order
        shape = tuple(constant.shape[axis] for axis in order) if shape is None else shape
        tensor = constant.tensor
        if tensor.dtype.kind == "string":
            raise Unsupported("it takes strings")
        typed = {} if constant.dtype == "float32" else {"dtype": torch_dtype(constant.dtype)}
        zeros = call("torch.zeros", *(shape or [()]), **typed)
        kind: MemberKind = "parameter" if constant.is_weight and tensor.dtype.kind == "float" else "buffer"
        if (key := (tensor, order, shape)) in self._shared:
            return self._shared[key]
        rule = weights.tensor_rule(self.checkpoint, constant, order, shape)
        return self._member(key, kind, zeros, tensor.name or tensor.path, [rule])

    def state(self, initial: Code, part: str = "state") -> Member:
        """What the model keeps from call to call, until its `reset_state`. `initial` may be None."""
        return self._member((self.node.origin, part), "state", initial, f"{self.node.origin}_{part}", ())

    def _member(
        self,
        key: object,
        kind: MemberKind,
        constructor: Code,
        name: str,
        rules: Sequence[Rule],
        frozen: tuple[str, ...] = (),
    ) -> Member:
        if key not in self._shared:
            reference = ast.Name(f"_m{next(self._numbers)}", ast.Load())
            scope = self.node.scope if isinstance(self.node, Layer) else ""
            member = Member(reference, kind, constructor, name, scope, list(rules), frozen)
            self._shared[key] = self.translation.members[reference.id] = member
        return self._shared[key]


def torch_dtype(name: str) -> Code:
    if name not in DTYPES or DTYPES[name].kind == "string":
        raise Unsupported(f"torch has no {name} tensors")
    return ast.Attribute(code("torch"), name, ast.Load())
