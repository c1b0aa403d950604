"""Sources in TF1's style: frozen graphs, `.meta` files and SavedModels without an object graph."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import natural_key, nearest, some
from tf2torch.importers.tensorflow.branches import constant_truth, take_branches
from tf2torch.importers.tensorflow.inlining import inline_calls, program_of
from tf2torch.importers.tensorflow.predictions import find_predictions
from tf2torch.importers.tensorflow.program import (
    IDENTITIES,
    VARIABLES,
    Input,
    Model,
    Node,
    Program,
    Variable,
    dtype_name,
    node_name,
    partial_shape,
    tensor_name,
)
from tf2torch.importers.tensorflow.proto_files import read_meta_graph
from tf2torch.importers.tensorflow.signatures import choose_signature

_READS_A_BATCH = re.compile(r"IteratorGetNext(Sync)?|QueueDequeue(Many|UpTo)?(V2)?")
_IMAGE_CONVOLUTIONS = {"Conv2D", "DepthwiseConv2dNative"}
_KEEPS_CHANNELS = IDENTITIES | {"Cast", "Pad", "MirrorPad", "Add", "AddV2", "Sub", "Mul", "RealDiv"}
_PARTITION = re.compile(r"(.*)/part_(\d+)")
_FIRST_WITH_SCALAR_PLACEHOLDERS = 22  # before this graph version, the empty shape meant an unknown one


def open_graph_file(checkpoint: Checkpoint, path: Path, outputs: list[str], signature: str | None) -> Model:
    return open_meta_graph(checkpoint, read_meta_graph(path), outputs, signature)


def open_meta_graph(checkpoint: Checkpoint, meta_graph: Any, outputs: list[str], signature: str | None) -> Model:
    program = program_of(meta_graph.graph_def)
    declared: dict[str, Input] = {}
    if chosen := choose_signature(meta_graph.signature_def, signature):
        definition = meta_graph.signature_def[chosen]
        if not all(info.name for side in (definition.inputs, definition.outputs) for info in side.values()):
            raise Tf2TorchError(f"The signature {chosen} uses sparse tensors. Pass --signature with a dense one.")
        for name in sorted(definition.inputs, key=natural_key):
            info = definition.inputs[name]
            declared[tensor_name(info.name)] = Input(name, dtype_name(info.dtype), partial_shape(info.tensor_shape))
        program.outputs = {
            n: tensor_name(definition.outputs[n].name) for n in sorted(definition.outputs, key=natural_key)
        }
    if outputs:
        choose_outputs(program, outputs)
    inline_calls(program)
    inputs, settled = _replace_inputs(program, declared)
    ends = {name for name, consumers in program.consumers().items() if not consumers}
    take_branches(program, partial(constant_truth, program))
    link_constants(program, checkpoint)
    if not program.outputs:
        program.outputs = {name: f"{name}:0" for name in find_predictions(program, ends)}
        program.notes.append(f"Took {some(program.outputs)} as the graph's output. Pass --output-tensor to choose.")
    if dead := [name for name, tensor in program.outputs.items() if node_name(tensor) not in program.nodes]:
        raise Tf2TorchError(f"{some(dead)} is not computed outside training. Pass another --output-tensor.")
    needed = {node.name for node in program.upstream(program.outputs.values())}
    program.inputs = {name: tensor for name, tensor in program.inputs.items() if node_name(tensor) in needed}
    if not program.inputs:
        raise Tf2TorchError(f"{some(program.outputs)} depends on no input. Pass --output-tensor with one that does.")
    program.notes += [note for name, note in settled.items() if name in needed]
    _link_variables(program, checkpoint, needed)
    program.prune()
    return Model([_as_image(program, fed) for fed in inputs if fed.name in program.inputs], lambda _: program)


def choose_outputs(program: Program, names: list[str]) -> None:
    for name in names:
        if node_name(name) not in program.nodes or not tensor_name(name).partition(":")[2].isdecimal():
            close = nearest(name, list(program.nodes)[-5000:])
            raise Tf2TorchError(f"The graph has no tensor {name}." + (f" Nearest: {', '.join(close)}" if close else ""))
    program.outputs = {name.removesuffix(":0"): tensor_name(name) for name in names}


def link_constants(program: Program, checkpoint: Checkpoint) -> None:
    """Weights that are frozen into the graph run as they are. The checkpoint lists them under their node's name."""
    origins = {node.origin for node in program.nodes.values() if node.op == "Const"}
    for name, function in program.functions.items():
        origins.update(f"{name}/{node.name}" for node in function.node_def if node.op == "Const")
    for tensor in checkpoint.tensors.values():
        origin = tensor.key or (tensor.path if tensor.path in origins else tensor.path.removeprefix("graph/"))
        if tensor.role == "weight" and origin in origins:
            program.weights[origin] = tensor


