"""A graph's layers or tensors, as lines to read and as JSON."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import DType
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count, printable
from tf2torch.graph import Callee, Dims, Graph, Layer, Node, Operand, PartialShape, TensorType, node_name, op_table
from tf2torch.listing.folding import Block, Row, fold

_MAX_VALUES, _MAX_NAME, _MAX_SETTING = 8, 44, 160
_OPERANDS = "operands"  # the setting that shows an op's constants among its inputs, which are `_`
# Settings that do not change what a layer or an op computes.
_UNSHOWN = re.compile(
    r"_.*|.*(_initializer|_regularizer|_constraint)|name|dtype|seed2?|T[a-z_]*|SrcT|Index|N|use_cudnn(_on_gpu)?|unroll"
    r"|implementation|parallel_iterations|output_shapes|batch_(input_)?shape|input_length|grad_[abxy]|autocast"
    r"|container|shared_name|synchronized|renorm_.*"
)
# The values that go without saying, and the settings that are worth saying when they are False.
_NEUTRAL = {
    "activation": ("linear",), "data_format": ("channels_last", "NHWC"), "padding": ("valid", "VALID"),
    "strides": ("1",), "dilation_rate": ("1",), "dilations": ("1",), "groups": ("1",), "depth_multiplier": ("1",),
    "dropout": ("0",), "recurrent_dropout": ("0",), "batch_dims": ("0",), "explicit_paddings": ("[]",),
    **dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), ("0",)),
    **dict.fromkeys(("use_bias", "center", "scale", "unit_forget_bias"), ("True",)),
    "trainable": (), "reset_after": (), "half_pixel_centers": (),
}  # fmt: skip
_PER_AXIS = ("kernel_size", "strides", "dilation_rate", "dilations", "pool_size", "size")


def matches(node: Node | Row, glob: str | None) -> bool:
    """By its kind, its name or any run of its name's segments."""
    if glob is None:
        return True
    return fnmatch.fnmatchcase(node.kind, glob) or fnmatch.fnmatchcase(f"/{node.name}/", f"*/{glob.strip('/')}/*")


def layer_lines(graph: Graph, glob: str | None, expand: bool) -> list[str]:
    """The model, then the bodies of its loops and branches, then the blocks that they use."""
    blocks: list[Block] = []
    layers = [node for node in graph.nodes.values() if isinstance(node, Layer) and node.name not in _inputs(graph)]
    sections = []
    for name, part in {"": graph, **graph.called_functions(graph.nodes.values())}.items():
        rows, outputs = _rows(part)
        if not name:
            ops = len(rows) - len(layers) - len(graph.inputs)
            custom = sum(layer.is_custom for layer in layers)
            title = count(len(layers), "layer") + (f" ({custom} custom)" if custom else "")
            title += f" and {count(ops, 'op')}" if ops > 0 else ""
            title += ". Each line takes the one above, unless ← names its inputs."
        else:
            title = f"{name}:"
        if not expand and glob is None:
            rows = fold(rows, list(outputs.values()), blocks)
        if lines := _table(rows, {}, outputs, glob):
            sections.append([title, *lines])
    for block in blocks:
        arguments = {tensor: f"x{at}" if len(block.inputs) > 1 else "x" for at, tensor in enumerate(block.inputs, 1)}
        title = f"{block.name}({', '.join([*arguments.values(), *block.parameters])}), named as in its first use:"
        sections.append([title, *_table(block.rows, arguments, {}, None)])
    return [printable(line) for section in sections for line in ("", *section)][1:]


def op_lines(graph: Graph, glob: str | None, everything: bool) -> list[str]:
    """Unless `everything` is asked for, only the tensors that depend on an input, without TF1's switches."""
    marks: dict[str, list[str]] = {}
    for side, named in (("input", graph.inputs), ("output", graph.outputs)):
        for name, tensor in named.items():
            marks.setdefault(tensor, []).append(side if name in (tensor, node_name(tensor)) else f"{side} {name}")
    reached = _worth_listing(graph)
    cells = [
        (tensor.removesuffix(":0"), node.kind, dtype or "?", _shape(shape), ", ".join(marks.get(tensor, ())))
        for node in graph.nodes.values()
        if (everything or node.name in reached) and matches(node, glob) and node.kind not in op_table.ASSIGNS
        for tensor, (dtype, shape) in _typed_outputs(node)
    ]
    return _aligned([[printable(cell) for cell in row] for row in cells], widest=72)


def as_json(graph: Graph, key: str, glob: str | None) -> dict[str, Any]:
    def part(each: Graph) -> dict[str, Any]:
        nodes = [_node_json(node) for node in each.nodes.values() if matches(node, glob)]
        return {"inputs": each.inputs, "outputs": each.outputs, key: nodes}

    functions = {name: part(function) for name, function in graph.called_functions(graph.nodes.values()).items()}
    return {**part(graph), "functions": functions, "notes": graph.notes}


