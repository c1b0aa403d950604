"""Sources in TF1's style: frozen graphs, `.meta` files and SavedModels without an object graph."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import natural_key, some
from tf2torch.graph import Dims, Graph, Node, node_name, tensor_name
from tf2torch.graph.control_flow import constant_truth, take_branches
from tf2torch.graph.op_table import KEEPS_VALUES, PLACEHOLDER, VARIABLE, Ops
from tf2torch.importers.tensorflow.examples import start_behind_parser
from tf2torch.importers.tensorflow.graph_def import read_meta_graph
from tf2torch.importers.tensorflow.input_tensors import before_first_weights, describe_tensors, require_used
from tf2torch.importers.tensorflow.predictions import find_predictions
from tf2torch.importers.tensorflow.program import Input, Model, Program, choose_signature, link
from tf2torch.importers.tensorflow.tables import fill_stored_tables
from tf2torch.importers.tensorflow.training_flags import inference_value
from tf2torch.readers.protos import dtype_of, partial_shape
from tf2torch.readers.storage import computed

_READS_A_BATCH = re.compile(r"IteratorGetNext(Sync)?|QueueDequeue(Many|UpTo)?(V2)?")
_IMAGE_CONVOLUTIONS = {"Conv2D", "DepthwiseConv2dNative"}
_KEEPS_CHANNELS = Ops(KEEPS_VALUES, "Pad MirrorPad Add Sub Mul RealDiv")
_PARTITION = re.compile(r"(.*)/part_(\d+)")
_FIRST_WITH_SCALAR_PLACEHOLDERS = 22  # before this graph version, the empty shape meant an unknown one


def open_graph_file(checkpoint: Checkpoint, path: Path, options: RecordingOptions) -> Model:
    return open_meta_graph(checkpoint, *read_meta_graph(path), options)


def open_meta_graph(checkpoint: Checkpoint, meta_graph: Any, program: Program, options: RecordingOptions) -> Model:
    declared: dict[str, Input] = {}
    if chosen := choose_signature(meta_graph.signature_def, options.signature):
        definition = meta_graph.signature_def[chosen]
        if not all(info.name for side in (definition.inputs, definition.outputs) for info in side.values()):
            raise Tf2TorchError(f"The signature {chosen} uses sparse tensors. Pass --signature with a dense one.")
        for name in sorted(definition.inputs, key=natural_key):
            info = definition.inputs[name]
            declared[tensor_name(info.name)] = Input(name, dtype_of(info.dtype).name, partial_shape(info.tensor_shape))
        program.outputs = {
            n: tensor_name(definition.outputs[n].name) for n in sorted(definition.outputs, key=natural_key)
        }
    if options.output_tensors:
        program.choose_outputs(options.output_tensors)
    program.flatten()
    ends = {name for name, consumers in program.consumers().items() if not consumers}
    chosen_inputs = describe_tensors(program, options.fed_tensors)
    inputs, settings = _replace_inputs(program, declared, chosen_inputs)
    _replace_old_bucketizing(program)
    inputs += start_behind_parser(program)
    fill_stored_tables(checkpoint, program)
    take_branches(program, partial(constant_truth, program))
    program.link_constants(checkpoint)
    if not program.outputs:
        program.outputs = {name: f"{name}:0" for name in find_predictions(program, ends)}
        program.notes.append(f"Took {some(program.outputs)} as the graph's output. Pass --output-tensor to choose.")
    if dead := [name for name, tensor in program.outputs.items() if node_name(tensor) not in program.nodes]:
        raise Tf2TorchError(f"{some(dead)} is not computed outside training. Pass another --output-tensor.")
    needed = {node.name for node in program.upstream(program.outputs.values())}
    program.inputs = {name: tensor for name, tensor in program.inputs.items() if node_name(tensor) in needed}
    require_used(program, chosen_inputs)
    if not program.inputs:
        raise Tf2TorchError(f"{some(program.outputs)} depends on no input. Pass --output-tensor with one that does.")
    _link_variables(program, checkpoint, needed)
    program.prune()
    inputs = [_as_image(program, fed) for fed in inputs if fed.name in program.inputs]
    for fed in inputs:
        placeholder = program.producer(program.inputs[fed.name])
        placeholder.attrs = {**placeholder.attrs, "shape": Dims(fed.shape)}
    other_names = {tensor: described.name for tensor, described in declared.items()}
    return Model(inputs, lambda _: program, before_first_weights(program), other_names, settings)


def _replace_old_bucketizing(program: Program) -> None:
    """Early tf.Transform used an op of tf.contrib, which is Bucketize with the edges as an operand."""
    for node in (node for node in program.nodes.values() if node.kind == "BucketizeWithInputBoundaries"):
        source = program.source_of(node.inputs[1])
        edges = program.constant(
            source.inputs[0] if source.kind in ("Reshape", "Squeeze", "ExpandDims") else node.inputs[1]
        )
        if edges is not None and node.attrs["T"].kind == "float":
            node.kind, node.inputs = "Bucketize", node.inputs[:1]
            node.attrs = {"T": node.attrs["T"], "boundaries": edges.reshape(-1).tolist()}
            program.node_notes[node.name] = "Bucketize ran in the place of tf.contrib's BucketizeWithInputBoundaries."


def _replace_inputs(
    program: Program, declared: dict[str, Input], chosen: dict[str, Input]
) -> tuple[list[Input], dict[str, Array]]:
    """Give every input a placeholder of ours, and every setting its value for inference. Returns both."""
    found = declared | chosen
    for node in program.nodes.values():
        found |= {tensor: fed for tensor, fed in fed_outputs(program, node).items() if tensor not in found}
    inputs, aliases, settings = [], {}, {}
    for tensor, described in found.items():
        value = None if tensor in chosen else inference_value(program, tensor, described)
        if value is None and tensor not in chosen and _default_serves(program, tensor, described, tensor in declared):
            if (default := program.constant(program.producer(tensor).inputs[0])) is not None:
                settings[described.name] = default
            continue
        if value is None:
            aliases[tensor] = program.feed(described)
            inputs.append(described)
        else:
            settings[described.name] = np.asarray(value)
            aliases[tensor] = program.add_array(described.name, np.asarray(value), DTYPES[described.dtype])
            program.node_notes[node_name(aliases[tensor])] = f"{described.name} was set to {value}, as for inference."
    program.redirect(aliases)
    return inputs, settings


def _default_serves(program: Program, tensor: str, described: Input, is_declared: bool) -> bool:
    """A signature's array is an input even if it has a default. A scalar with a default is a setting."""
    node = program.producer(tensor)
    if node.kind != "PlaceholderWithDefault":
        return False
    default = program.constant(node.inputs[0])
    return not is_declared or (default is not None and not default.shape and described.dtype != "string")


