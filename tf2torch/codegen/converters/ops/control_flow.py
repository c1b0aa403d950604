"""Calls, branches and loops, which become Python's own, and the lists that loops fill."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from tf2torch.codegen import arithmetic
from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.syntax import Code, as_code, call, code, names_in, source, statements
from tf2torch.codegen.translation import Step, needed
from tf2torch.codegen.values import Sizes, Symbol, Term, Value
from tf2torch.graph import Function, Node, TensorType, index_of
from tf2torch.graph.op_table import SWITCH

_LIST = "variant"  # the dtype of a list. It is a dict by position, since a loop may fill it in any order


def _function(b: Builder, attribute: str) -> Function:
    return b.functions[b.node.attrs[attribute].name]


def _operands(b: Builder, first: int = 0) -> list[Term]:
    return [b.term(at) for at in range(first, len(b.node.inputs))]


def _body(steps: list[Step], last: ast.stmt) -> list[ast.stmt]:
    return [*(step.statement for step in needed(steps, names_in(last))), last]


def _assignment(names: Sequence[ast.Name], values: Sequence[Code]) -> ast.stmt:
    if not names:
        return ast.Pass()
    return (
        ast.Assign([names[0]], values[0])
        if len(names) == 1
        else ast.Assign([as_code(tuple(names))], as_code(tuple(values)))
    )


@op("PartitionedCall StatefulPartitionedCall", "*")
def called(b: Builder, node: Node) -> Sequence[Term]:
    return b.run(_function(b, "f"), _operands(b))


@op("If StatelessIf", "*")
def branches(b: Builder, node: Node) -> Sequence[Term]:
    (test,), sides = b.sizes(0), ("then_branch", "else_branch")
    if not isinstance(test, Symbol):
        return b.run(_function(b, sides[not test]), _operands(b, 1))
    names, bodies = [b.variable() for _ in node.types], []
    for side in sides:
        with b.block() as steps:
            results = [b.plain(term).code for term in b.run(_function(b, side), _operands(b, 1))]
        bodies.append(_body(steps, _assignment(names, results)))
    b.step(ast.If(test.code, *bodies), names)
    return [Value(name, *given) for name, given in zip(names, node.types, strict=True)]


@op("Switch RefSwitch")
def switch(b: Builder, node: Node) -> Sequence[Term]:
    """Both of TF1's branches run, and their Merge chooses."""
    return [b.term(0)] * 2


@op("Merge RefMerge")
def merge(b: Builder, node: Node) -> Term:
    guards = [_guards(b, tensor) for tensor in node.inputs]
    for test, side in guards[0].items() if len(guards) == 2 else ():
        if guards[1].get(test) == 1 - side:
            (truth,) = b.sizes(b.terms[test])
            if not isinstance(truth, Symbol):
                return b.term(int(bool(truth) != side))
            chosen = code("yes if test else no", test=truth, yes=b.plain(1 - side), no=b.plain(side))
            return b.result(chosen, like=TensorType(b.term(0).dtype))
    raise Unsupported("it is part of a loop inside a loop, or does not join the two sides of one branch")


def _guards(b: Builder, tensor: str) -> dict[str, int]:
    """The predicates of the branches that lead to this tensor, the nearest first, with the side that is taken."""
    found: dict[str, int] = {}
    pending, seen = [tensor], {tensor}
    for current in pending:
        node = b.graph.producer(current)
        if node.kind in SWITCH:
            found.setdefault(node.inputs[1], index_of(current))
        sources = [*node.inputs, *(f"{name}:0" for name in node.controls)]
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return {test: side for test, side in found.items() if test in b.terms}