def _inputs(graph: Graph) -> dict[str, str]:
    return {node_name(tensor): name for name, tensor in graph.inputs.items()}


def _worth_listing(graph: Graph) -> set[str]:
    consumers, pending = graph.consumers(), list(_inputs(graph))
    reached = {*pending, *map(node_name, graph.outputs.values())}
    seen = set(pending)
    for name in pending:
        fresh = {node.name for node, _ in consumers.get(name, ())} - seen
        seen |= fresh
        pending += fresh
    # In a TF1 branch, a Switch stands before every operand.
    return reached | {name for name in seen if graph.nodes[name].kind not in op_table.SWITCH}


def _typed_outputs(node: Node) -> list[tuple[str, TensorType]]:
    return list(zip(node.outputs, node.types, strict=True)) or [(f"{node.name}:0", TensorType(""))]


def _rows(graph: Graph) -> tuple[list[Row], dict[str, str]]:
    """Constants go into the rows that take them, and ops that only pass a value on are left out."""
    inputs, rows = _inputs(graph), []
    aliases: dict[str, str] = {}
    constants: dict[str, str] = {}
    first_calls: dict[str, Layer] = {}
    for node in graph.upstream([*graph.inputs.values(), *graph.outputs.values(), *graph.nodes]):
        operands, outputs = [aliases.get(t, t) for t in node.inputs], [t for t, _ in _typed_outputs(node)]
        shape = " ".join(_shape(each.shape) for each in node.types)
        if node.name in inputs:
            dtype = graph.type_of(outputs[0]).dtype
            rows.append(Row(inputs[node.name], "Input", {"dtype": dtype}, [], outputs, shape))
            continue
        if not isinstance(node, Layer):
            is_state = node.kind in op_table.VARIABLE and not node.weight
            if node.value and not is_state and outputs[0] not in graph.outputs.values():
                constants[outputs[0]] = _constant(node.value)
                continue
            is_read = node.kind in op_table.KEEPS_VALUES and bool(operands) and operands[0] in constants
            is_identity = node.kind in op_table.PASSES_THROUGH and len(operands) >= len(outputs)
            if is_identity or (is_read and outputs[0] not in graph.outputs.values()):
                aliases |= dict(zip(outputs, operands, strict=False))
                continue
        settings = _settings(node)
        if any(tensor in constants for tensor in operands):
            settings = {_OPERANDS: f"({', '.join(constants.get(tensor, '_') for tensor in operands)})", **settings}
        if isinstance(node, Layer) and node.weights:
            first = first_calls.setdefault(next(iter(node.weights.values())).path, node)
            if first is not node:
                settings["shares_weights_with"] = first.name
        tensors = [tensor for tensor in operands if tensor not in constants]
        rows.append(Row(node.name, node.kind, settings, tensors, outputs, shape, getattr(node, "is_custom", False)))
    return rows, {name: aliases.get(tensor, tensor) for name, tensor in graph.outputs.items()}


def _settings(node: Node) -> dict[str, str]:
    given = dict(node.attrs)
    if isinstance(node, Layer):
        given |= node.kwargs
        if node.args not in ([], [Operand(0)], [[Operand(at) for at in range(len(node.inputs))]]):
            given["args"] = node.args
        if given.get("trainable") is True:
            del given["trainable"]
        if node.is_custom and node.weights:
            given["weights"] = {name: Dims(tensor.shape) for name, tensor in node.weights.items()}
    settings = {}
    for name, value in given.items():
        if name in _PER_AXIS and isinstance(value, list | tuple) and value and all(v == value[0] for v in value):
            value = value[0]
        if not _UNSHOWN.fullmatch(name) or (name == "dtype" and node.kind.lower() == "cast"):
            text = _text(value)
            is_long = len(text) > _MAX_SETTING and not isinstance(value, Layer | Graph)
            settings[name] = f"{text[:_MAX_SETTING]}…" if is_long else text
    return settings


def _described(kind: str, settings: Mapping[str, str], says_all: bool = False) -> str:
    """A custom layer's defaults are unknown, and a pooling layer's default stride is not 1."""
    words = [kind + settings.get(_OPERANDS, "") if not says_all else kind]
    for name, value in settings.items():
        is_neutral = value in _NEUTRAL.get(name, ("None", "False")) and not ("Pool" in kind and name == "strides")
        if says_all or not (is_neutral or name == _OPERANDS):
            words.append(f"{name}={value}")
    return " ".join(words)


