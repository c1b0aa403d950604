"""A TFLite model as a Program: one node for each op of its float twin, under TensorFlow's name where it has one."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import Tf2TorchError
from tf2torch.graph import Graph, Layer, Node, TensorType, node_name
from tf2torch.graph.op_table import RECURRENT
from tf2torch.importers import tflite
from tf2torch.importers.tensorflow.program import Grid, Input, Model, Program
from tf2torch.importers.tflite.ops import NO_VALUE, Quantization, Subgraph
from tf2torch.importers.tflite_runner.float_twin import CONVERTS, FloatTwin
from tf2torch.importers.tflite_runner.interpreter import Output, TfliteRunner

_NOT_OPERATORS = ("Const", "Placeholder", "Variable", NO_VALUE)
_FUSED = "fused_activation_function"
_ACTIVATIONS = {"RELU": "Relu", "RELU6": "Relu6", "TANH": "Tanh", "RELU_N1_TO_1": "RELU_N1_TO_1"}
_KINDS = {
    "CONV_2D": "Conv2D", "CONV_3D": "Conv3D", "DEPTHWISE_CONV_2D": "DepthwiseConv2dNative", "FULLY_CONNECTED": "MatMul",
    "TRANSPOSE_CONV": "Conv2DBackpropInput", "MAX_POOL_2D": "MaxPool", "AVERAGE_POOL_2D": "AvgPool",
}  # fmt: skip
_WINDOWS = {"strides": "strides", "dilation_rate": "dilations", "pool_size": "ksize"}


def open_tflite(checkpoint: Checkpoint, signature: str | None) -> Model:
    source = tflite.op_graph(checkpoint, signature)
    translated = tflite.layer_graph(source)
    twin = FloatTwin(checkpoint, signature)
    program = _program(source, translated, twin)
    inputs = [
        Input(name, *program.type_of(tensor), _grid(name, source.quantization.get(tensor)))
        for name, tensor in program.inputs.items()
    ]
    outputs = []
    for name, tensor in program.outputs.items():
        stored = source.outputs[name]
        if twin.is_quantized and program.type_of(tensor).dtype == "float32":
            rounded = Node(f"{node_name(tensor)}/quantized", "QuantizeAndDequantize", [tensor])
            rounded.types = [program.type_of(tensor)]
            program.outputs[name] = program.add(rounded).outputs[0]
        grid = _grid(name, source.quantization.get(stored))
        outputs.append(Output(program.outputs[name], tensor, twin.index_of[stored], grid))
    if twin.is_quantized:
        program.notes.append(
            "The model is quantised. Its inputs and outputs are recorded as the floats that they stand for, and the "
            "values between them come from the same model without quantisation."
        )
    program.prune()
    fed = {tensor: described.grid for tensor, described in zip(program.inputs.values(), inputs, strict=True)}
    shown = [tensor for node in program.nodes.values() if node.inputs for tensor in node.outputs]
    shown += [output.unquantized for output in outputs]
    shown = [t for t in dict.fromkeys(shown) if t in twin.index_of and t not in fed and _holds_numbers(program, t)]
    program.runner = TfliteRunner(twin, fed, shown, outputs, _keeps_state(source))
    other_names = {source.producer(tensor).origin: name for name, tensor in source.inputs.items()}
    return Model(inputs, lambda _: program, other_names=other_names)


def _program(source: Subgraph, translated: Graph, twin: FloatTwin) -> Program:
    """Also tells the twin what its tensors are called, and which activations to split off."""
    program = Program(inputs=dict(source.inputs), outputs=dict(source.outputs), functions=source.functions)
    program.nodes, program.notes = source.copy().nodes, list(source.notes)
    operators = [node for node in program.nodes.values() if node.kind not in _NOT_OPERATORS]
    for node in program.nodes.values():
        node.controls = []
        node.types = list(_float_types(source, node))
    for position, node in enumerate(operators):
        twin.name_tensors(position, node.inputs, node.outputs)
    twin.name_ends(source.inputs, source.outputs)
    aliases = {}
    for position, node in enumerate(operators):
        if node.kind in CONVERTS:
            aliases[node.outputs[0]] = node.inputs[0]
            continue
        known = translated.nodes.get(node.name)
        if activation := _activation(node, known):
            known = translated.producer(known.inputs[0]) if known and not isinstance(known, Layer) else known
            inner = program.add(replace(node, name=f"{node.name}/{node.kind}"))
            twin.split_activation(position, activation, inner.outputs[0])
            node.kind, node.inputs, node.attrs = _ACTIVATIONS[activation], inner.outputs[:1], {}
            node = inner
        if known:
            _as_in_tensorflow(program, source, translated, node, known)
    program.redirect(aliases)
    return program


def _float_types(source: Subgraph, node: Node) -> Iterator[TensorType]:
    for tensor, stored in zip(node.outputs, node.types, strict=True):
        yield stored._replace(dtype="float32") if tensor in source.quantization else stored


def _activation(node: Node, known: Node | None) -> str | None:
    """The fused one, or the ReLU that the layer graph finds in the range of a quantised result."""
    if _FUSED not in node.attrs or node.kind in RECURRENT or known is None or known.kind == node.kind:
        return None
    fused = node.attrs[_FUSED]
    if fused == "NONE":
        fused = str(known.attrs.get("activation", known.kind)).upper()
    return fused if fused in _ACTIVATIONS else None


def _as_in_tensorflow(program: Program, source: Subgraph, translated: Graph, node: Node, known: Node) -> None:
    """Probes and diagnoses know TensorFlow's ops. An op with no single equivalent keeps TFLite's name."""
    if node.kind == "CUSTOM" and known.kind == "Conv2DTranspose":
        node.kind = "TRANSPOSE_CONV"
    if isinstance(known, Layer):
        if node.kind in _KINDS:
            node.kind, node.attrs = _KINDS[node.kind], _window(known)
        return
    added = [translated.producer(tensor) for tensor in known.inputs if node_name(tensor) not in source.nodes]
    if known.inputs and all(operand.kind == "Const" for operand in added) and known.kind != "BiasAdd":
        constants = {operand.outputs[0]: program.add(copy(operand)).outputs[0] for operand in added}
        node.kind, node.attrs = known.kind, known.attrs
        node.inputs = [constants.get(tensor, tensor) for tensor in known.inputs]


def _window(layer: Layer) -> dict[str, Any]:
    if "padding" not in layer.attrs:
        return {}
    attrs = {theirs: [1, *layer.attrs[ours], 1] for ours, theirs in _WINDOWS.items() if ours in layer.attrs}
    data_format = "NDHWC" if layer.kind == "Conv3D" else "NHWC"
    return {**attrs, "padding": layer.attrs["padding"].upper(), "data_format": data_format}


def _grid(name: str, quantization: Quantization | None) -> Grid | None:
    if quantization is None:
        return None
    if len(quantization.scales) > 1:
        raise Tf2TorchError(f"{name} has a scale for each channel. Name the model that was converted to TFLite.")
    return Grid(quantization.dtype, quantization.scales[0], (*quantization.zero_points, 0)[0])


def _holds_numbers(graph: Graph, tensor: str) -> bool:
    return graph.type_of(tensor).dtype not in ("", "resource", "variant", "string")


def _keeps_state(source: Subgraph) -> bool:
    """A fused sequence layer also keeps its last state, but only because TFLite leaves the reset to the caller."""
    every_call = [node for node in source.nodes.values() if node.kind != "CALL_ONCE"]
    bodies = [node for body in source.called_functions(every_call).values() for node in body.nodes.values()]
    if any(node.kind == "ASSIGN_VARIABLE" for node in (*every_call, *bodies)):
        return True
    holders = (node for node in every_call for t in node.inputs if source.producer(t).kind == "Variable")
    return any("SEQUENCE" not in node.kind for node in holders)