@op("While StatelessWhile", "*")
def loop(b: Builder, node: Node) -> Sequence[Term]:
    body, initial = _function(b, "body"), _operands(b)
    pairs = zip(body.inputs.values(), body.outputs.values(), strict=True)
    changing = [at for at, (given, made) in enumerate(pairs) if _passed_on(body, made) != given]
    counters = {at for at in changing if arithmetic.is_number(initial[at]) and "float" not in initial[at].dtype}
    counters = {at for at in counters if not initial[at].shape}
    names = {
        at: b.variable("step" if at in counters else "items" if initial[at].dtype == _LIST else "state")
        for at in changing
    }
    terms = list(initial)
    for at, name in names.items():
        first = as_code(b.sizes(initial[at])[0]) if at in counters else b.plain(initial[at]).code
        b.step(ast.Assign([name], first), [name])
        like = Value(name, initial[at].dtype, None if initial[at].dtype == _LIST else node.types[at].shape)
        terms[at] = Sizes.of(Symbol(name), like.dtype) if at in counters else like
    with b.block() as checks:
        (test,) = b.sizes(b.run(_function(b, "cond"), terms)[0])
    with b.block() as steps:
        results = b.run(body, terms)
        values = {at: as_code(b.sizes(results[at])[0]) if at in counters else b.plain(results[at]).code for at in names}
    moved = [at for at in names if source(values[at]) != names[at].id]
    turn = _body(steps, _assignment([names[at] for at in moved], [values[at] for at in moved]))
    check = _body(checks, *statements("if not test:\n    break", test=test))
    b.step(ast.While(as_code(test), turn, []) if len(check) == 1 else ast.While(code("True"), [*check, *turn], []))
    return terms


def _passed_on(function: Function, tensor: str) -> str:
    while (node := function.producer(tensor)).kind == "Identity":
        tensor = node.inputs[0]
    return tensor


_LIST_ATTRS = "element_dtype shape_type num_elements resize_if_index_out_of_bounds"
_ARRAY_ATTRS = (
    "dtype element_shape element_shape_except0 dynamic_size clear_after_read identical_element_shapes tensor_array_name"
)


def _list(b: Builder, expression: Code) -> Value:
    b.step(ast.Assign([name := b.variable("items")], expression), [name])
    return Value(name, _LIST, None)


@op("TensorListReserve EmptyTensorList", _LIST_ATTRS)
def new_list(b: Builder, node: Node) -> Value:
    return _list(b, code("{}"))


@op("TensorListFromTensor", _LIST_ATTRS)
def list_of(b: Builder, node: Node) -> Value:
    return _list(b, code("dict(enumerate(x))", x=b.plain()))


@op("TensorListGetItem TensorArrayReadV3", f"{_LIST_ATTRS} dtype")
def get_item(b: Builder, node: Node) -> Value:
    b.step(ast.Assign([item := b.variable("item")], code("items[at]", items=b.value(), at=b.sizes(1)[0])), [item])
    return b.result(item)


@op("TensorListSetItem TensorArrayWriteV3 TensorListPushBack", _LIST_ATTRS)
def set_item(b: Builder, node: Node) -> Term:
    items, is_pushed = b.value(), node.kind == "TensorListPushBack"
    at = call("len", items) if is_pushed else b.sizes(1)[0]
    b.step(statements("items[at] = x", items=items, at=at, x=b.plain(1 if is_pushed else 2))[0])
    return b.term(3) if node.kind == "TensorArrayWriteV3" else items


@op("TensorListStack TensorListConcatV2 TensorArrayConcatV3", f"{_LIST_ATTRS} {_ARRAY_ATTRS}")
def stack_list(b: Builder, node: Node) -> Value:
    name, at = "torch.stack" if "Stack" in node.kind else "torch.cat", b.variable("at")
    return b.result(code(f"{name}([items[at] for at in sorted(items)])", items=b.value(), at=at))


@op("TensorListGather TensorArrayGatherV3", f"{_LIST_ATTRS} {_ARRAY_ATTRS}")
def gather_list(b: Builder, node: Node) -> Value:
    return b.result(
        code("torch.stack([items[at] for at in ids.tolist()])", items=b.value(), at=b.variable("at"), ids=b.plain(1))
    )


@op("TensorListLength TensorArraySizeV3")
def length(b: Builder, node: Node) -> Term:
    return Sizes.of(Symbol(b.assign(call("len", b.value()), "size")))


@op("TensorArrayV3", _ARRAY_ATTRS)
def new_array(b: Builder, node: Node) -> Sequence[Term]:
    """The second output only puts TF1's ops in order."""
    return [_list(b, code("{}")), Sizes.of(0, "int32")]


@op("TensorArrayScatterV3")
def scatter_array(b: Builder, node: Node) -> Term:
    b.step(
        statements("items.update(zip(ids.tolist(), x, strict=True))", items=b.value(), ids=b.plain(1), x=b.plain(2))[0]
    )
    return b.term(3)
