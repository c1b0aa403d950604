"""Ops that were used as layers: Keras 3's own, and the three ways in which Keras 2 wraps TensorFlow's."""

from __future__ import annotations

import re
from ast import literal_eval
from base64 import b64decode
from typing import Any

from tf2torch.common.dtypes import DTYPES, Array, DType, parse_dtype
from tf2torch.graph import Dims, Graph, Node
from tf2torch.importers.keras.defaults import look_up
from tf2torch.importers.keras.definitions import Call, Definition
from tf2torch.importers.keras.values import Constant, as_list, leaves, map_leaves
from tf2torch.readers.keras.config import snake_case
from tf2torch.readers.storage import computed

UNARY = (
    "absolute|negative|exp|expm1|log|log1p|log2|log10|sqrt|rsqrt|square|sign|floor|ceil|round|reciprocal|erf|(arc)?"
    "(sin|cos|tan)h?|relu6?|sigmoid|silu|selu|elu|gelu|celu|leaky_relu|softplus|softsign|log_sigmoid|hard_sigmoid"
    "|hard_silu|hard_tanh|(log_)?softmax|stop_gradient|copy|clip|cumsum|flip|roll|sort|normalize|tril|triu|nan_to_num"
)
ARITHMETIC = "add|subtract|multiply|divide|divide_no_nan|floor_divide|mod|power|maximum|minimum|arctan2|logaddexp"
COMPARISONS = "(not_)?equal|(less|greater)(_equal)?|logical_(and|or|xor)"
REDUCTIONS = "sum|mean|max|min|prod|std|var|any|all|logsumexp|median"

# Keras 3 stores all but an op's tensors as settings. These are the tensors' names, where they are not just `x`.
_OPERANDS = {
    f"{ARITHMETIC}|{COMPARISONS}|matmul|dot|tensordot|outer|append": "x1 x2",
    "concatenate": "xs", "where": "condition x1 x2", "get_item": "x key", "take|take_along_axis": "x indices",
    r"image\..*": "images", "slice": "inputs start_indices", "pad": "x constant_values", "einsum": "*operands",
    "(max|average)_pool": "inputs", "(depthwise_)?conv(_transpose)?": "inputs kernel", ".*": "x",
}  # fmt: skip
_KERAS3_SYNONYMS = {"abs": "absolute", "true_divide": "divide", "amax": "max", "amin": "min", "swish": "silu"}

