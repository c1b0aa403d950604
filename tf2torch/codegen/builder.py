"""What a converter works with: the node's operands, and the model that is being written."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.codegen import arithmetic, weights
from tf2torch.codegen.registry import Unsupported, converter_of
from tf2torch.codegen.syntax import Code, as_code, call, code, method, source, subscript
from tf2torch.codegen.translation import Member, MemberKind, Problem, Step, Translation
from tf2torch.codegen.values import (
    Constant,
    Order,
    Size,
    Sizes,
    Symbol,
    Term,
    Unmoved,
    Value,
    as_permuted,
    channels_first_order,
    held_as,
)
from tf2torch.codegen.weights import Fill
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.graph import Graph, Layer, Node, Operand, PartialShape, TensorType
from tf2torch.graph.core import index_of, node_name, post_order
from tf2torch.graph.op_table import ASSIGNS
from tf2torch.importers.keras.defaults import DROPS_MASKS
from tf2torch.readers.storage import computed
from tf2torch.recipes import RECIPES, Misfit

_MAX_SYMBOL = 40  # characters. A longer expression gets a name
Given = int | Operand | Term  # an operand: its position among the node's inputs, or itself


class Builder:
    def __init__(self, graph: Graph, checkpoint: Checkpoint, general: Collection[Tensor] = ()) -> None:
        """The layers that hold the `general` weights are shared by calls that differ."""
        self.graph, self.functions, self.checkpoint = graph, graph.functions, checkpoint
        self.translation = Translation()
        self.node = Node("", "")  # the one that is being converted
        self.terms: dict[str, Term] = {}  # by the graph's names for its tensors
        self.consumers = graph.consumers()
        self.holders: dict[Tensor, Value] = {}  # where the model has each weight whole
        self.copies: dict[Tensor, set[Member]] = {}
        self.failures: dict[str, Problem] = {}  # by a name in the step that stands in for the node
        self.random: set[str] = set()  # the variables that are drawn anew at every call
        self._general = general
        self._numbers = count(1)
        self._shared: dict[object, Member] = {}
        self._arranged: dict[tuple[str, Order], Code] = {}

    # Nodes.

    def run(self, graph: Graph, operands: Sequence[Term]) -> list[Term]:
        """Translate a graph: the model, a function or a wrapped model. All problems are found in one run."""
        outer = self.graph, self.terms, self.consumers
        self.graph, self.consumers = graph, graph.consumers()
        self.terms = dict(zip(graph.inputs.values(), operands, strict=True))
        try:
            for node in _nodes_to_run(graph):
                if f"{node.name}:0" not in self.terms:
                    self._convert_or_stand_in(node)
            return [self._term_of(tensor) for tensor in graph.outputs.values()]
        finally:
            self.graph, self.terms, self.consumers = outer

    def _convert_or_stand_in(self, node: Node) -> None:
        operands = list(map(self._term_of, node.inputs))
        try:
            results = self.convert(node)
        except (Unsupported, ArithmeticError, LookupError, TypeError, ValueError) as error:
            is_known = isinstance(error, Unsupported)  # the others come of settings and shapes that no Keras writes
            reason = str(error) if is_known else f"it is not built as expected ({error!r:.200})"
            results = self._stand_ins(node, reason, node.types, operands)
        self.terms |= {f"{node.name}:{index}": term for index, term in enumerate(results)}

    def _term_of(self, tensor: str) -> Term:
        if tensor not in self.terms:
            maker, reason = self.graph.producer(tensor), f"there is no translation of its output {index_of(tensor)}"
            failed = [problem for problem in self.failures.values() if problem.name == maker.origin]
            operands = [self.terms[given] for given in maker.inputs if given in self.terms]
            types = [self.graph.type_of(tensor)]
            (self.terms[tensor],) = self._stand_ins(maker, failed[0].reason if failed else reason, types, operands)
        return self.terms[tensor]

    def _stand_ins(self, node: Node, reason: str, types: list[TensorType], operands: list[Term]) -> list[Term]:
        """Translation goes on, so that all problems are found at once. One counts only if its results are needed."""
        read = [x.array.tolist() if isinstance(x, Sizes) else x for x in operands if not isinstance(x, Constant)]
        failure, names = self.variable(), [self.variable() for _ in types]
        self.failures[failure.id] = Problem(node.origin, node.kind, reason)
        self.step(ast.Assign([as_code(tuple(names))], call(failure, *read)), names)
        return [Value(name, *given) for name, given in zip(names, types, strict=True)]

    def convert(self, node: Node, operands: Sequence[Term] | None = None) -> list[Term]:
        """Translate a node. One that is not in the graph, such as a wrapped layer, is given its `operands`."""
        if operands is not None:
            node = replace(node, inputs=[self._named(term) for term in operands])
        terms = [self.terms[tensor] for tensor in node.inputs]
        if (worked_out := arithmetic.evaluate(node, terms)) is not None:
            return [self._short(sizes) for sizes in worked_out]
        converter, outer = converter_of(node, any(term.dtype == "string" for term in terms)), self.node
        self.node = node
        try:
            for name, value in node.attrs.items():
                if value and name.endswith(("_regularizer", "_constraint")):
                    self.remark("Regularisers and constraints are not carried")
            if str(node.attrs.get("dtype")).endswith("float16") and isinstance(node, Layer):
                self.remark("The port computes in float32 where Keras has half precision")
            made = converter.convert(self, node)
            results = list(made) if isinstance(made, Sequence) else [made]
            if converter.keeps_mask and terms:
                results = [replace(x, mask=self.mask()) if isinstance(x, Value) else x for x in results]
        finally:
            self.node = outer
        return results

    def op(self, kind: str, /, *operands: Any, like: Term | TensorType | None = None, **attrs: Any) -> Term:
        """Have one of TensorFlow's ops compute the node's output, or else a tensor `like` this one."""
        types = self.node.types[:1] if like is None else [TensorType(like.dtype, like.shape)]
        return self.ops(kind, operands, types, attrs)[0]

    def ops(self, kind: str, operands: Sequence[Any], types: list[TensorType], attrs: Mapping[str, Any]) -> list[Term]:
        node = Node(self.node.name, kind, attrs=attrs, types=types, origin=self.node.origin)
        return self.convert(node, [self.literal(operand) for operand in operands])

    def _named(self, term: Term) -> str:
        self.terms[name := f"#{next(self._numbers)}:0"] = term
        return name

    def _short(self, sizes: Sizes) -> Sizes:
        items = [
            Symbol(self.assign(item.code, "size")) if len(source(as_code(item))) > _MAX_SYMBOL else item
            for item in sizes.array.flat
        ]
        return Sizes(np.array(items, object).reshape(sizes.shape), sizes.dtype)

    def is_read_by(self, *words: str) -> bool:
        """Whether the kind of a node that reads this one has one of the words."""
        return any(word in node.kind for node, _ in self.consumers.get(self.node.name, ()) for word in words)

    # Operands.

    def term(self, operand: Given) -> Term:
        if isinstance(operand, Operand):
            operand = operand.position
        return self.terms[self.node.inputs[operand]] if isinstance(operand, int) else operand

    def literal(self, given: Any) -> Term:
        """An argument of a call: a tensor, a number, or lists of numbers and scalars."""
        if isinstance(given, Operand | Value | Constant | Sizes):
            return self.term(given)

        def items(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [items(item) for item in value]
            if isinstance(value, Operand):
                return self.sizes(value)[0]
            if not isinstance(value, int | float | Symbol):
                raise Unsupported(f"there is no translation of the argument {given!r:.40}")
            return value

        array = np.array(items(given), object)
        kinds = {type(item) for item in array.flat}
        dtype = "float32" if float in kinds else "bool" if kinds == {bool} else "int32"
        is_table = float in kinds and array.ndim and Symbol not in kinds
        return self.constant(array, dtype) if is_table else Sizes(array, dtype)

    def value(self, operand: Given = 0, rank: int | None = None) -> Value:
        """As a torch tensor, with its axes in whatever order they have. `rank` serves where none is known."""
        term = self.term(operand)
        if isinstance(term, Constant):
            return self.stored(term)
        if isinstance(term, Sizes):
            return self.let(call("torch.tensor", term.array.tolist(), **self.placement(term.dtype)), term)
        if term.dtype == "string":
            raise Unsupported("it takes strings")
        return replace(term, shape=(None,) * rank) if term.shape is None and rank else term

    def real(self, operand: Given = 0, rank: int | None = None) -> Value:
        """In the layer's own float type, to which Keras casts its inputs."""
        x = self.value(operand, rank)
        if not isinstance(self.node, Layer) or (x.dtype == "float64" and "dtype" not in self.node.attrs):
            return x
        return self.cast(x, "float64" if self.node.attrs.get("dtype") == "float64" else "float32")

    def cast(self, x: Value, dtype: str) -> Value:
        if held_as(x.dtype) == held_as(dtype):
            return replace(x, dtype=dtype)
        name = {"float32": "float", "float64": "double", "int64": "long", "bool": "bool"}.get(held_as(dtype))
        converted = method(x, name) if name else method(x, "to", torch_dtype(dtype))
        return replace(self.let(converted, TensorType(dtype, x.shape), x.permuted), mask=x.mask)

    def mask(self, keyword: str = "mask", operand: Given = 0) -> Value | None:
        """The mask that the call names, or else the one that came with the operand."""
        given = self.node.kwargs.get(keyword) if isinstance(self.node, Layer) else None
        if isinstance(given, list):
            given = given[operand] if isinstance(operand, int) and operand < len(given) else None
        if isinstance(given, Operand):
            return self.cast(self.plain(given), "bool")
        term = self.term(operand)
        is_from_config = isinstance(self.node, Layer) and self.node.version > (0, 0)  # ops spell out their masks
        return term.mask if isinstance(term, Value) and is_from_config else None

    def passed_mask(self) -> Value | None:
        """The mask of a recurrent or TimeDistributed layer's output."""
        assert isinstance(self.node, Layer)
        if (mask := self.mask()) is None or self.node.version < DROPS_MASKS:
            return mask
        self.remark("As in Keras 3.16, later layers do not see the mask after")
        return None

    def array(self, operand: Given) -> Array:
        """The values of an operand that must be known now, such as an axis."""
        term = self.term(operand)
        if isinstance(term, Value) or (isinstance(term, Sizes) and not term.is_known):
            raise Unsupported("an operand that is usually a constant is computed")
        return term.array

    def integers(self, operand: Given) -> list[int]:
        return [int(item) for item in self.array(operand).flat]

    def sizes(self, operand: Given) -> list[Size]:
        """The items of a small tensor, as Python numbers."""
        term = self.term(operand)
        if not isinstance(term, Value):
            return list(arithmetic.numbers(term).flat)
        kind = "float" if "float" in term.dtype else "bool" if term.dtype == "bool" else "int"
        if not term.shape:
            return [Symbol(call(kind, term))]
        if None in term.shape:
            raise Unsupported("it takes a shape whose length is not known")
        x = self.plain(term)
        return [Symbol(call(kind, subscript(x, *index))) for index in np.ndindex(*term.shape)]  # type: ignore[arg-type]

    def constant(self, values: Any, dtype: str, name: str = "") -> Constant:
        array = np.asarray(values, DTYPES[dtype].numpy)
        return Constant(computed(name or self.node.origin, array.shape, DTYPES[dtype], lambda: array))

    def weight(self, name: str) -> Constant:
        assert isinstance(self.node, Layer)
        if name not in self.node.weights:
            raise Unsupported(f"the file does not hold its {name}")
        return Constant(self.node.weights[name], is_weight=True)

    def placement(self, dtype: str) -> dict[str, Code]:
        """The keywords that make a new tensor of this type, on the device of one that gave its size."""
        typed = {} if held_as(dtype) == "float32" else {"dtype": torch_dtype(dtype)}
        terms = [self.terms[tensor] for tensor in self.node.inputs if tensor in self.terms]
        symbols = (item for term in terms if isinstance(term, Sizes) for item in term.array.flat)
        parts = (part for item in symbols if isinstance(item, Symbol) for part in ast.walk(item.code))
        near = [part.value for part in parts if isinstance(part, ast.Attribute) and part.attr == "shape"]
        near += [x.code for x in self.translation.inputs.values() if x.dtype != "string"]
        return typed | ({"device": code("x.device", x=near[0])} if near else {})

    # Layouts.

    def arranged(self, operand: Given, order: Order) -> Value:
        """With its axes in this order."""
        term = self.term(operand)
        x = self.stored(term, order) if isinstance(term, Constant) else self.value(term, len(order))
        if x.permuted == as_permuted(order):
            return x
        key = ast.dump(x.code), tuple(map(x.order.index, order))
        if key not in self._arranged:
            dims = key[1]
            moved = [at for at, dim in enumerate(dims) if at != dim]
            change = method(x, "transpose", *moved) if len(moved) == 2 else method(x, "permute", *dims)
            self._arranged[key] = self.assign(change)
            self.translation.permutes.add(source(self._arranged[key]))
        return replace(x, code=self._arranged[key], permuted=as_permuted(order), shortcut=None)

    def plain(self, operand: Given = 0) -> Value:
        """With its axes in TensorFlow's order."""
        x = self.value(operand)
        return self.arranged(x, tuple(range(x.rank))) if x.permuted else x

    def channels_first(self, operand: Given = 0, channel_axis: int = -1) -> Value:
        x = self.value(operand)
        axis = channel_axis % x.rank
        return self.arranged(x, (0, axis, *(other for other in range(1, x.rank) if other != axis)))

    def aligned(self, *operands: Given, scalars: bool = True) -> tuple[list[Code], Order]:
        """The operands of an op that broadcasts, and the `permuted` of its result.

        Scalars become Python numbers if `scalars` allows it, and one tensor is left.
        """
        terms = [self.term(operand) for operand in operands]
        order: Order = ()
        if all(term.shape is not None for term in terms):
            rank = max(len(term.shape or ()) for term in terms)
            orders = [term.permuted for term in terms if isinstance(term, Value) and term.rank == rank]
            order = max(orders, key=lambda one: (orders.count(one), one == channels_first_order(rank)), default=())
        widest = max(terms, key=lambda term: (len(term.shape or ()), isinstance(term, Value)))
        is_number = [scalars and term is not widest and arithmetic.is_number(term) for term in terms]
        return [
            as_code(self.sizes(term)[0]) if number else self._broadcast(term, order)
            for term, number in zip(terms, is_number, strict=True)
        ], order

    def _broadcast(self, term: Term, order: Order) -> Code:
        if not order:
            return self.plain(term).code
        added = len(order) - len(term.shape or ())
        own = tuple(axis - added for axis in order if axis >= added)
        needed = order[next((at for at, axis in enumerate(order) if axis >= added), len(order)) :]
        if isinstance(term, Constant) and term.tensor not in self.holders:
            return self.held(term, own, tuple(term.shape[a - added] if a >= added else 1 for a in needed)).code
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
    def block(self) -> Iterator[list[Step]]:
        """Yield the list of the steps made meanwhile: the body of a loop or a branch."""
        outer, arranged = self.translation.steps, dict(self._arranged)
        self.translation.steps = []
        try:
            yield self.translation.steps
        finally:
            self.translation.steps, self._arranged = outer, arranged

    def let(self, expression: Code, like: Term | TensorType, permuted: Order | None = None, hint: str = "") -> Value:
        """A tensor with the dtype and shape of `like`, and by default its order of axes too."""
        if permuted is None:
            permuted = like.permuted if isinstance(like, Value) else ()
        return Value(self.assign(expression, hint), like.dtype, like.shape, as_permuted(permuted))

    def each(self, formula: str, x: Value, **parts: Any) -> Value:
        """Apply a formula in `x` that treats each number alone, and so works in any layout."""
        result = self.let(code(formula, x=x, **parts), x)
        if isinstance(x.shortcut, Unmoved):
            return replace(result, shortcut=x.shortcut._replace(value=self.each(formula, x.shortcut.value, **parts)))
        return result

    def result(
        self, expression: Code, permuted: Order = (), like: Term | TensorType | None = None, index: int = 0
    ) -> Value:
        """One of the node's outputs, with the type that the graph gives it. `like` fills in what is not known."""
        dtype, shape = self.output_type(index)
        if like is not None:
            dtype, shape = dtype or like.dtype, like.shape if shape is None else shape
        unknown: PartialShape | None = (None,) * len(permuted) if permuted else None
        return self.let(expression, TensorType(dtype or "float32", unknown if shape is None else shape), permuted)

    def output_type(self, index: int = 0) -> TensorType:
        return self.node.types[index] if index < len(self.node.types) else TensorType("")

    def note(self, text: str) -> None:
        if text not in self.translation.notes:
            self.translation.notes.append(text)

    def remark(self, text: str) -> None:
        """Say what differs from TensorFlow. The layers to which it applies are listed after the text."""
        names = self.translation.left_out.setdefault(text, [])
        if self.node.origin not in names:
            names.append(self.node.origin)

    # Members.

    @property
    def is_general(self) -> bool:
        """Whether the layer's module must serve any call, and so may not be fitted to this one's input."""
        return isinstance(self.node, Layer) and any(tensor in self._general for tensor in self.node.weights.values())

    def fill(
        self, recipe: str, options: Mapping[str, Any] | None = None, tensors: Mapping[str, Tensor] | None = None
    ) -> Fill:
        """From the layer's weights, or from these in their place."""
        assert isinstance(self.node, Layer)
        held = self.node.weights if tensors is None else tensors
        return weights.by_recipe(self.checkpoint, held, recipe, options or {})

    def fill_from(self, **parts: tuple[Constant, Order, Shape]) -> Fill:
        """Where no recipe fits: each of torch's weights, with the order of its axes, and its shape."""
        rules = [{**weights.tensor_rule(self.checkpoint, *part), "to": name} for name, part in parts.items()]
        shapes = {name: part[2] for name, part in parts.items()}
        return Fill(rules, shapes, (), tuple(part[0].tensor for part in parts.values()))

    def built(self, recipe: str, fill: Fill, **settings: Any) -> tuple[str, list[Any], dict[str, Any]]:
        """The class and arguments that the recipe chooses, with these `settings` in the place of the layer's own."""
        build = RECIPES[recipe].build
        assert build is not None
        try:
            made = build({**self.node.attrs, **settings}, fill.shapes)
        except Misfit as misfit:
            raise Unsupported(str(misfit)) from None
        return made.module, list(made.args), dict(made.kwargs)

    def module(self, name: str, /, *args: Any, fill: Fill | None = None, part: str = "", **kwargs: Any) -> Member:
        """The node's module, or one `part` of several. All calls of a shared layer get the same one."""
        node, fill = self.node, fill or Fill()
        if any(tensor.dtype.name == "float64" for tensor in fill.tensors):
            kwargs["dtype"] = torch_dtype("float64")
        constructor = call(name, *args, **kwargs)
        frozen = ("",) if fill.tensors and node.attrs.get("trainable") is False else fill.supplied
        key = (fill.tensors or node.origin, part, ast.dump(constructor), repr(fill.rules))
        member = self._member(key, "module", constructor, f"{node.origin}_{part}" if part else node.origin, fill)
        member.frozen = frozen
        return member

    def stored(self, constant: Constant, order: Order | None = None) -> Value:
        """The tensor that holds it. If there is none yet, a new one has its axes in this order."""
        if constant.tensor not in self.holders:
            order = tuple(range(len(constant.shape))) if order is None else order
            member = self.held(constant, order, tuple(constant.shape[axis] for axis in order))
            self.holders[constant.tensor] = Value(member.code, constant.dtype, constant.shape, as_permuted(order))
        return self.holders[constant.tensor]

    def held(self, constant: Constant, order: Order, shape: Shape) -> Member:
        """A parameter for a weight, and otherwise a buffer. `shape` may add or remove axes of size 1."""
        tensor = constant.tensor
        if tensor.dtype.kind == "string":
            raise Unsupported("it takes strings")
        if (key := (tensor, order, shape)) not in self._shared:
            typed = {} if held_as(constant.dtype) == "float32" else {"dtype": torch_dtype(constant.dtype)}
            kind: MemberKind = "parameter" if constant.is_weight and tensor.dtype.kind == "float" else "buffer"
            owned = {held: name for name, held in getattr(self.node, "weights", {}).items()}
            name = f"{self.node.origin}_{owned[tensor]}" if tensor in owned else tensor.name or tensor.path
            fill = Fill([weights.tensor_rule(self.checkpoint, constant, order, shape)], tensors=(tensor,))
            member = self._member(key, kind, call("torch.zeros", *(shape or [()]), **typed), name, fill)
            member.frozen = ("",) if constant.is_frozen or self.node.attrs.get("trainable") is False else ()
        return self._shared[key]

    def state(self, initial: Code, part: str = "state") -> Member:
        """What the model keeps from call to call, until its `reset_state`. `initial` may be None."""
        self.note("The model keeps state from call to call, in `predict` too, until its `reset_state()`.")
        return self._member((self.node.origin, part), "state", initial, f"{self.node.origin}_{part}", Fill())

    def _member(self, key: object, kind: MemberKind, constructor: Code, name: str, fill: Fill) -> Member:
        if key not in self._shared:
            reference = ast.Name(f"_m{next(self._numbers)}", ast.Load())
            scope = self.node.scope if isinstance(self.node, Layer) else ""
            member = Member(reference, kind, constructor, name, scope, fill.rules)
            self._shared[key] = self.translation.members[reference.id] = member
            for tensor in fill.tensors if kind != "buffer" else ():
                self.copies.setdefault(tensor, set()).add(member)
        return self._shared[key]


def _nodes_to_run(graph: Graph) -> list[Node]:
    """What the outputs and the assignments to state need. Assertions are left out."""
    effects = [name for name in getattr(graph, "effects", ()) if graph.producer(name).kind in ASSIGNS]
    roots, wanted = [*map(node_name, graph.outputs.values()), *effects], set[str]()
    for root in roots:
        list(post_order(root, lambda name: list(map(node_name, graph.nodes[name].inputs)), wanted))
    return [node for node in graph.upstream([*graph.nodes]) if node.name in wanted]


def torch_dtype(name: str) -> Code:
    if name not in DTYPES or DTYPES[name].kind == "string":
        raise Unsupported(f"torch has no {name} tensors")
    return ast.Attribute(code("torch"), held_as(name), ast.Load())
