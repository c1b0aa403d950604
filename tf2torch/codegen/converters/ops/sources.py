"""Constants, variables, new tensors, and ops that give out their input."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from tf2torch.codegen import arithmetic
from tf2torch.codegen.builder import Builder, torch_dtype
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.syntax import call, code, method, source
from tf2torch.codegen.translation import is_member
from tf2torch.codegen.values import Constant, Sizes, Term, Value, held_as, static
from tf2torch.graph import Node, TensorType
from tf2torch.graph.op_table import ASSIGNS
from tf2torch.graph.patterns.values import FROM_VARIABLE


@op("Const HostConst", "dtype value")
def constant(b: Builder, node: Node) -> Term:
    tensor = node.weight if node.weight and node.value and node.weight.shape == node.value.shape else node.value
    if tensor is None:
        raise Unsupported("the file does not hold its values")
    if node.weight and tensor is not node.weight:
        b.remark("These parts of a partitioned variable are constants in the port")
    # A frozen graph does not tell a learned scalar from one in a formula, and the second kind is far more common.
    is_weight = tensor is node.weight and tensor.dtype.kind == "float"
    is_weight &= bool(tensor.shape) or node.kind != "Const" or FROM_VARIABLE in node.attrs
    b.translation.written.add(tensor)
    return Constant(tensor, is_weight, node.attrs.get("trainable") is False)


@op("VarHandleOp Variable VariableV2", "dtype shape container shared_name allowed_devices debug_name")
def variable(b: Builder, node: Node) -> Term:
    if not any(reader.kind in ASSIGNS and not position for reader, position in b.consumers[node.name]):
        return constant(b, node)
    if node.value is None:
        raise Unsupported("the file does not hold the first value of this state")
    values, dtype = node.value.read(), node.value.dtype.name
    if (values != values.flat[0]).any():
        raise Unsupported("it is a state whose first value is not one number")
    first = values.flat[0]
    b.translation.written.add(node.value)
    initial = call("torch.full", values.shape, first) if first else call("torch.zeros", values.shape)
    initial = initial if held_as(dtype) == "float32" else method(initial, "to", torch_dtype(dtype))
    return Value(b.state(initial).code, dtype, values.shape)


@op("ReadVariableOp", "dtype")
def read_variable(b: Builder, node: Node) -> Term:
    held = b.term(0)
    if not isinstance(held, Value):
        return held
    b.step(ast.Assign([name := b.variable("state")], held.code), [name])
    return replace(held, code=name)


@op("AssignVariableOp", "dtype validate_shape")
def assign_variable(b: Builder, node: Node) -> Sequence[Term]:
    held = b.term(0)
    if not (isinstance(held, Value) and isinstance(held.code, ast.Name) and is_member(held.code.id)):
        raise Unsupported("it changes a variable inside a loop or a branch")
    b.step(ast.Assign([held.code], method(b.plain(1), "detach")))
    return []


@op("Identity RefIdentity Snapshot EnsureShape CheckNumerics PlaceholderWithDefault GuaranteeConst Print", "*")
def identity(b: Builder, node: Node) -> Term:
    return b.term(0)


@op("IdentityN")
def identities(b: Builder, node: Node) -> Sequence[Term]:
    return [b.term(at) for at in range(len(node.inputs))]


@op("StopGradient PreventGradient", "message")
def stop_gradient(b: Builder, node: Node) -> Term:
    term = b.term(0)
    return term if arithmetic.is_number(term) or isinstance(term, Sizes) else b.each("x.detach()", b.value(term))


@op("Shape ShapeN VariableShape", "out_type")
def shape(b: Builder, node: Node) -> Sequence[Term]:
    terms = map(b.term, range(len(node.inputs)))
    return [Sizes.of(term.sizes if isinstance(term, Value) else term.shape) for term in terms]


@op("Size Rank", "out_type")
def size(b: Builder, node: Node) -> Term:
    sizes = b.op("Shape", b.term(0), like=TensorType("int32"))
    return Sizes.of((sizes.shape or ())[0]) if node.kind == "Rank" else b.op("Prod", sizes, 0)


@op("Fill", "index_type")
def fill(b: Builder, node: Node) -> Term:
    sizes, filler = b.sizes(0), b.term(1)
    like = TensorType(filler.dtype, static(sizes))
    if not arithmetic.is_number(filler):
        return b.result(method(b.value(filler), "expand", tuple(sizes)), like=like)
    (number,) = b.sizes(filler)
    if "int" in filler.dtype and len(sizes) <= 1 and isinstance(sum(sizes), int) and sum(sizes) <= 8:  # type: ignore[operator]
        return Sizes.of([number] * sizes[0] if sizes else number, filler.dtype)  # type: ignore[operator]
    name = {0: "torch.zeros", 1: "torch.ones"}.get(number if isinstance(number, int | float) else -1)
    arguments = [tuple(sizes)] if name else [tuple(sizes), number]
    return b.result(call(name or "torch.full", *arguments, **b.placement(filler.dtype)), like=like)


@op("ZerosLike OnesLike")
def constant_like(b: Builder, node: Node) -> Value:
    return b.each("torch.zeros_like(x)" if node.kind == "ZerosLike" else "torch.ones_like(x)", b.value())


@op("Range")
def arange(b: Builder, node: Node) -> Term:
    (start,), (stop,), (step,), dtype = *map(b.sizes, range(3)), b.term(0).dtype
    if all(isinstance(end, int) for end in (start, stop, step)) and len(range(start, stop, step)) <= 8:  # type: ignore[arg-type]
        return Sizes.of(list(range(start, stop, step)), dtype)  # type: ignore[arg-type]
    bounds = [start, stop, step] if step != 1 else [start, stop] if start != 0 else [stop]
    keywords = {name: value for name, value in b.placement(dtype).items() if name != "dtype" or "int" not in dtype}
    return b.result(call("torch.arange", *bounds, **keywords), like=TensorType(dtype, (None,)))


@op("LinSpace")
def linspace(b: Builder, node: Node) -> Value:
    bounds = [b.sizes(at)[0] for at in range(3)]
    return b.result(call("torch.linspace", *bounds, **b.placement(b.term(0).dtype)), like=TensorType("", (None,)))


@op("RandomUniform RandomStandardNormal", "dtype seed seed2")
@op("StatelessRandomUniform StatelessRandomUniformV2 StatelessRandomNormal StatelessRandomNormalV2", "dtype")
def random(b: Builder, node: Node) -> Value:
    b.remark("These draw random numbers at every call, and torch's are not TensorFlow's")
    name, sizes, dtype = "torch.rand" if "Uniform" in node.kind else "torch.randn", b.sizes(0), node.attrs["dtype"].name
    result = b.result(call(name, tuple(sizes), **b.placement(dtype)), like=TensorType(dtype, static(sizes)))
    b.random.add(source(result.code))
    return result


@op("MatrixDiagV2 MatrixDiagV3", "align")
def diagonal(b: Builder, node: Node) -> Term:
    x, limits = b.term(0), [b.integers(at) for at in range(1, 4)]
    if x.shape is None or limits[0] != [0] or b.sizes(4) != [0] or {*limits[1], *limits[2]} - {-1, x.shape[-1]}:
        raise Unsupported("there is no translation of diagonals off the main one, or of padding")
    return b.op("MatrixDiag", x)


@op("OneHot", "axis")
def one_hot(b: Builder, node: Node) -> Term:
    ids, (depth,), (on,), (off,) = b.plain(), b.sizes(1), b.sizes(2), b.sizes(3)
    # F.one_hot refuses an index out of range, for which TensorFlow gives zeros.
    hits = code("ids.unsqueeze(-1) == torch.arange(depth, device=ids.device)", ids=ids, depth=depth)
    like = TensorType("bool", None if ids.shape is None else (*ids.shape, *static([depth])))
    chosen = b.let(hits, like) if (on, off) == (1, 0) else b.let(call("torch.where", hits, on, off), like)
    result = b.cast(chosen, b.term(2).dtype)
    if (axis := node.attrs.get("axis", -1)) == -1:
        return result
    return b.op("Transpose", result, [*range(axis), ids.rank, *range(axis, ids.rank)])