_PAIR, _REDUCE = "x:x1 y:x2", "input_tensor:x axis=None keepdims=False"
# TensorFlow's functions: the twin in `keras.ops`, if any, and the parameters as NAME[:KERAS NAME][=DEFAULT].
_FUNCTIONS = {
    **{name: (name, _PAIR) for name in (
        "add", "subtract", "multiply", "divide", "divide_no_nan", "maximum", "minimum", "equal", "not_equal", "less",
        "less_equal", "greater", "greater_equal", "logical_and", "logical_or", "logical_xor",
    )},
    "truediv": ("divide", _PAIR), "realdiv": ("divide", _PAIR), "floordiv": ("floor_divide", _PAIR),
    "floor_div": ("floor_divide", _PAIR), "floormod": ("mod", _PAIR), "mod": ("mod", _PAIR), "pow": ("power", _PAIR),
    "eq": ("equal", "self:x1 other:x2"), "ne": ("not_equal", "self:x1 other:x2"),
    "squared_difference": ("", "x y"), "bias_add": ("", "value bias data_format=None"), "add_n": ("", "inputs"),
    **{name: (name, "x") for name in (
        "negative", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "square", "sign", "floor", "ceil", "round",
        "reciprocal", "erf", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sigmoid", "log_sigmoid", "logical_not",
    )},
    **{name: (name, "features:x") for name in ("relu", "relu6", "selu", "elu", "softplus", "softsign")},
    "abs": ("absolute", "x"), "identity": ("copy", "input:x"), "stop_gradient": ("stop_gradient", "input:x"),
    "silu": ("silu", "features:x"), "swish": ("silu", "features:x"), "gelu": ("gelu", "features:x approximate=False"),
    "leaky_relu": ("leaky_relu", "features:x alpha:negative_slope=0.2"),
    "softmax": ("softmax", "logits:x axis=-1"), "log_softmax": ("log_softmax", "logits:x axis=-1"),
    "clip_by_value": ("clip", "t:x clip_value_min:x_min clip_value_max:x_max"),
    **{f"reduce_{name}": (name, _REDUCE) for name in (
        "sum", "mean", "max", "min", "prod", "std", "any", "all", "logsumexp",
    )},
    "reduce_variance": ("var", _REDUCE),
    "argmax": ("", "input axis=0 output_type='int64'"), "argmin": ("", "input axis=0 output_type='int64'"),
    "cast": ("cast", "x dtype"), "reshape": ("reshape", "tensor:x shape:newshape"),
    "transpose": ("transpose", "a:x perm:axes=None"), "expand_dims": ("expand_dims", "input:x axis"),
    "squeeze": ("squeeze", "input:x axis=None"), "concat": ("concatenate", "values:xs axis"),
    "stack": ("stack", "values:x axis=0"), "unstack": ("unstack", "value:x num=None axis=0"),
    "split": ("", "value num_or_size_splits axis=0"), "tile": ("tile", "input:x multiples:repeats"),
    "repeat": ("repeat", "input:x repeats axis=None"), "reverse": ("flip", "tensor:x axis"),
    "roll": ("roll", "input:x shift axis"), "broadcast_to": ("broadcast_to", "input:x shape"),
    "zeros_like": ("zeros_like", "input:x dtype=None"), "ones_like": ("ones_like", "input:x dtype=None"),
    "where": ("where", "condition x:x1=None y:x2=None"), "getitem": ("get_item", "tensor:x slice_spec:key"),
    "one_hot": ("one_hot", "indices:x depth:num_classes axis=-1 dtype='float32'"),
    "pad": ("", "tensor paddings mode='CONSTANT' constant_values=0"), "shape": ("", "input out_type='int32'"),
    "matmul": ("", "a b transpose_a=False transpose_b=False"), "gather": ("", "params indices axis=None batch_dims=0"),
    "l2_normalize": ("", "x axis=None epsilon=1e-12"), "norm": ("", "tensor ord='euclidean' axis=None keepdims=False"),
    "cumsum": ("", "x axis=0 exclusive=False reverse=False"), "slice": ("", "input_ begin size"),
    "resize": ("", "images size method='bilinear' preserve_aspect_ratio=False antialias=False"),
    "depth_to_space": ("", "input block_size data_format='NHWC'"), "convert_to_tensor": ("", "value dtype=None"),
    "space_to_depth": ("", "input block_size data_format='NHWC'"), "ensure_shape": ("", "x shape"),
    "top_k": ("", "input k=1 sorted=True"), "tensordot": ("tensordot", "a:x1 b:x2 axes"),
}  # fmt: skip
_NAMESPACE = re.compile(r"(compat\.v[12]\.)?((math|nn|linalg|image|dtypes|__operators__)\.)?")
# Under `compat.v1`, these mean something else than the functions of the same name today.
_OTHER_IN_V1 = ("where", "resize")


def name_op(op: Definition, call: Call) -> tuple[str, Call]:
    """The kind of an op, and its call with the arguments named."""
    if op.kind in ("TFOpLambda", "SlicingOpLambda"):
        return _tensorflow_function(op.settings["function"], call)
    module, dot, name = op.kind.rpartition(".")
    name = snake_case(name)
    name = (module + dot if module == "image" else "") + _KERAS3_SYNONYMS.get(name, name)
    parameters = look_up(_OPERANDS, name).split()
    if parameters[0].startswith("*"):
        named = {parameters[0][1:]: call.args}
    elif len(call.args) <= len(parameters):
        named = dict(zip(parameters, call.args, strict=False))
    else:
        return f"ops.{name}", Call(call.args, op.settings | call.kwargs)
    named |= op.settings | call.kwargs
    if name == "get_item":
        named["key"] = as_list(named["key"])
    return f"ops.{name}", Call([], named)


