"""A TFLite model as a float model made of Keras' layers and TensorFlow's ops, which all other sources use too."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.stated_layer import is_all_zeros
from tf2torch.common.dtypes import DTYPES
from tf2torch.common.text import some
from tf2torch.graph import Dims, Function, Layer, Node, PartialShape, TensorType
from tf2torch.importers.tflite import schema
from tf2torch.importers.tflite.ops import NO_VALUE, Quantization, Subgraph
from tf2torch.readers.storage import computed
from tf2torch.readers.tflite.layers import recurrent_cells
from tf2torch.readers.tflite.operators import Operator

# Ops whose operands and options are TensorFlow's, and whose names differ only in case.
_ALIKE = """
Abs AddN ArgMax ArgMin Atan2 BatchToSpaceND BitwiseXor BroadcastArgs BroadcastTo Bucketize Cast Ceil ComplexAbs Cos
Cumsum DepthToSpace Elu Equal Exp ExpandDims Fill Floor FloorDiv FloorMod GatherNd Greater GreaterEqual Imag LeakyRelu
Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr MatrixDiag MatrixSetDiag Maximum Mean Minimum MirrorPad
Mul Multinomial Neg NonMaxSuppressionV4 NonMaxSuppressionV5 NotEqual OneHot Pack Pad PadV2 Pow RandomStandardNormal
RandomUniform Range Rank Real Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseSequence ReverseV2 RFFT2D
RightShift Round Rsqrt ScatterNd SegmentSum Select SelectV2 Shape Sign Sin Slice Softmax SpaceToBatchND SpaceToDepth
SparseToDense Split SplitV Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Tanh Tile TopKV2 Transpose Unique
Unpack UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum Where While If ZerosLike
"""
_BY_LETTERS = {name.upper(): name for name in _ALIKE.split()}
_TENSORFLOW_OPS = {kind: _BY_LETTERS[key] for kind in schema.OPERATORS if (key := kind.replace("_", "")) in _BY_LETTERS}
_TENSORFLOW_OPS |= {
    "ADD": "AddV2", "DIV": "RealDiv", "LOGISTIC": "Sigmoid", "CONCATENATION": "ConcatV2", "GATHER": "GatherV2",
    "EMBEDDING_LOOKUP": "GatherV2", "BATCH_MATMUL": "BatchMatMulV2", "LOCAL_RESPONSE_NORMALIZATION": "LRN",
    "REDUCE_MAX": "Max", "REDUCE_MIN": "Min", "REDUCE_PROD": "Prod", "REDUCE_ANY": "Any", "REDUCE_ALL": "All",
    "FAKE_QUANT": "FakeQuantWithMinMaxArgs", "BITCAST": "Bitcast", "VAR_HANDLE": "VarHandleOp",
    "READ_VARIABLE": "ReadVariableOp", "ASSIGN_VARIABLE": "AssignVariableOp",
}  # fmt: skip
_TENSORFLOW_ATTRS = {
    "num_splits": "num_split",
    "values_count": "N",
    "radius": "depth_radius",
    "idx_out_type": "out_idx",
}
# The attribute that gives the dtype of an op's output, where its inputs do not.
_OUTPUT_DTYPE = {
    "Cast": "DstT", "Bitcast": "type", "ReadVariableOp": "dtype", "RandomUniform": "dtype",
    "RandomStandardNormal": "dtype", "Multinomial": "output_dtype",
}  # fmt: skip
_FUSED = "fused_activation_function"
_NOT_FOR_FLOATS = (_FUSED, "pot_scale_int16", "asymmetric_quantize_inputs", "in_data_type", "out_data_type")
_ACTIVATIONS = {"NONE": "linear", "RELU": "relu", "RELU6": "relu6", "TANH": "tanh", "RELU_N1_TO_1": "hard_tanh"}
_CLIPS = {"RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
_ONLY_CONVERTS = ("QUANTIZE", "DEQUANTIZE", "DENSIFY")
_CHANNELS_LAST = {"data_format": "channels_last"}


@dataclass
class FloatModel(Function):
    """It takes and gives floats where the file has quantised integers. These are by the model's names."""

    # The grids that TFLite rounds and clamps each tensor to, in turn, by the tensor's name before any patterns ran.
    roundings: dict[str, list[Quantization]] = field(default_factory=dict)
    quantized_inputs: dict[str, Quantization] = field(default_factory=dict)
    quantized_outputs: dict[str, Quantization] = field(default_factory=dict)

    def prune(self) -> None:
        """The ops that read and write state stay, in their order: the next call's outputs need them."""
        self.effects = [name for name in self.effects if name in self.nodes]
        for earlier, later in pairwise(self.effects):
            self.nodes[later].controls = [earlier]
        roots = [*self.inputs.values(), *self.outputs.values(), *self.effects]
        self.nodes = {node.name: node for node in self.upstream(roots)}