def _replace_inputs(program: Program, declared: dict[str, Input]) -> tuple[list[Input], dict[str, str]]:
    """Give every input a placeholder of ours. Returns them, and a note for each flag that was settled instead."""
    found = dict(declared)
    for node in program.nodes.values():
        found |= {tensor: fed for tensor, fed in _fed_outputs(program, node).items() if tensor not in found}
    inputs, aliases, settled = [], {}, {}
    for tensor, described in found.items():
        value = _inference_value(described)
        if value is None and tensor not in declared and program.node(tensor).op == "PlaceholderWithDefault":
            continue
        if value is None:
            aliases[tensor] = program.add_input(described)
            inputs.append(described)
        else:
            aliases[tensor] = program.add_constant(described.name, value)
            settled[node_name(aliases[tensor])] = f"{described.name} was set to {value}, as for inference."
    program.redirect(aliases)
    return inputs, settled


def _fed_outputs(program: Program, node: Node) -> dict[str, Input]:
    if node.op.startswith("Placeholder"):
        shape = partial_shape(node.attrs["shape"].shape) if "shape" in node.attrs else None
        if not shape and node.op == "Placeholder" and program.producer < _FIRST_WITH_SCALAR_PLACEHOLDERS:
            shape = None
        return {f"{node.name}:0": Input(node.name, dtype_name(node.attrs["dtype"].type), shape)}
    if not _READS_A_BATCH.fullmatch(node.op):
        return {}
    if "output_types" in node.attrs:
        types, shapes = node.attrs["output_types"], [partial_shape(s) for s in node.attrs["output_shapes"].list.shape]
    else:
        queue, batch = program.node(node.inputs[0]), (None,) if len(node.inputs) > 1 else ()
        listed = queue.attrs["shapes"].list.shape if "shapes" in queue.attrs else ()
        types, shapes = node.attrs["component_types"], [(*batch, *(partial_shape(s) or ())) for s in listed]
    return {
        f"{node.name}:{at}": Input(
            f"{node.name}:{at}".removesuffix(":0"), dtype_name(t), shapes[at] if shapes else None
        )
        for at, t in enumerate(types.list.type)
    }


def _as_image(program: Program, described: Input) -> Input:
    """Freezing often loses an input's shape, but the first convolution still tells its rank and channels."""
    if described.shape is not None and (len(described.shape) != 4 or described.shape[3]):
        return described
    consumers = program.consumers()
    pending = [node_name(program.inputs[described.name])]
    for name in pending:
        for node, position in consumers[name]:
            if node.op in _IMAGE_CONVOLUTIONS and not position and node.attrs["data_format"].s == b"NHWC":
                if kernel := program.stored_shape(node.inputs[1]):
                    return described._replace(shape=(*(described.shape or (None,) * 4)[:3], kernel[2]))
            elif node.op in _KEEPS_CHANNELS and node.name not in pending:
                pending.append(node.name)
    return described


def _inference_value(described: Input) -> Any:
    if described.shape:
        return None
    if described.dtype == "bool":
        return np.bool_(False)
    if described.dtype in ("float16", "float32", "float64") and re.search("keep|drop", described.name.lower()):
        return np.dtype(described.dtype).type("keep" in described.name.lower())
    return None


def _link_variables(program: Program, checkpoint: Checkpoint, needed: set[str]) -> None:
    # A graph may read EMA shadows by their own names, which --ema takes away.
    stored = {**(checkpoint.raw or checkpoint).tensors, **checkpoint.tensors}
    stored = {tensor.name: tensor for tensor in stored.values() if tensor.name} | stored
    variables = [node for node in program.nodes.values() if node.op in VARIABLES]
    missing = []
    for node in variables:
        if node.name not in needed:
            continue
        shape, part = _shape_of(node), _PARTITION.fullmatch(node.name)
        tensor = stored.get(node.name) or stored.get(node.attrs["shared_name"].s.decode(errors="replace"))
        if tensor and (shape == tensor.shape or not shape):
            program.link(node, tensor)
        elif part and (whole := stored.get(part[1])) and len(whole.shape) == len(shape):
            earlier = (program.nodes.get(f"{part[1]}/part_{at}") for at in range(int(part[2])))
            program.link(node, whole)
            program.variables[node.name] = _partition(whole, shape, [_shape_of(other) for other in earlier if other])
        else:
            missing.append(node.name)
    if missing:
        raise Tf2TorchError(
            f"{checkpoint.location} holds no value of the right name and shape for the graph's variable "
            f"{some(missing)}. Use the graph that was saved with it, or pass --output-tensor with a tensor before them."
        )


def _shape_of(variable: Node) -> tuple[int, ...]:
    return tuple(dim.size for dim in variable.attrs["shape"].shape.dim)


def _partition(whole: Tensor, shape: tuple[int, ...], earlier: list[tuple[int, ...]]) -> Variable:
    cut = [axis for axis, size in enumerate(shape) if size != whole.shape[axis]]
    if len(cut) > 1:
        raise Tf2TorchError(f"{whole.path} is partitioned along several axes. Freeze the graph, and record that.")
    starts = [sum(other[axis] for other in earlier) if axis in cut else 0 for axis in range(len(shape))]
    return Variable(shape, partial(whole.read, tuple((at, at + size) for at, size in zip(starts, shape, strict=True))))