def _tensorflow_function(function: str, call: Call) -> tuple[str, Call]:
    given = {key: value for key, value in call.kwargs.items() if key != "name"}
    name = _NAMESPACE.sub("", function, count=1)
    if name not in _FUNCTIONS or (function.startswith("compat.v1") and name in _OTHER_IN_V1):
        return f"tf.{function}", Call(call.args, given)
    twin, signature = _FUNCTIONS[name]
    named = {}
    for position, parameter in enumerate(signature.split()):
        names, _, default = parameter.partition("=")
        own, _, translated = names.partition(":")
        value = given.pop(own, None) if position else call.args[0]
        named[translated or own] = literal_eval(default) if value is None and default else value
    named |= {key: value for key, value in given.items() if value is not None and value is not False}
    if twin == "get_item":
        named["key"] = [_as_slice(index) for index in as_list(named["key"])]
    return f"ops.{twin}" if twin else f"tf.{name}", Call([], named)


def _as_slice(index: Any) -> Any:
    return slice(index["start"], index["stop"], index["step"]) if isinstance(index, dict) else index


def add_constant(graph: Graph, name: str, constant: Constant) -> str:
    shape, row = [], constant.values
    while isinstance(row, list):
        shape.append(len(row))
        row = row[0] if row else None
    dtype = DTYPES[constant.dtype]

    def compute() -> Array:
        import numpy as np

        return np.array(constant.values, dtype.numpy)

    value = computed(name, tuple(shape), dtype, compute)
    value.role = "other"
    return graph.add_constant(value)


def raw_op(graph: Graph, name: str, settings: dict[str, Any], inputs: list[str]) -> Node:
    """Add the op of a TensorFlowOpLayer, which stores a NodeDef as JSON, and its constant inputs by position."""
    described = settings["node_def"]
    attrs = {key: _attribute(value) for key, value in described.get("attr", {}).items() if not key.startswith("_")}
    inputs = list(inputs)
    for position, values in sorted((int(key), values) for key, values in settings.get("constants", {}).items()):
        constant = Constant(values, _constant_dtype(attrs, values))
        inputs.insert(position, add_constant(graph, f"{name}/constant", constant))
    return graph.add(Node(name, described["op"], inputs, attrs))


def _constant_dtype(attrs: dict[str, Any], values: Any) -> str:
    """JSON tells floats from integers, and the op's attributes give their width."""
    kinds = {type(leaf) for leaf in leaves(values)}
    if kinds in ({bool}, {str}):
        return "bool" if bool in kinds else "string"
    kind = "float" if float in kinds else "int"
    stated = (attrs.get(key) for key in ("Tidx", "Tshape", "Tperm", "Tpaddings", "Tindices", "Index", "Tdim", "T"))
    return next((dtype.name for dtype in stated if isinstance(dtype, DType) and dtype.kind == kind), f"{kind}32")


def _attribute(stored: dict[str, Any]) -> Any:
    if "list" in stored:
        return [_attribute({kind: item}) for kind, items in stored["list"].items() for item in items]
    ((kind, value),) = stored.items()
    if kind == "type":
        return parse_dtype(value.removeprefix("DT_")) or value
    if kind == "shape":
        sizes = [int(dim.get("size", 0)) for dim in value.get("dim", [])]
        return Dims(None if value.get("unknownRank") else tuple(map_leaves(lambda n: None if n < 0 else n, sizes)))
    if kind == "s":
        return b64decode(value).decode(errors="replace")
    return {"i": int, "f": float}.get(kind, lambda same: same)(value)
