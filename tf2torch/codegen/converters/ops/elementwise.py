"""Ops that work on each number alone, or on numbers at the same place."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from tf2torch.codegen import arithmetic
from tf2torch.codegen.builder import Builder, torch_dtype
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.syntax import Code, code, method, shortest
from tf2torch.codegen.values import Constant, Order, Sizes, Term, Value
from tf2torch.graph import Node, TensorType
from tf2torch.importers.keras.shapes import broadcast

_SAME_NAME = """
Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Digamma Erf Erfc Erfinv Exp Expm1 Floor Lgamma Log Log1p Reciprocal
Round Rsqrt Sigmoid Sign Sin Sinh Sqrt Square Tan Tanh Angle Real Imag IsNan IsInf IsFinite
"""
UNARY = {
    **{kind: f"torch.{kind.lower()}(x)" for kind in _SAME_NAME.split()},
    **{kind: f"F.{kind.lower()}(x)" for kind in ("Relu", "Relu6", "Elu", "Selu", "Softplus", "Softsign")},
    "Neg": "-x",
    "Inv": "1 / x",
    "Rint": "torch.round(x)",
    "LogicalNot": "~x",
    "Invert": "~x",
    "ComplexAbs": "torch.abs(x)",
    "Conj": "torch.conj_physical(x)",
}
_COMPARISONS = {"Equal": "==", "NotEqual": "!=", "Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">="}
_OPERATORS = {
    **_COMPARISONS, "Add": "+", "AddV2": "+", "Sub": "-", "Mul": "*", "RealDiv": "/", "FloorDiv": "//", "FloorMod": "%",
    "Pow": "**", "LogicalAnd": "&", "LogicalOr": "|", "LogicalXor": "^", "BitwiseAnd": "&", "BitwiseOr": "|",
    "BitwiseXor": "^", "LeftShift": "<<", "RightShift": ">>",
}  # fmt: skip
_WITH_NUMBERS = {**{kind: f"a {sign} b" for kind, sign in _OPERATORS.items()}, "SquaredDifference": "(a - b) ** 2"}
_OF_TENSORS = {
    "Maximum": "torch.maximum(a, b)",
    "Minimum": "torch.minimum(a, b)",
    "Atan2": "torch.atan2(a, b)",
    "Complex": "torch.complex(a, b)",
    "Mod": "torch.fmod(a, b)",
    "TruncateMod": "torch.fmod(a, b)",
    "TruncateDiv": "torch.div(a, b, rounding_mode='trunc')",
    "DivNoNan": "torch.where(b == 0, 0, a / b.masked_fill(b == 0, 1))",
    "MulNoNan": "torch.where(b == 0, 0, a * b)",
    "Xlogy": "torch.xlogy(a, b)",
    "Xdivy": "torch.where(a == 0, 0, a / b)",
    "LogAddExp": "torch.logaddexp(a, b)",
}
_NEUTRAL = {"Add": 0, "AddV2": 0, "Sub": 0, "Mul": 1}
_NARROW = ("uint8", "int8", "int16")


def _joined(b: Builder, expression: Code, order: Order, dtype: str = "") -> Value:
    terms = [b.term(at) for at in range(len(b.node.inputs))]
    shapes = [term.shape for term in terms if term.shape is not None]
    dtypes = [term.dtype for term in terms if term.dtype != "bool"] or ["bool"]
    dtype = dtype or next((one for one in dtypes if "int" not in one), dtypes[0])
    return b.result(expression, order, TensorType(dtype, broadcast(shapes) if len(shapes) == len(terms) else None))


@op(" ".join(UNARY))
def unary(b: Builder, node: Node) -> Value:
    x = b.value()
    dtype = "bool" if node.kind.startswith("Is") else b.output_type().dtype or x.dtype
    result = b.each(UNARY[node.kind], x)
    return result if dtype == x.dtype else Value(result.code, dtype, result.shape, result.permuted)


@op("LeakyRelu", "alpha")
def leaky_relu(b: Builder, node: Node) -> Value:
    return b.each("F.leaky_relu(x, slope)", b.value(), slope=shortest(node.attrs.get("alpha", 0.2)))


@op(" ".join([*_WITH_NUMBERS, *_OF_TENSORS, "Div"]), "incompatible_shape_error")
def binary(b: Builder, node: Node) -> Value:
    kind, terms = node.kind, [b.term(0), b.term(1)]
    if kind == "Div":
        kind = "TruncateDiv" if "int" in terms[0].dtype else "RealDiv"
    if kind in ("Maximum", "Minimum") and any(map(arithmetic.is_number, terms)):
        terms.sort(key=lambda term: (arithmetic.is_number(term), -len(term.shape or ())))
        (x, limit), order = b.aligned(*terms)
        return _joined(b, method(x, "clamp", **{"min" if kind == "Maximum" else "max": limit}), order)
    if kind in _NEUTRAL and isinstance(terms[0], Value) and not terms[1].shape and arithmetic.is_number(terms[1]):
        (number,) = b.sizes(terms[1])
        if number == _NEUTRAL[kind] and terms[0].dtype == (b.output_type().dtype or terms[1].dtype):
            return replace(terms[0], mask=None)
        if kind.startswith("Add") and isinstance(number, int | float) and number < 0:
            kind, terms[1] = "Sub", Sizes.of(-number, terms[1].dtype)
    (left, right), order = b.aligned(*terms, scalars=kind in _WITH_NUMBERS)
    expression = code(_WITH_NUMBERS.get(kind) or _OF_TENSORS[kind], a=left, b=right)
    if (dtype := b.output_type().dtype) in _NARROW and kind in ("Add", "AddV2", "Sub", "Mul", "LeftShift"):
        expression = _wrapped(expression, dtype)
    return _joined(b, expression, order, "bool" if kind in _COMPARISONS else "")


@op("AddN")
def add_n(b: Builder, node: Node) -> Value:
    parts, order = b.aligned(*range(len(node.inputs)))
    return _joined(b, reduce(lambda left, right: code("a + b", a=left, b=right), parts), order)


@op("BiasAdd BiasAddV1", "data_format")
def bias_add(b: Builder, node: Node) -> Term:
    bias = b.term(1)
    if node.attrs.get("data_format") == "NCHW":
        bias = b.op("Reshape", bias, [-1, *[1] * (b.value().rank - 2)], like=TensorType(bias.dtype))
    return b.op("AddV2", b.term(0), bias)


@op("ClipByValue")
def clip(b: Builder, node: Node) -> Value:
    (x, low, high), order = b.aligned(0, 1, 2, scalars=all(arithmetic.is_number(b.term(at)) for at in (1, 2)))
    return _joined(b, method(x, "clamp", low, high), order)


@op("Select SelectV2")
def select(b: Builder, node: Node) -> Term:
    condition, first = b.term(0), b.term(1)
    if node.kind == "Select" and len(condition.shape or ()) == 1 < len(first.shape or ()):  # it picks whole rows
        sizes = [-1, *[1] * (len(first.shape or ()) - 1)]
        condition = b.op("Reshape", condition, sizes, like=TensorType("bool"))
    (test, yes, no), order = b.aligned(b.value(condition), 1, 2)
    if arithmetic.is_number(condition):
        (yes, no), order = b.aligned(1, 2)
        test = b.plain(condition).code
    return _joined(b, code("torch.where(test, yes, no)", test=test, yes=yes, no=no), order, first.dtype)


def _wrapped(x: Code, dtype: str) -> Code:
    return code(f"x.to(torch.{dtype}).long()", x=x)


@op("Cast", "SrcT DstT", only={"Truncate": False})
def cast(b: Builder, node: Node) -> Term:
    given, dtype = b.term(0), node.attrs["DstT"].name
    torch_dtype(dtype)
    if "float16" in dtype:
        b.remark("The port computes in float32 where the graph has half precision")
    if isinstance(given, Constant) and not given.is_weight:
        return b.constant(given.array.astype(node.attrs["DstT"].numpy), dtype, given.tensor.path)
    if isinstance(given, Constant) and {given.dtype, dtype} <= {"float16", "bfloat16", "float32"}:
        return given
    x = b.value(given)
    if "complex" in x.dtype and "complex" not in dtype:
        x = b.let(
            code("x.real", x=x), TensorType("float32" if x.dtype == "complex64" else "float64", x.shape), x.permuted
        )
    if dtype in _NARROW and x.dtype not in (dtype, "bool"):
        return b.let(_wrapped(x.code, dtype), TensorType(dtype, x.shape), x.permuted)
    return b.cast(x, dtype)


@op("Bitcast", "type")
def bitcast(b: Builder, node: Node) -> Value:
    """Keras 3's argmax reads the sign of a zero so."""
    x, dtype = b.value(), node.attrs["type"].name
    if (x.dtype, dtype) not in (("float32", "int32"), ("float64", "int64")):
        raise Unsupported(f"it reads {x.dtype} as {dtype}")
    return b.let(
        code("x.view(dtype).long()", x=x, dtype=code(f"torch.{dtype}")), TensorType(dtype, x.shape), x.permuted
    )


@op("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars", "min max num_bits narrow_range")
def fake_quant(b: Builder, node: Node) -> Value:
    low, high = (
        (float(b.array(at)) for at in (1, 2)) if len(node.inputs) > 1 else (node.attrs["min"], node.attrs["max"])
    )
    first, last = int(node.attrs.get("narrow_range", False)), 2 ** node.attrs.get("num_bits", 8) - 1
    if high <= low:
        raise Unsupported("its range is empty")
    scale = (high - low) / (last - first)
    zero = min(max(int(first - low / scale + 0.5), first), last)
    formula = "torch.fake_quantize_per_tensor_affine(x, scale, zero, first, last)"
    return b.each(formula, b.value(), scale=scale, zero=zero, first=first, last=last)