class _NoEquivalent(Exception):
    """The op keeps TFLite's name."""


def layer_graph(source: Subgraph) -> FloatModel:
    """Layers hold the checkpoint's tensors, whose `layout` gives the order of their axes."""
    graph = _Translator(source).translate()
    bodies = {name: body for name, body in source.functions.items() if isinstance(body, Subgraph)}
    graph.functions = {name: _Translator(body).translate() for name, body in bodies.items()}
    for function in graph.functions.values():
        function.functions = graph.functions
    if graph.roundings:
        graph.notes.append(
            "TFLite rounds and clamps this model's values between ops. This is the float model without that."
        )
    for side, quantized in (("Input", graph.quantized_inputs), ("Output", graph.quantized_outputs)):
        for name, (dtype, scales, zero_points, _) in quantized.items():
            zero = zero_points[0] if zero_points else 0
            graph.notes.append(
                f"{side} {name} is {dtype} in the file, with scale {scales[0]:.6g} and zero point {zero}."
            )
    kept = {node.kind for node in graph.every_node() if not isinstance(node, Layer) and node.kind in schema.OPERATORS}
    if kept - {"RFFT2D"}:
        graph.notes.append(f"These ops keep TFLite's names and operands: {some(sorted(kept - {'RFFT2D'}), 12)}.")
    return graph


