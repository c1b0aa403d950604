"""The types of the outputs of ops that were used as layers."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from tf2torch.common.dtypes import DType
from tf2torch.graph import Graph, Layer, Node, Operand, PartialShape, TensorType
from tf2torch.importers.keras.defaults import look_up
from tf2torch.importers.keras.ops import ARITHMETIC, COMPARISONS, REDUCTIONS, UNARY
from tf2torch.importers.keras.shapes import NOT_DERIVABLE, UNKNOWN, broadcast, checked, concatenated, reshaped, total
from tf2torch.importers.keras.values import as_list, leaves, map_leaves

Arguments = dict[str, Any]
_MAX_INDICES = 64  # a larger constant is no shape and no list of axes


@dataclass(frozen=True)
class _Symbol:
    """A tensor among an op's arguments."""

    dtype: str
    shape: Any
    content: Any = None  # of a shape or a part of one, with None for each free size


class OpTypes:
    """Follows the results of `tf.shape`, since models reshape by them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._contents: dict[str, Any] = {}

    def of_op(self, op: Layer) -> list[TensorType]:
        def symbol(value: Any) -> Any:
            return self._symbol(op.inputs[value.position]) if isinstance(value, Operand) else value

        if op.args:
            return [UNKNOWN]
        return self._infer(op, op.kind.removeprefix("ops."), map_leaves(symbol, op.kwargs))

    def of_raw_op(self, op: Node) -> list[TensorType]:
        with suppress(*NOT_DERIVABLE):
            return self._infer(op, *_as_function(op, [self._symbol(tensor) for tensor in op.inputs]))
        return [UNKNOWN]

    def _symbol(self, tensor: str) -> _Symbol:
        value, content = self._graph.producer(tensor).value, self._contents.get(tensor)
        if value and value.dtype.kind == "int" and value.size <= _MAX_INDICES:
            content = value.read().tolist()
        return _Symbol(*self._graph.type_of(tensor), content)

    def _infer(self, op: Node, name: str, arguments: Arguments) -> list[TensorType]:
        rule = next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), None)
        if rule is None:
            return [UNKNOWN]
        dtype = _dtype(name, arguments)
        with suppress(*NOT_DERIVABLE):
            self._contents[f"{op.name}:0"] = _content(name, arguments)
        with suppress(*NOT_DERIVABLE):
            result = rule(arguments)
            shapes = [checked(shape) for shape in (result if isinstance(result, list) else [result])]
            if name.endswith("top_k"):
                return [TensorType(dtype, shapes[0]), TensorType("int32", shapes[0])]
            return [TensorType(dtype, shape) for shape in shapes]
        return [TensorType(dtype)]


def _dtype(name: str, arguments: Arguments) -> str:
    stated = arguments.get("dtype") or arguments.get("output_type") or arguments.get("out_type")
    if isinstance(stated, str):
        return stated
    if re.fullmatch(f"{COMPARISONS}|any|all|logical_not|isnan|isinf|isfinite", name):
        return "bool"
    if name in ("argmax", "argmin", "argsort"):
        return "int32"
    if name in ("one_hot", "tf.resize"):
        return "float32"
    operands = {key: value for key, value in arguments.items() if key != "condition"}
    if not re.fullmatch(f"{ARITHMETIC}|where|matmul|einsum|concatenate|stack", name):
        operands = dict(list(operands.items())[:1])
    dtypes = {leaf.dtype for leaf in leaves(operands) if isinstance(leaf, _Symbol)}
    dtype = dtypes.pop() if len(dtypes) == 1 else ""
    promotes = re.fullmatch(f"divide|mean|std|var|sum|prod|(?!copy|stop_gradient|flip|roll)({UNARY})", name)
    has_float = any(isinstance(leaf, float) for leaf in leaves(operands))
    return "" if "float" not in dtype and (promotes or has_float) else dtype  # the frameworks promote differently


def _content(name: str, arguments: Arguments) -> Any:
    if name == "tf.shape":
        return list(_first(arguments))
    if name == "get_item" and len(arguments["key"]) == 1:
        return arguments["x"].content[arguments["key"][0]]
    if name == "stack" and all(_shape(item) == () for item in arguments["x"]):
        return _sizes(arguments["x"])
    if name == "multiply" and all(isinstance(size := _sizes(arguments[key]), int) for key in ("x1", "x2")):
        return _sizes(arguments["x1"]) * size
    return None


def _shape(value: Any) -> PartialShape:
    if isinstance(value, _Symbol):
        return tuple(value.shape)
    if isinstance(value, list):
        return (len(value), *_shape(value[0])) if value else (0,)
    return ()


def _first(arguments: Arguments) -> PartialShape:
    return _shape(next(iter(arguments.values())))


def _sizes(value: Any) -> Any:
    """An argument that is a number or a list of them, with None for those that only a run would give."""
    if isinstance(value, list):
        return [_sizes(item) for item in value]
    if not isinstance(value, _Symbol):
        return value
    if value.content is None and value.shape != ():
        return [None] * value.shape[0]
    return value.content


def _axes(value: Any, rank: int) -> list[int]:
    return list(range(rank)) if value is None else [axis % rank for axis in as_list(_sizes(value))]


def _with(shape: PartialShape, axis: Any, *sizes: int | None) -> PartialShape:
    """The shape with these sizes in place of one axis."""
    (at,) = _axes(axis, len(shape))
    return (*shape[:at], *sizes, *shape[at + 1 :])


def _inserted(shape: PartialShape, axes: Any, size: int | None) -> PartialShape:
    result = list(shape)
    for axis in sorted(_axes(axes, len(shape) + len(as_list(_sizes(axes))))):
        result.insert(axis, size)
    return tuple(result)


def _reduce(a: Arguments) -> PartialShape:
    shape = _first(a)
    axes = _axes(a.get("axis"), len(shape))
    if a.get("keepdims") or a.get("keep_dims"):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _squeeze(a: Arguments) -> PartialShape:
    if a.get("axis") not in (None, []):
        return _reduce(a)
    if None in _first(a):
        raise ValueError("a free size may be 1")
    return tuple(size for size in _first(a) if size != 1)


def _get_item(a: Arguments) -> PartialShape:
    sizes, key, result = list(_first(a)), a["key"], list[int | None]()
    for index in key:
        if index is None:
            result.append(1)
        elif index is ...:
            skipped = len(_first(a)) - sum(other is not None and other is not ... for other in key)
            result, sizes = result + sizes[:skipped], sizes[skipped:]
        elif isinstance(index, slice):
            size, is_fixed = sizes.pop(0), not any(isinstance(bound, _Symbol) for bound in leaves(index))
            result.append(len(range(size)[index]) if size is not None and is_fixed else None)
        elif _shape(index) == ():
            sizes.pop(0)
        else:
            raise ValueError("an array as an index")
    return (*result, *sizes)


def _matmul(a: Arguments) -> PartialShape:
    left, right = (_shape(value) for value in list(a.values())[:2])
    if len(right) == 1:
        return left[:-1]
    if len(left) == 1:
        return _with(right, -2)
    rows = left[-1] if a.get("transpose_a") or a.get("adjoint_a") else left[-2]
    columns = right[-2] if a.get("transpose_b") or a.get("adjoint_b") else right[-1]
    return (*broadcast([left[:-2], right[:-2]]), rows, columns)


def _einsum(a: Arguments) -> PartialShape:
    terms, result = a["subscripts"].replace(" ", "").split("->")
    sizes, elided = dict[str, int | None](), list[PartialShape]([()])
    for term, operand in zip(terms.split(","), a["operands"], strict=True):
        shape, (before, _, after) = _shape(operand), term.partition("...")
        end = len(shape) - len(after)
        elided.append(shape[len(before) : end])
        for letter, size in zip(before + after, shape[: len(before)] + shape[end:], strict=True):
            sizes[letter] = broadcast([(sizes.get(letter, 1),), (size,)])[0]
    before, dots, after = result.partition("...")
    return (*map(sizes.__getitem__, before), *(broadcast(elided) if dots else ()), *map(sizes.__getitem__, after))


def _tensordot(a: Arguments) -> PartialShape:
    left, right, axes = _shape(a["x1"]), _shape(a["x2"]), a["axes"]
    if isinstance(axes, int):
        return (*left[: len(left) - axes], *right[axes:])
    return (*_reduce({"x": a["x1"], "axis": axes[0]}), *_reduce({"x": a["x2"], "axis": axes[1]}))


def _split(a: Arguments) -> list[PartialShape]:
    shape = _first(a)
    size = shape[_sizes(a["axis"])]
    parts = _sizes(a["indices_or_sections"] if "indices_or_sections" in a else a["num_or_size_splits"])
    if isinstance(parts, int):
        sizes = [None if size is None else size // parts] * min(parts, 10_000)
    elif "indices_or_sections" in a:
        sizes = [None if end is None else end - start for start, end in pairwise([0, *parts, size])]
    else:
        sizes = [total((size, -sum(parts) - 1), sum) if part == -1 else part for part in parts]
    return [_with(shape, a["axis"], part) for part in sizes]


def _unstack(a: Arguments) -> list[PartialShape]:
    number: Any = a.get("num") or _first(a)[a["axis"]]
    return [_with(_first(a), a["axis"])] * min(number, 10_000)


def _pad(a: Arguments) -> PartialShape:
    shape, sides = _first(a), _sizes(a["pad_width"] if "pad_width" in a else a["paddings"])
    sides = sides * len(shape) if len(sides) == 1 else sides
    return tuple(total((size, *pair), sum) for size, pair in zip(shape, sides, strict=True))


def _tile(a: Arguments) -> PartialShape:
    shape, repeats = _first(a), as_list(_sizes(a["repeats"]))
    rank = max(len(shape), len(repeats))
    return tuple(map(total, zip(*([1] * (rank - len(each)) + list(each) for each in (shape, repeats)), strict=True)))


def _repeat(a: Arguments) -> PartialShape:
    shape, axis = ((total(_first(a)),), 0) if a["axis"] is None else (_first(a), a["axis"])
    repeats = as_list(_sizes(a["repeats"]))
    return _with(shape, axis, total((shape[axis], *repeats)) if len(repeats) == 1 else total(repeats, sum))


def _gather(a: Arguments) -> PartialShape:
    batch_dims = a.get("batch_dims", 0)
    if a["axis"] is None and "batch_dims" not in a:
        return _shape(a["indices"])
    return _with(_first(a), batch_dims if a["axis"] is None else a["axis"], *_shape(a["indices"])[batch_dims:])


def _slice(a: Arguments) -> PartialShape:
    axes = zip(_first(a), _sizes(a["begin"]), _sizes(a["size"]), strict=True)
    return tuple(total((size, start and -start), sum) if length == -1 else length for size, start, length in axes)


def _resize(a: Arguments) -> PartialShape:
    shape, size = _first(a), [None, None] if a.get("preserve_aspect_ratio") else _sizes(a["size"])
    return (*shape[:-2], *size) if a.get("data_format") == "channels_first" else (*shape[:-3], *size, shape[-1])


def _move_blocks(a: Arguments, to_space: bool) -> PartialShape:
    shape, block, is_first = _first(a), a["block_size"], a.get("data_format") == "NCHW"
    channels, space = (shape[1], shape[2:]) if is_first else (shape[3], shape[1:3])
    sizes = [size and (size * block if to_space else size // block) for size in space]
    channels = channels and (channels // block**2 if to_space else channels * block**2)
    return (shape[0], channels, *sizes) if is_first else (shape[0], *sizes, channels)


def _transpose(a: Arguments) -> PartialShape:
    return _first(a)[::-1] if a["axes"] is None else tuple(_first(a)[axis] for axis in _sizes(a["axes"]))


def _swap_axes(a: Arguments) -> PartialShape:
    shape = _first(a)
    return _with(_with(shape, a["axis1"], shape[a["axis2"]]), a["axis2"], shape[a["axis1"]])


def _move_axis(a: Arguments) -> PartialShape:
    (source,) = as_list(a["source"])
    return _inserted(_with(_first(a), source), a["destination"], _first(a)[source])


def _where(a: Arguments) -> PartialShape:
    if a.get("x1") is None:
        raise ValueError("it gives indices")
    return broadcast([_shape(a[key]) for key in ("condition", "x1", "x2")])


_RULES: dict[str, Callable[[Arguments], PartialShape | list[PartialShape]]] = {
    "cumsum": lambda a: (total(_first(a)),) if a["axis"] is None else _first(a),
    rf"{UNARY}|cast|logical_not|isnan|isinf|isfinite|(zeros|ones)_like|argsort"
    r"|tf\.(bias_add|l2_normalize|cumsum|convert_to_tensor|ensure_shape)": _first,
    rf"{ARITHMETIC}|{COMPARISONS}|tf\.squared_difference": lambda a: broadcast([*map(_shape, list(a.values())[:2])]),
    rf"{REDUCTIONS}|(tf\.)?(argmax|argmin|norm)": _reduce,
    r"tf\.add_n": lambda a: _first(a)[1:],
    r"tf\.shape": lambda a: (len(_first(a)),),
    r"(tf\.)?top_k": lambda a: _with(_first(a), -1, _sizes(a["k"])),
    "reshape": lambda a: reshaped(total(_first(a)), as_list(_sizes(a["newshape"]))),
    "ravel": lambda a: (total(_first(a)),),
    "broadcast_to": lambda a: tuple(_sizes(a["shape"])),
    "expand_dims": lambda a: _inserted(_first(a), a["axis"], 1),
    "concatenate": lambda a: concatenated([_shape(item) for item in a["xs"]], _sizes(a["axis"])),
    "stack": lambda a: _inserted(broadcast([_shape(item) for item in a["x"]]), a["axis"], len(a["x"])),
    "one_hot": lambda a: _inserted(_first(a), a["axis"], _sizes(a["num_classes"])),
    r"tf\.depth_to_space": lambda a: _move_blocks(a, to_space=True),
    r"tf\.space_to_depth": lambda a: _move_blocks(a, to_space=False),
    "squeeze": _squeeze, "get_item": _get_item, r"(tf\.)?matmul": _matmul, "einsum": _einsum, "tensordot": _tensordot,
    r"(tf\.)?split": _split, "unstack": _unstack, r"(tf\.)?pad": _pad, "tile": _tile, "repeat": _repeat,
    r"take|tf\.gather": _gather, r"tf\.slice": _slice, r"(tf|image)\.resize": _resize, "transpose": _transpose,
    "swapaxes": _swap_axes, "moveaxis": _move_axis, "where": _where,
}  # fmt: skip

# Raw ops as the functions with the same shapes, with the names of their inputs.
_RAW_OPS = {
    "Identity|StopGradient|Relu6?|Elu|Selu|LeakyRelu|Sigmoid|Tanh|Softplus|Softsign|(Log)?Softmax|Exp|Log|Log1p|Sqrt"
    "|Rsqrt|Square|Abs|Neg|Sign|Floor|Ceil|Round|Erf|Sin|Cos|Reciprocal|BiasAdd|Cast|ZerosLike|OnesLike|ReverseV2"
    "|ClipByValue|Cumsum|AddN|LogicalNot": "copy x",
    "Mul": "multiply x1 x2",
    "Add|AddV2|Sub|RealDiv|FloorDiv|FloorMod|DivNoNan|Pow|Maximum|Minimum|SquaredDifference": "add x1 x2",
    "(Not)?Equal|(Less|Greater)(Equal)?|Logical(And|Or)": "equal x1 x2",
    "Sum|Mean|Max|Min|Prod|Any|All|ArgMax|ArgMin": "max x axis",
    "(Batch)?MatMul(V[23])?": "matmul a b", "Reshape": "reshape x newshape", "Transpose": "transpose x axes",
    "ExpandDims": "expand_dims x axis", "Squeeze": "squeeze x", "Tile": "tile x repeats", "Shape": "tf.shape input",
    "Pad|PadV2|MirrorPad": "pad x paddings", "GatherV2": "tf.gather params indices axis", "Unpack": "unstack x",
    "Slice": "tf.slice x begin size", "DepthToSpace": "tf.depth_to_space x", "SpaceToDepth": "tf.space_to_depth x",
    "Resize(Bilinear|Bicubic|NearestNeighbor)": "image.resize images size", "SelectV2": "where condition x1 x2",
    "OneHot": "one_hot x num_classes", "SplitV": "split x num_or_size_splits axis",
}  # fmt: skip
_RAW_ATTRIBUTES = {
    "squeeze_dims": "axis", "DstT": "dtype", "adj_x": "adjoint_a", "adj_y": "adjoint_b",
    "num_split": "num_or_size_splits",
}  # fmt: skip


def _as_function(op: Node, inputs: list[_Symbol]) -> tuple[str, Arguments]:
    arguments: Arguments
    if op.kind == "ConcatV2":
        name, arguments = "concatenate", {"xs": inputs[:-1], "axis": inputs[-1]}
    elif op.kind == "Pack":
        name, arguments = "stack", {"x": inputs, "axis": op.attrs.get("axis", 0)}
    elif op.kind == "Split":
        name, arguments = "split", {"x": inputs[1], "axis": inputs[0]}
    elif op.kind == "StridedSlice":
        name, arguments = "get_item", {"x": inputs[0], "key": _strided_key(op, *inputs[1:])}
    else:
        name, *parameters = look_up(_RAW_OPS, op.kind).split()
        arguments = dict(zip(parameters, inputs, strict=False))
    for key, value in op.attrs.items():
        arguments.setdefault(_RAW_ATTRIBUTES.get(key, key), value.name if isinstance(value, DType) else value)
    if op.kind == "OneHot":
        arguments["dtype"] = arguments["T"]
    return name, arguments


def _strided_key(op: Node, *bounds: _Symbol) -> list[Any]:
    key: list[Any] = []
    for at, sizes in enumerate(zip(*map(_sizes, bounds), strict=True)):
        start, stop, step = (_Symbol("int32", ()) if size is None else size for size in sizes)
        masks = {name for name, mask in op.attrs.items() if name.endswith("_mask") and mask >> at & 1}
        if "ellipsis_mask" in masks:
            key.append(...)
        elif "new_axis_mask" in masks:
            key.append(None)
        elif "shrink_axis_mask" in masks:
            key.append(start)
        else:
            key.append(slice(None if "begin_mask" in masks else start, None if "end_mask" in masks else stop, step))
    return key
