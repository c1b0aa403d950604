"""Functions of `keras.ops` and of TensorFlow that were used as layers. Most become one of TensorFlow's ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.layers.activations import FORMULAS
from tf2torch.codegen.converters.ops.elementwise import UNARY
from tf2torch.codegen.converters.ops.images import resized
from tf2torch.codegen.converters.ops.slicing import indexed
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import call, code, method
from tf2torch.codegen.values import Sizes, Term, Value
from tf2torch.common.dtypes import DTYPES
from tf2torch.graph import Layer, Operand, TensorType

_UNARY = {
    **{kind.lower(): formula for kind, formula in UNARY.items() if kind.istitle() and not kind.startswith("Is")},
    **{f"arc{kind[1:].lower()}": UNARY[kind] for kind in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    **{name: FORMULAS[name] for name in ("silu", "log_sigmoid", "hard_sigmoid", "hard_silu", "hard_tanh")},
    "absolute": "torch.abs(x)", "negative": "-x", "log2": "torch.log2(x)", "log10": "torch.log10(x)",
    "logical_not": "~x.bool()", "stop_gradient": "x.detach()", "copy": "x",
}  # fmt: skip
for _name in (
    "neg",
    "inv",
    "rint",
    "abs",
    "elu",
    "round",
    "angle",
    "real",
    "imag",
    "conj",
    "invert",
    "lgamma",
    "digamma",
):
    del _UNARY[_name]
# Each with its settings, and their defaults.
_WITH_SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "elu": ("F.elu(x, alpha)", {"alpha": 1.0}),
    "celu": ("F.celu(x, alpha)", {"alpha": 1.0}),
    "leaky_relu": ("F.leaky_relu(x, negative_slope)", {"negative_slope": 0.2}),
    "round": ("torch.round(x, decimals=decimals)", {"decimals": 0}),
    "nan_to_num": ("x.nan_to_num(nan, posinf, neginf)", {"nan": 0.0, "posinf": None, "neginf": None}),
    "tril": ("x.tril(k)", {"k": 0}),
    "triu": ("x.triu(k)", {"k": 0}),
    "sort": ("x.sort(axis).values", {"axis": -1}),
    "swapaxes": ("x.transpose(axis1, axis2)", {"axis1": 0, "axis2": 0}),
    "moveaxis": ("x.movedim(source, destination)", {"source": 0, "destination": 0}),
    "ravel": ("x.flatten()", {}),
}
_BINARY = {
    "ops.add": "AddV2", "ops.subtract": "Sub", "ops.multiply": "Mul", "ops.divide": "RealDiv", "ops.mod": "FloorMod",
    "ops.divide_no_nan": "DivNoNan", "ops.floor_divide": "FloorDiv", "ops.power": "Pow", "ops.maximum": "Maximum",
    "ops.minimum": "Minimum", "ops.arctan2": "Atan2", "ops.logaddexp": "LogAddExp", "ops.equal": "Equal",
    "ops.not_equal": "NotEqual", "ops.less": "Less", "ops.less_equal": "LessEqual", "ops.greater": "Greater",
    "ops.greater_equal": "GreaterEqual", "ops.logical_and": "LogicalAnd", "ops.logical_or": "LogicalOr",
    "ops.logical_xor": "LogicalXor", "ops.matmul": "BatchMatMulV2", "tf.squared_difference": "SquaredDifference",
}  # fmt: skip
_REDUCTIONS = {
    "sum": "Sum", "mean": "Mean", "max": "Max", "min": "Min", "prod": "Prod", "any": "Any", "all": "All", "std": "Std",
    "var": "Variance", "logsumexp": "LogSumExp",
}  # fmt: skip
# These take the op's operands, in order. The rest of their arguments are its attributes.
_DIRECT = {
    "ops.reshape": ("Reshape", "x newshape"), "ops.broadcast_to": ("BroadcastTo", "x shape"),
    "tf.slice": ("Slice", "input_ begin size"), "ops.slice": ("Slice", "inputs start_indices shape"),
    "tf.bias_add": ("BiasAdd", "value bias", "data_format"), "tf.ensure_shape": ("Identity", "x", "shape"),
    "tf.depth_to_space": ("DepthToSpace", "input", "block_size data_format"),
    "tf.shape": ("Shape", "input", "out_type"),
    "tf.space_to_depth": ("SpaceToDepth", "input", "block_size data_format"),
    "tf.matmul": ("BatchMatMulV2", "a b", "transpose_a transpose_b"), "tf.top_k": ("TopKV2", "input k", "sorted"),
    "tf.cumsum": ("Cumsum", "x axis", "exclusive reverse"), "ops.top_k": ("TopKV2", "x k", "sorted"),
}  # fmt: skip


def _named(names: Any) -> str:
    return " ".join(f"ops.{name}" for name in names)


def _tensor(b: Builder, name: str = "x") -> Value:
    assert isinstance(b.node, Layer)
    return b.value(b.literal(b.node.kwargs[name]))


def _axes(x: Value, axis: Any) -> list[int]:
    return list(range(x.rank)) if axis is None else list(axis) if isinstance(axis, list | tuple) else [axis]


def _typed(b: Builder, result: Term, dtype: Any) -> Term:
    if dtype is None:
        return result
    if str(dtype) not in DTYPES:
        raise Unsupported(f"there is no translation of dtype={dtype!r:.40}")
    return b.op("Cast", result, like=TensorType(str(dtype), result.shape), DstT=DTYPES[str(dtype)])


@layer(_named(_UNARY), arguments="x")
def unary(b: Builder, node: Layer) -> Value:
    x = _tensor(b)
    return b.result(code(_UNARY[node.kind[4:]], x=x), x.permuted, x)


@layer(_named(_WITH_SETTINGS), arguments=" ".join(["x", *(key for _, keys in _WITH_SETTINGS.values() for key in keys)]))
def with_settings(b: Builder, node: Layer) -> Value:
    formula, defaults = _WITH_SETTINGS[node.kind[4:]]
    x = _tensor(b)
    x = x if formula.startswith(("F.", "torch.")) else b.plain(x)
    return b.result(
        code(formula, x=x, **{key: node.kwargs.get(key, value) for key, value in defaults.items()}), x.permuted
    )


@layer("ops.gelu", arguments="x approximate")
def gelu(b: Builder, node: Layer) -> Value:
    return b.each(FORMULAS["gelu_approximate" if node.kwargs.get("approximate", True) else "gelu"], _tensor(b))


@layer("ops.softmax ops.log_softmax", arguments="x axis")
def softmax(b: Builder, node: Layer) -> Value:
    x, axis = _tensor(b), node.kwargs.get("axis", -1)
    if isinstance(axis, int):
        return b.let(method(x, node.kind[4:], x.dim(axis)), x)
    formula = "(x - x.logsumexp(dims, keepdim=True))" + ".exp()" * (node.kind == "ops.softmax")
    return b.let(code(formula, x=x, dims=x.dims(_axes(x, axis))), x)


@layer(" ".join(_BINARY), arguments="x1 x2 x y")
def binary(b: Builder, node: Layer) -> Term:
    operands = [b.literal(node.kwargs[name]) for name in (("x1", "x2") if "x1" in node.kwargs else "xy")]
    if "Logical" in _BINARY[node.kind]:
        operands = [b.cast(x, "bool") if isinstance(x, Value) else x for x in operands]
    if node.kind == "ops.divide" and all("int" in term.dtype for term in operands):
        return b.op("RealDiv", *operands, like=b.output_type()._replace(dtype="float32"))
    return b.op(_BINARY[node.kind], *operands)


for _kind, (_, *_names) in _DIRECT.items():

    @layer(_kind, arguments=" ".join(_names))
    def direct(b: Builder, node: Layer) -> Sequence[Term]:
        kind, operands, *attributes = _DIRECT[node.kind]
        attrs = {name: node.kwargs[name] for name in " ".join(attributes).split() if node.kwargs.get(name) is not None}
        return b.ops(kind, [node.kwargs[name] for name in operands.split()], node.types, attrs)


@layer(_named(_REDUCTIONS), arguments="x axis keepdims")
def reduction(b: Builder, node: Layer) -> Term:
    kind, term = _REDUCTIONS[node.kind[4:]], b.literal(node.kwargs["x"])
    if isinstance(term, Value) and (
        kind in ("Any", "All") or ("float" in b.output_type().dtype and "float" not in term.dtype)
    ):
        term = b.cast(term, "bool" if kind in ("Any", "All") else "float32")
    axis = node.kwargs.get("axis")
    axes = _axes(b.value(term), axis) if axis is None else axis
    return b.op(kind, term, axes, keep_dims=bool(node.kwargs.get("keepdims")))


@layer("ops.argmax ops.argmin tf.argmax tf.argmin", arguments="x input axis keepdims output_type")
def arg_max(b: Builder, node: Layer) -> Term:
    x, axis = _tensor(b, "x" if "x" in node.kwargs else "input"), node.kwargs.get("axis")
    if axis is None or node.kwargs.get("keepdims"):
        return b.result(method(b.plain(x), node.kind[-6:], axis, keepdim=bool(node.kwargs.get("keepdims"))))
    return b.op("ArgMax" if node.kind.endswith("max") else "ArgMin", x, axis)


@layer("ops.cast tf.convert_to_tensor ops.convert_to_tensor", arguments="x value dtype")
def cast(b: Builder, node: Layer) -> Term:
    return _typed(b, b.literal(node.kwargs.get("x", node.kwargs.get("value"))), node.kwargs.get("dtype"))


@layer("ops.zeros_like ops.ones_like", arguments="x dtype")
def constant_like(b: Builder, node: Layer) -> Term:
    return _typed(b, b.each(f"torch.{node.kind[4:]}(x)", _tensor(b)), node.kwargs.get("dtype"))


@layer("ops.clip", arguments="x x_min x_max")
def clip(b: Builder, node: Layer) -> Term:
    return b.op("ClipByValue", *(node.kwargs[name] for name in ("x", "x_min", "x_max")))


@layer("ops.where", arguments="condition x1 x2")
def where(b: Builder, node: Layer) -> Term:
    if node.kwargs.get("x1") is None:
        raise Unsupported("there is no translation of `where` with one operand")
    return b.op("SelectV2", b.cast(_tensor(b, "condition"), "bool"), node.kwargs["x1"], node.kwargs["x2"])


@layer("ops.transpose", arguments="x axes")
def transpose(b: Builder, node: Layer) -> Term:
    x = _tensor(b)
    return b.op("Transpose", x, node.kwargs.get("axes") or list(range(x.rank))[::-1])


@layer("ops.expand_dims", arguments="x axis")
def expand_dims(b: Builder, node: Layer) -> Term:
    result, axis = b.literal(node.kwargs["x"]), node.kwargs["axis"]
    axes = [axis] if isinstance(axis, int) else sorted(one % (len(result.shape or ()) + len(axis)) for one in axis)
    for one in axes:
        result = b.op("ExpandDims", result, one, like=TensorType(result.dtype))
    return result


@layer("ops.squeeze", arguments="x axis")
def squeeze(b: Builder, node: Layer) -> Term:
    x, axis = _tensor(b), node.kwargs.get("axis")
    return b.op("Squeeze", x, squeeze_dims=[] if axis is None else _axes(x, axis))


@layer("ops.concatenate ops.stack tf.add_n", arguments="xs x inputs axis")
def join(b: Builder, node: Layer) -> Term:
    parts, axis = (
        next(node.kwargs[name] for name in ("xs", "x", "inputs") if name in node.kwargs),
        node.kwargs.get("axis", 0),
    )
    if node.kind == "ops.concatenate":
        return b.op("ConcatV2", *parts, axis)
    return b.op("Pack", *parts, axis=axis) if node.kind == "ops.stack" else b.op("AddN", *parts)


@layer("ops.unstack", arguments="x num axis")
def unstack(b: Builder, node: Layer) -> Sequence[Term]:
    return b.ops("Unpack", [node.kwargs["x"]], node.types, {"axis": node.kwargs.get("axis", 0), "num": len(node.types)})


@layer("ops.split tf.split", arguments="x value axis indices_or_sections num_or_size_splits")
def split(b: Builder, node: Layer) -> Sequence[Term]:
    is_keras = node.kind == "ops.split"
    x, axis = _tensor(b, "x" if is_keras else "value"), node.kwargs.get("axis", 0)
    parts = node.kwargs["indices_or_sections" if is_keras else "num_or_size_splits"]
    if isinstance(parts, int):
        return b.ops("Split", [axis, x], node.types, {"num_split": parts})
    lengths = [*(end - start for start, end in zip([0, *parts], parts, strict=False)), -1] if is_keras else parts
    return b.ops("SplitV", [x, lengths, axis], node.types, {"num_split": len(lengths)})


@layer("ops.tile", arguments="x repeats")
def tile(b: Builder, node: Layer) -> Term:
    x, times = _tensor(b), b.sizes(b.literal(node.kwargs["repeats"]))
    if len(times) > len(x.shape or times):
        return b.result(method(b.plain(x), "repeat", *times))
    return b.op("Tile", x, [1] * (len(x.shape or times) - len(times)) + times)


@layer("ops.repeat", arguments="x repeats axis")
def repeat(b: Builder, node: Layer) -> Value:
    x, axis, given = _tensor(b), node.kwargs.get("axis"), b.literal(node.kwargs["repeats"])
    times = b.plain(given) if given.shape else b.sizes(given)[0]
    if axis is None:
        return b.result(method(b.plain(x), "repeat_interleave", times))
    return b.result(method(x, "repeat_interleave", times, x.dim(axis)), x.permuted)


@layer("ops.flip", arguments="x axis")
def flip(b: Builder, node: Layer) -> Term:
    return b.op("ReverseV2", x := _tensor(b), _axes(x, node.kwargs.get("axis")))


@layer("ops.roll ops.cumsum ops.cumprod", arguments="x shift axis")
def along(b: Builder, node: Layer) -> Term:
    if node.kwargs.get("axis") is None:
        raise Unsupported("there is no translation of axis=None")
    shift = [node.kwargs["shift"]] if node.kind == "ops.roll" else []
    return b.op(node.kind[4:].title(), node.kwargs["x"], *shift, node.kwargs["axis"])


@layer("ops.get_item", arguments="x key")
def get_item(b: Builder, node: Layer) -> Term:
    def number(item: Any) -> Any:
        if isinstance(item, slice):
            return slice(*map(number, (item.start, item.stop, item.step)))
        return b.sizes(item)[0] if isinstance(item, Operand) else item

    given, key = b.literal(node.kwargs["x"]), node.kwargs["key"]
    if any(isinstance(item, list) or (isinstance(item, Operand) and b.term(item).shape != ()) for item in key):
        raise Unsupported("there is no translation of an index that is an array")
    if isinstance(given, Sizes) and not any(isinstance(leaf, Operand) for leaf in key):
        return Sizes.of(given.array[tuple(key)], given.dtype)
    return indexed(b, b.value(given), list(map(number, key)))


@layer("ops.take tf.gather", arguments="x params indices axis batch_dims")
def take(b: Builder, node: Layer) -> Term:
    given, axis, batch = (
        node.kwargs.get("x", node.kwargs.get("params")),
        node.kwargs.get("axis"),
        node.kwargs.get("batch_dims", 0),
    )
    if axis is None and node.kind == "ops.take":
        given = b.op("Reshape", given, [-1], like=TensorType(""))
    return b.op("GatherV2", given, node.kwargs["indices"], batch if axis is None else axis, batch_dims=batch)


@layer("ops.take_along_axis", arguments="x indices axis")
def take_along_axis(b: Builder, node: Layer) -> Value:
    return b.result(
        call("torch.take_along_dim", b.plain(_tensor(b)), b.plain(_tensor(b, "indices")), node.kwargs.get("axis"))
    )


@layer("ops.one_hot", arguments="x num_classes axis dtype", only={"sparse": False})
def one_hot(b: Builder, node: Layer) -> Term:
    ids, axis = b.cast(_tensor(b), "int64"), node.kwargs.get("axis", -1)
    result = b.op(
        "OneHot", ids, node.kwargs["num_classes"], 1.0, 0.0, axis=axis if axis == -1 else axis % (ids.rank + 1)
    )
    return _typed(b, result, node.kwargs.get("dtype"))


@layer("ops.pad tf.pad", arguments="x tensor pad_width paddings mode constant_values")
def pad(b: Builder, node: Layer) -> Term:
    given, mode = node.kwargs, node.kwargs.get("mode", "constant").upper()
    x = _tensor(b, "x" if "x" in given else "tensor")
    amounts = b.sizes(b.literal(given.get("pad_width", given.get("paddings"))))
    amounts *= 2 * x.rank // len(amounts)
    if mode == "CONSTANT":
        return b.op("PadV2", x, amounts, given.get("constant_values") or 0)
    if mode not in ("REFLECT", "SYMMETRIC"):
        raise Unsupported(f"there is no translation of mode={mode!r:.40}")
    return b.op("MirrorPad", x, amounts, mode=mode)


@layer("ops.einsum", arguments="operands subscripts")
def einsum(b: Builder, node: Layer) -> Term:
    return b.op("Einsum", *node.kwargs["operands"], equation=node.kwargs["subscripts"])


@layer("ops.tensordot ops.dot ops.outer", arguments="x1 x2 axes")
def tensordot(b: Builder, node: Layer) -> Value:
    left, right, axes = b.plain(_tensor(b, "x1")), b.plain(_tensor(b, "x2")), node.kwargs.get("axes", 2)
    if node.kind == "ops.outer":
        return b.result(code("torch.outer(a.flatten(), b.flatten())", a=left, b=right))
    if node.kind == "ops.dot":
        axes = [-1, -min(right.rank, 2)]
    dims = axes if isinstance(axes, int) else [_axes(left, side) for side in axes]
    return b.result(call("torch.tensordot", left, right, dims))


@layer("ops.normalize tf.l2_normalize", arguments="x axis order epsilon")
def normalize(b: Builder, node: Layer) -> Value:
    x, given = _tensor(b), node.kwargs
    eps = given.get("epsilon") or 1e-7 if node.kind == "ops.normalize" else given["epsilon"] ** 0.5
    order = {"p": given["order"]} if given.get("order", 2) != 2 else {}
    return b.let(call("F.normalize", x, **order, dim=x.dims(_axes(x, given.get("axis"))), eps=eps), x)


@layer("ops.norm tf.norm", arguments="x tensor ord axis keepdims")
def norm(b: Builder, node: Layer) -> Value:
    x, order = b.plain(_tensor(b, "x" if "x" in node.kwargs else "tensor")), node.kwargs.get("ord")
    axes, order = _axes(x, node.kwargs.get("axis")), 2 if order in (None, "euclidean", "fro") else order
    if len(axes) > 1 and node.kwargs.get("ord") not in (None, "euclidean", "fro"):
        raise Unsupported("there is no translation of this norm of a matrix")
    return b.result(call("torch.linalg.vector_norm", x, order, x.dims(axes), keepdim=bool(node.kwargs.get("keepdims"))))


@layer(
    "tf.resize ops.image.resize",
    arguments="images size method interpolation antialias data_format fill_mode fill_value",
    only=dict.fromkeys(("preserve_aspect_ratio", "crop_to_aspect_ratio", "pad_to_aspect_ratio"), False),
)
def resize(b: Builder, node: Layer) -> Value:
    given = node.kwargs
    x = b.value(_tensor(b, "images"), 4)
    if x.rank != 4:
        raise Unsupported("there is no translation of an image without a batch")
    x = b.channels_first(b.cast(x, "float32"), 1 if given.get("data_format") == "channels_first" else -1)
    size, how = b.sizes(b.literal(given["size"])), given.get("method") or given.get("interpolation", "bilinear")
    return b.result(resized(x, size, how, bool(given.get("antialias"))), x.permuted)