def fed_outputs(graph: Graph, node: Node) -> dict[str, Input]:
    if node.kind in PLACEHOLDER:
        shape = node.attrs.get("shape", Dims(None)).sizes
        if not shape and node.kind == "Placeholder" and graph.version < _FIRST_WITH_SCALAR_PLACEHOLDERS:
            shape = None
        return {f"{node.name}:0": Input(node.name, node.attrs["dtype"].name, shape)}
    if not _READS_A_BATCH.fullmatch(node.kind):
        return {}
    if "output_types" in node.attrs:
        dtypes, shapes = node.attrs["output_types"], [dims.sizes for dims in node.attrs["output_shapes"]]
    else:
        queue, batch = graph.producer(node.inputs[0]), (None,) if len(node.inputs) > 1 else ()
        dtypes = node.attrs["component_types"]
        shapes = [(*batch, *(dims.sizes or ())) for dims in queue.attrs.get("shapes", [])]
    tensors = (f"{node.name}:{at}" for at in range(len(dtypes)))
    return {
        tensor: Input(tensor.removesuffix(":0"), dtypes[at].name, shapes[at] if shapes else None)
        for at, tensor in enumerate(tensors)
    }


def _as_image(program: Program, described: Input) -> Input:
    """Freezing often loses an input's shape, but the first convolution still tells its rank and channels."""
    if described.shape is not None and (len(described.shape) != 4 or described.shape[3]):
        return described
    consumers = program.consumers()
    pending = [node_name(program.inputs[described.name])]
    for name in pending:
        for node, position in consumers[name]:
            if node.kind in _IMAGE_CONVOLUTIONS and not position and node.attrs["data_format"] == "NHWC":
                if (kernel := program.source_of(node.inputs[1]).value) and len(kernel.shape) == 4:
                    return described._replace(shape=(*(described.shape or (None,) * 4)[:3], kernel.shape[2]))
            elif node.kind in _KEEPS_CHANNELS and node.name not in pending:
                pending.append(node.name)
    return described


def _link_variables(program: Program, checkpoint: Checkpoint, needed: set[str]) -> None:
    # A graph may read EMA shadows by their own names, which --ema takes away.
    stored = {**(checkpoint.raw or checkpoint).tensors, **checkpoint.tensors}
    stored = {tensor.name: tensor for tensor in stored.values() if tensor.name} | stored
    variables = [node for node in program.nodes.values() if node.kind in VARIABLE]
    missing = []
    for node in variables:
        if node.name not in needed:
            continue
        shape, part = _shape_of(node), _PARTITION.fullmatch(node.name)
        tensor = stored.get(node.name) or stored.get(node.attrs["shared_name"])
        if tensor and (shape == tensor.shape or not shape):
            link(node, tensor)
        elif part and (whole := stored.get(part[1])) and len(whole.shape) == len(shape):
            earlier = (program.nodes.get(f"{part[1]}/part_{at}") for at in range(int(part[2])))
            link(node, whole)
            node.value = _partition(whole, shape, [_shape_of(other) for other in earlier if other])
        else:
            missing.append(node.name)
    if missing:
        raise Tf2TorchError(
            f"{checkpoint.location} holds no value of the right name and shape for the graph's variable "
            f"{some(missing)}. Use the graph that was saved with it, or pass --output-tensor with a tensor before them."
        )


def _shape_of(variable: Node) -> tuple[int, ...]:
    return tuple(size or 0 for size in variable.attrs["shape"].sizes or ())


def _partition(whole: Tensor, shape: tuple[int, ...], earlier: list[tuple[int, ...]]) -> Tensor:
    cut = [axis for axis, size in enumerate(shape) if size != whole.shape[axis]]
    if len(cut) > 1:
        raise Tf2TorchError(f"{whole.path} is partitioned along several axes. Freeze the graph, and record that.")
    starts = [sum(other[axis] for other in earlier) if axis in cut else 0 for axis in range(len(shape))]
    box = tuple((at, at + size) for at, size in zip(starts, shape, strict=True))
    return computed(whole.path, shape, whole.dtype, partial(whole.read, box))