def _text(value: Any) -> str:
    if isinstance(value, Layer):
        return f"[{_described(value.kind + (' (custom)' if value.is_custom else ''), _settings(value))}]"
    if isinstance(value, Graph):
        return "[" + "; ".join(_described(row.kind, row.settings) for row in _rows(value)[0]) + "]"
    if isinstance(value, Tensor):
        return _constant(value)
    if isinstance(value, Dims):
        return _shape(value.sizes)
    if isinstance(value, Callee | DType):
        return value.name
    if isinstance(value, Operand):
        return f"input{value.position + 1}"
    if isinstance(value, slice):
        bounds = (value.start, value.stop) if value.step is None else (value.start, value.stop, value.step)
        return ":".join("" if bound is None else _text(bound) for bound in bounds)
    if value is Ellipsis:
        return "..."
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_text(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    return str(value)


def _small_values(tensor: Tensor) -> Any:
    """None for a large or an unreadable one."""
    if tensor.size > _MAX_VALUES or tensor.dtype.kind not in ("float", "int", "bool"):
        return None
    try:
        return tensor.read().tolist()
    except SourceError:
        return None


def _constant(tensor: Tensor) -> str:
    is_weight = tensor.role == "weight" and tensor.size > 1 and tensor.dtype.kind == "float"
    values = None if is_weight else _small_values(tensor)
    return f"{tensor.dtype}{_text(tensor.shape)}" if values is None else _text(values)


def _shape(shape: PartialShape | None) -> str:
    return "?" if shape is None else str(tuple(shape)).replace("None", "?")


def _table(rows: list[Row], arguments: Mapping[str, str], outputs: Mapping[str, str], glob: str | None) -> list[str]:
    labels = dict(arguments)
    for number, row in enumerate(rows, 1):
        labels |= {t: f"{number}:{at}" if len(row.outputs) > 1 else str(number) for at, t in enumerate(row.outputs)}
    cells, previous = [], list(arguments)[:1]
    for number, row in enumerate(rows, 1):
        kind = f"{row.kind} (custom)" if row.is_custom else row.kind
        text = _described(kind, row.settings, says_all=row.is_custom or row.is_block)
        text = f"{row.times} × {text}" if row.times > 1 else text
        if row.inputs and row.inputs != previous:
            text += "  ← " + ", ".join(labels.get(tensor, tensor) for tensor in row.inputs)
        for name, tensor in outputs.items():
            if tensor in row.outputs:
                text += f"  → output {name}" + (f" is {labels[tensor]}" if len(row.outputs) > 1 else "")
        name = row.name if len(row.name) <= _MAX_NAME else "…" + row.name[1 - _MAX_NAME :]
        if matches(row, glob):
            cells.append([str(number).rjust(len(str(len(rows))) + 1), printable(name), row.shape, text])
        previous = row.outputs
    return _aligned(cells, widest=_MAX_NAME)


def _aligned(cells: Sequence[Sequence[str]], widest: int) -> list[str]:
    widths = [
        max((len(cell) for cell in column if len(cell) <= widest), default=0) for column in zip(*cells, strict=True)
    ]

    def padded(row: Sequence[str]) -> Iterator[str]:
        return (cell.ljust(width) for cell, width in zip(row, widths, strict=True) if cell or width)

    return ["  ".join(padded(row)).rstrip() for row in cells]


def _node_json(node: Node) -> dict[str, Any]:
    outputs = [{"name": name, "dtype": dtype or None, "shape": shape} for name, (dtype, shape) in _typed_outputs(node)]
    entry = {"name": node.name, "kind": node.kind, "settings": _json(node.attrs), "inputs": node.inputs}
    entry |= {"outputs": outputs, "is_layer": isinstance(node, Layer)}
    if node.value:
        entry["value"] = _json(node.value)
    if isinstance(node, Layer):
        entry |= {"custom": node.is_custom, "scope": node.scope, "weights": _json(node.weights)}
        entry |= {"args": _json(node.args), "kwargs": _json(node.kwargs)}
    return entry


def _json(value: Any) -> Any:
    if isinstance(value, Layer):
        return _node_json(value)
    if isinstance(value, Graph):
        return as_json(value, "layers", None)
    if isinstance(value, slice):
        return {"slice": _json([value.start, value.stop, value.step])}
    if isinstance(value, Tensor):
        described = {"path": value.path, "dtype": value.dtype.name, "shape": value.shape}
        extras = {"layout": value.layout or None, "values": _json(_small_values(value))}
        return described | {name: extra for name, extra in extras.items() if extra is not None}
    if isinstance(value, Dims):
        return value.sizes
    if isinstance(value, Callee | DType):
        return value.name
    if isinstance(value, Operand):
        return {"input": value.position}
    if isinstance(value, Mapping):
        return {str(key): _json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_json(inner) for inner in value]
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    is_plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