class _Translator:
    """Each op's last replacement takes the op's name, so that the tensors keep theirs."""

    def __init__(self, source: Subgraph) -> None:
        self._source = source
        self._graph = FloatModel(inputs=dict(source.inputs), outputs=dict(source.outputs), notes=list(source.notes))
        self._graph.nodes = source.copy().nodes
        self._initial_values: dict[str, Tensor] = {}

    def translate(self) -> FloatModel:
        graph, quantization = self._graph, self._source.quantization
        graph.quantized_inputs = {name: quantization[t] for name, t in graph.inputs.items() if t in quantization}
        graph.quantized_outputs = {name: quantization[t] for name, t in graph.outputs.items() if t in quantization}
        self._make_float()
        for node in list(graph.nodes.values()):
            if node.kind in ("Const", "Placeholder", "Variable", NO_VALUE):
                continue
            try:
                self._replace(node)
            except (_NoEquivalent, LookupError, ValueError, struct.error):  # also where operands or options are missing
                graph.nodes[node.name] = node
        graph.result_types = [DTYPES[graph.type_of(tensor).dtype or "variant"] for tensor in graph.outputs.values()]
        for node in graph.nodes.values():
            node.controls = []
        ordered = [node for node in self._source.nodes.values() if graph.nodes[node.name].kind != "NoOp"]
        graph.effects = [node.name for node in ordered if self._touches_state(node)]
        graph.is_stateful = bool(graph.effects)
        graph.prune()
        return graph

    def _touches_state(self, node: Node) -> bool:
        if not node.types or any(self._source.type_of(tensor).dtype == "resource" for tensor in node.inputs):
            return True
        bodies = self._source.called_functions([node]).values()
        return any(dtype == "resource" for body in bodies for inner in body.nodes.values() for dtype, _ in inner.types)

    def _make_float(self) -> None:
        graph = self._graph
        converts = [node for node in graph.nodes.values() if node.kind in _ONLY_CONVERTS and node.inputs and node.types]
        for node in graph.nodes.values():
            node.types = [
                stored._replace(dtype="float32") if tensor in self._source.quantization else stored
                for tensor, stored in zip(node.outputs, node.types, strict=True)
            ]
            if node.kind == "Const" and node.value:
                node.types = [TensorType(node.value.dtype.name, node.value.shape)]
            if "dtype" in node.attrs:
                node.attrs = {**node.attrs, "dtype": DTYPES[node.types[0].dtype]}
        aliases: dict[str, str] = {}
        for node in converts:
            aliases[node.outputs[0]] = aliases.get(node.inputs[0], node.inputs[0])
        graph.redirect(aliases)
        for stored, quantization in self._source.quantization.items():
            if graph.producer(tensor := aliases.get(stored, stored)).kind != "Const":
                graph.roundings.setdefault(tensor, []).append(quantization)

    def _replace(self, node: Node) -> None:
        if self._activation(node) not in _ACTIVATIONS:
            raise _NoEquivalent
        new = _BUILDERS.get(node.kind, _Translator._op)(self, node)
        new.types, new.origin = node.types, node.origin
        if isinstance(new, Layer):
            new.origin, new.ops, new.scope = node.name, [node.name], node.name.rpartition("/")[0]
        if self._activation(node) != "NONE" and "activation" not in new.attrs:
            new.name = f"{node.name}/{new.kind}"
            fused = Node(node.name, self._activation(node), [self._graph.add(new).name + ":0"], types=node.types)
            new = _BUILDERS.get(fused.kind, _Translator._op)(self, fused)
            new.types, new.origin = node.types, node.origin
        self._graph.nodes[node.name] = new

    def _activation(self, node: Node) -> str:
        """Old converters left out a ReLU where the range of the quantised output clamps in the same way."""
        fused: str = node.attrs.get(_FUSED, "NONE")
        quantization = self._source.quantization.get(f"{node.name}:0")
        if fused != "NONE" or _FUSED not in node.attrs or not quantization or node.kind not in _CAN_HIDE_RELU:
            return fused
        if quantization.zero_points != ({"uint8": 0, "int8": -128}.get(quantization.dtype),):
            return fused
        return "RELU6" if abs(255 * quantization.scales[0] - 6) < 0.01 else "RELU"

    # Operands

    def _constant(self, owner: Node, values: Any, dtype: str = "int32") -> str:
        import numpy as np

        array = np.asarray(values, dtype)
        value = computed(f"{owner.name}/constant", array.shape, DTYPES[dtype], lambda: array)
        value.role = "other"
        return self._graph.add_constant(value)

    def _step(self, owner: Node, kind: str, inputs: list[str], shape: PartialShape | None, **attrs: Any) -> str:
        types = [
            TensorType(self._graph.type_of(inputs[-1] if kind == "Conv2DBackpropInput" else inputs[0]).dtype, shape)
        ]
        return self._graph.add(Node(f"{owner.name}/{kind}", kind, inputs, attrs, types=types)).name + ":0"

    def _transposed(self, owner: Node, tensor: str, order: list[int]) -> str:
        shape = self._shape(tensor)
        return self._step(owner, "Transpose", [tensor, self._constant(owner, order)], tuple(shape[at] for at in order))

    def _shape(self, tensor: str) -> PartialShape:
        return self._graph.type_of(tensor).shape or ()

    def _is_given(self, node: Node, position: int) -> bool:
        return position < len(node.inputs) and self._graph.producer(node.inputs[position]).kind != NO_VALUE

    def _weights(self, node: Node, **positions: int) -> dict[str, Tensor] | None:
        """None if the model computes one of them."""
        given = {
            name: self._graph.producer(node.inputs[at]) for name, at in positions.items() if self._is_given(node, at)
        }
        weights = {name: source.value for name, source in given.items() if source.kind == "Const" and source.value}
        return weights if len(weights) == len(given) else None

    def _weighted(self, node: Node, kind: str, data: str, weights: dict[str, Tensor], **settings: Any) -> Layer:
        settings |= {"activation": _ACTIVATIONS[self._activation(node)], "use_bias": "bias" in weights}
        return Layer(node.name, kind, [data], settings, weights=weights)

    def _biased(self, node: Node, product: str, position: int) -> Node:
        if self._is_given(node, position):
            return Node(node.name, "BiasAdd", [product, node.inputs[position]], {"data_format": "NHWC"})
        return Node(node.name, "Identity", [product])

    # Layers

    def _convolution(self, node: Node) -> Node:
        if not (weights := self._weights(node, kernel=1, bias=2)):
            raise _NoEquivalent
        shape, channels = weights["kernel"].shape, self._shape(node.inputs[0])[-1:]
        axes = "dhw" if node.kind == "CONV_3D" else "hw"
        settings = {
            "kernel_size": shape[:3] if node.kind == "CONV_3D" else shape[1:3],
            **_window(node.attrs, axes),
            "dilation_rate": tuple(node.attrs[f"dilation_{axis}_factor"] for axis in axes),
        }
        known = channels[0] if channels else None
        if node.kind == "CONV_3D":
            return self._weighted(node, "Conv3D", node.inputs[0], weights, filters=shape[4], groups=1, **settings)
        if node.kind == "CONV_2D":
            groups = known // shape[3] if known and shape[3] else 1
            return self._weighted(node, "Conv2D", node.inputs[0], weights, filters=shape[0], groups=groups, **settings)
        multiplier = shape[3] // known if known else node.attrs["depth_multiplier"]  # TFLite too ignores the option
        return self._weighted(node, "DepthwiseConv2D", node.inputs[0], weights, depth_multiplier=multiplier, **settings)

    def _transposed_convolution(self, node: Node) -> Node:
        is_custom = node.kind == "CUSTOM"
        options, data, bias = node.attrs, node.inputs[0 if is_custom else 2], 2 if is_custom else 3
        if is_custom:  # MediaPipe stores a C struct, in which padding 1 is SAME and 2 is VALID
            padding, width, height = struct.unpack_from("<3i", node.attrs["custom_options"])
            options = {"padding": {1: "SAME", 2: "VALID"}[padding], "stride_w": width, "stride_h": height}
        settings, kernel = _window(options, "hw"), self._shape(node.inputs[1])
        sizes, wanted = self._shape(data)[1:3], self._shape(node.outputs[0])
        is_as_in_keras = all(
            size and extent and out == size * stride + (max(extent - stride, 0) if options["padding"] == "VALID" else 0)
            for size, extent, stride, out in zip(sizes, kernel[1:3], settings["strides"], wanted[1:3], strict=True)
        )
        if is_as_in_keras and (weights := self._weights(node, kernel=1, bias=bias)):
            settings |= {
                "filters": kernel[0],
                "kernel_size": kernel[1:3],
                "dilation_rate": (1, 1),
                "output_padding": None,
            }
            return self._weighted(node, "Conv2DTranspose", data, weights, **settings)
        if is_custom:
            return self._custom(node)
        inputs = [node.inputs[0], self._transposed(node, node.inputs[1], [1, 2, 0, 3]), data]
        attrs = {"strides": [1, *settings["strides"], 1], "padding": options["padding"], "dilations": [1] * 4}
        return self._biased(
            node, self._step(node, "Conv2DBackpropInput", inputs, wanted, data_format="NHWC", **attrs), 3
        )

    def _dense(self, node: Node) -> Node:
        data, (units, width) = node.inputs[0], self._shape(node.inputs[1])
        if not node.attrs.get("keep_num_dims") and self._shape(data)[1:] != (width,):
            if width is None:
                raise _NoEquivalent
            rows = (self._shape(node.outputs[0]) or (None,))[0]
            data = self._step(node, "Reshape", [data, self._constant(node, [-1, width])], (rows, width))
        if weights := self._weights(node, kernel=1, bias=2):
            return self._weighted(node, "Dense", data, weights, units=units)
        shape = self._shape(node.outputs[0])
        product = self._step(node, "BatchMatMulV2", [data, node.inputs[1]], shape, adj_x=False, adj_y=True)
        return self._biased(node, product, 2)

    def _pooling(self, node: Node) -> Node:
        settings = {"pool_size": (node.attrs["filter_height"], node.attrs["filter_width"]), **_window(node.attrs, "hw")}
        return Layer(
            node.name, "MaxPooling2D" if node.kind == "MAX_POOL_2D" else "AveragePooling2D", node.inputs, settings
        )

    def _recurrent(self, node: Node) -> Node:
        """The weights are by gate, as in `kernel/input`. TFLite keeps the state from one call to the next."""
        sources = [self._graph.producer(tensor) for tensor in node.inputs]
        constants = {at: source.value for at, source in enumerate(sources) if source.kind == "Const" and source.value}
        positions = [at if self._is_given(node, at) else -1 for at in range(len(sources))]
        [(kind, weights)] = recurrent_cells(Operator(schema.OPERATORS.index(node.kind), positions, (), None), constants)
        states = [source.value for source in sources if source.kind == "Variable" and source.value]
        if node.attrs.get("diagonal_recurrent_tensors") or not states or not all(map(is_all_zeros, states)):
            raise _NoEquivalent
        settings = {
            "units": next(iter(weights.values())).shape[0],
            "activation": _ACTIVATIONS[node.attrs[_FUSED]],
            "use_bias": True,
            "return_sequences": True,
            "return_state": False,
            "go_backwards": False,
            "stateful": True,
        }
        if kind == "LSTM":
            settings["recurrent_activation"] = "sigmoid"
        # Keras 3 has neither of these, so they are there only where they have an effect.
        settings |= {name: node.attrs[name] for name in ("cell_clip", "time_major") if node.attrs.get(name)}
        return Layer(node.name, "LSTM" if kind == "LSTM" else "SimpleRNN", node.inputs[:1], settings, weights=weights)

    def _prelu(self, node: Node) -> Node:
        weights, shape = self._weights(node, alpha=1), self._shape(node.inputs[0])
        if weights and len(weights["alpha"].shape) == len(shape) - 1:
            shared = [axis for axis, size in enumerate(weights["alpha"].shape, 1) if size == 1 != shape[axis]]
            return Layer(node.name, "PReLU", node.inputs[:1], {"shared_axes": shared or None}, weights=weights)
        negative = self._step(node, "Minimum", [node.inputs[0], self._constant(node, 0, "float32")], shape)
        scaled = self._step(node, "Mul", [negative, node.inputs[1]], self._shape(node.outputs[0]))
        return Node(node.name, "AddV2", [self._step(node, "Relu", node.inputs[:1], shape), scaled])

    def _named_activation(self, node: Node) -> Node:
        name = (
            "hard_silu"
            if node.kind == "HARD_SWISH"
            else "gelu_approximate"
            if node.attrs.get("approximate")
            else "gelu"
        )
        return Layer(node.name, "Activation", node.inputs, {"activation": name})

    def _l2_normalization(self, node: Node) -> Node:
        return Layer(node.name, "UnitNormalization", node.inputs, {"axis": -1})

    def _custom(self, node: Node) -> Node:
        settings = {"custom_options": node.attrs["custom_options"]}
        return Layer(node.name, node.attrs["custom_code"], node.inputs, settings, is_custom=True)

    def _custom_or_known(self, node: Node) -> Node:
        is_known = node.attrs["custom_code"] == "Convolution2DTransposeBias"
        return self._transposed_convolution(node) if is_known else self._custom(node)

    # Ops

    def _clip(self, node: Node) -> Node:
        bounds = [self._constant(node, bound, node.types[0].dtype) for bound in _CLIPS[node.kind]]
        return Node(node.name, "ClipByValue", [node.inputs[0], *bounds])

    def _initializer(self, node: Node) -> Node:
        """One that only stores constants in variables gives those variables their values."""
        body = self._source.functions[node.attrs["initializer"].name]
        for step in body.nodes.values():
            if step.kind == "ASSIGN_VARIABLE":
                handle, source = map(body.producer, step.inputs)
                source = body.producer(source.inputs[0]) if source.kind in _ONLY_CONVERTS else source
                if source.value is None:
                    raise _NoEquivalent
                self._initial_values[handle.attrs["shared_name"]] = source.value
            elif step.kind not in ("Const", "VAR_HANDLE", *_ONLY_CONVERTS):
                raise _NoEquivalent
        return Node(node.name, "NoOp")

    def _op(self, node: Node) -> Node:
        kind, inputs = _TENSORFLOW_OPS[node.kind], list(node.inputs)
        attrs = {_TENSORFLOW_ATTRS.get(name, name): v for name, v in node.attrs.items() if name not in _NOT_FOR_FLOATS}
        if attrs.pop("offset", False):
            raise _NoEquivalent
        if kind in _OUTPUT_DTYPE:
            attrs[_OUTPUT_DTYPE[kind]] = DTYPES[node.types[0].dtype]
        if kind == "Cast":
            attrs["SrcT"] = DTYPES[self._graph.type_of(inputs[0]).dtype]
        if node.kind == "EMBEDDING_LOOKUP":
            inputs.reverse()
        if kind in ("ConcatV2", "GatherV2"):
            attrs |= {"N": len(inputs)} if kind == "ConcatV2" else {"batch_dims": attrs.get("batch_dims", 0)}
            inputs.append(self._constant(node, attrs.pop("axis", 0)))
        elif kind == "Reshape":
            shape = attrs.pop("new_shape", None)
            # Old files have the shape only as an option, in which [0] stands for a scalar.
            if not self._is_given(node, 1) or len(self._shape(inputs[1])) != 1:
                if shape is None:
                    raise _NoEquivalent
                inputs = [inputs[0], self._constant(node, [] if shape == [0] else shape)]
        elif kind == "Softmax" and (beta := attrs.pop("beta")) != 1:
            inputs = [
                self._step(node, "Mul", [inputs[0], self._constant(node, beta, "float32")], self._shape(inputs[0]))
            ]
        elif kind == "RealDiv" and DTYPES[node.types[0].dtype].kind == "int":
            kind = "TruncateDiv"
        elif kind == "VarHandleOp" and (value := self._initial_values.get(attrs["shared_name"])):
            node.types = [TensorType("resource", value.shape)]
            return Node(node.name, kind, attrs={**attrs, "dtype": value.dtype, "shape": Dims(value.shape)}, value=value)
        return Node(node.name, kind, inputs, attrs)


def _window(options: Mapping[str, Any], axes: str) -> dict[str, Any]:
    strides = tuple(options[f"stride_{axis}"] for axis in axes)
    return {"strides": strides, "padding": {"SAME": "same", "VALID": "valid"}[options["padding"]], **_CHANNELS_LAST}


_CAN_HIDE_RELU = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD")
_BUILDERS: dict[str, Callable[[_Translator, Node], Node]] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D"), _Translator._convolution),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), _Translator._pooling),
    **dict.fromkeys(("UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"), _Translator._recurrent),
    **dict.fromkeys(("HARD_SWISH", "GELU"), _Translator._named_activation),
    **dict.fromkeys(_CLIPS, _Translator._clip),
    "TRANSPOSE_CONV": _Translator._transposed_convolution,
    "FULLY_CONNECTED": _Translator._dense,
    "PRELU": _Translator._prelu,
    "L2_NORMALIZATION": _Translator._l2_normalization,
    "CUSTOM": _Translator._custom_or_known,
    "CALL_ONCE": _Translator._initializer,
}
