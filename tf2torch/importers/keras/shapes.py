"""The types of a stock layer's outputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

from tf2torch.common.dtypes import DTYPES
from tf2torch.graph import Layer, Operand, PartialShape, TensorType
from tf2torch.importers.keras.defaults import (
    APPLICATION_LAYERS,
    AUGMENTATIONS,
    COLOR_OPERATIONS,
    MERGES,
    look_up,
    spatial_rank,
)
from tf2torch.importers.keras.definitions import CustomLayer

Size = int | None
Rule = Callable[[Layer, list[PartialShape]], list[PartialShape]]
UNKNOWN = TensorType("")
# What a rule raises if a shape or a setting that it needs is unknown or makes no sense.
NOT_DERIVABLE = (ArithmeticError, LookupError, TypeError, ValueError)
_RULES: dict[str, Rule] = {}
_KEEPS_DTYPE = re.compile(
    r"Identity|Flatten|Reshape|Permute|RepeatVector|(ZeroPadding|Cropping|UpSampling)[123]D|Concatenate|Masking"
    rf"|.*Dropout.*|Activation|ReLU|{MERGES}"
)


def output_types(layer: Layer, inputs: list[TensorType]) -> list[TensorType]:
    """A stock layer with a custom activation keeps the shape that its class gives, as Keras itself takes it to."""
    if isinstance(layer, CustomLayer):
        return [TensorType("", _stated_by_lambda(layer, inputs))]
    if layer.kind == "Functional":
        graph = layer.attrs["graph"]
        return [graph.type_of(tensor) for tensor in graph.outputs.values()]
    if layer.kind == "TimeDistributed":
        inner = output_types(layer.attrs["layer"], [wrapped_input(layer.kind, given) for given in inputs[:1]])
        outer = inputs[0].shape
        return [TensorType(dtype, (*outer[:2], *shape[1:]) if outer and shape else None) for dtype, shape in inner]
    if layer.kind == "Pipeline":
        for step in layer.attrs["layers"]:
            inputs = output_types(step, inputs)
        return inputs
    if any(isinstance(layer.attrs.get(key), CustomLayer) for key in ("layer", "cell")):
        return [UNKNOWN]
    dtype = _dtype(layer, inputs)
    with suppress(*NOT_DERIVABLE):
        shapes: list[Any] = [given.shape for given in inputs]
        if shapes[0] is not None:
            return [TensorType(dtype, checked(shape)) for shape in _shapes(layer, shapes)]
    return [TensorType(dtype)]


def wrapped_input(wrapper: str, given: TensorType) -> TensorType:
    if wrapper == "TimeDistributed" and given.shape:
        return TensorType(given.dtype, (None, *given.shape[2:]))
    return given


def checked(shape: Iterable[Any]) -> PartialShape:
    sizes = tuple(shape)
    if not all(size is None or (isinstance(size, int) and size >= 0) for size in sizes):
        raise ValueError(sizes)
    return sizes


def total(sizes: Iterable[Any], combine: Callable[[list[int]], int] = prod) -> Size:
    listed = list(sizes)
    return None if None in listed else combine(listed)


def broadcast(shapes: Sequence[PartialShape]) -> PartialShape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(max(set(sizes) - {1}, key=lambda size: size is not None, default=1) for sizes in columns)


def concatenated(shapes: Sequence[PartialShape], axis: int) -> PartialShape:
    columns = list(zip(*shapes, strict=True))
    result = [next((size for size in sizes if size is not None), None) for sizes in columns]
    result[axis] = total(columns[axis], sum)
    return tuple(result)


def reshaped(size: Size, target: Sequence[Size]) -> PartialShape:
    others = total(each for each in target if each != -1)
    rest = size // others if size is not None and others else None
    return tuple(rest if each == -1 else each for each in target)


def windows(size: Size, window: int, stride: int, padding: str) -> Size:
    if size is None:
        return None
    reach = {"valid": size - window + 1, "same": size, "causal": size, "full": size + window - 1}[padding.lower()]
    return -(-reach // stride)


def _shapes(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    if isinstance(layer, CustomLayer):
        raise LookupError(layer.kind)
    first, *others = look_up(_RULES, layer.kind)(layer, shapes)
    if layer.attrs.get("activation") == "glu":
        first = (*first[:-1], first[-1] and first[-1] // 2)
    return [first, *others]


def _dtype(layer: Layer, inputs: list[TensorType]) -> str:
    if (mode := layer.attrs.get("output_mode")) == "int":
        if layer.kind == "Discretization":
            return "int64" if layer.attrs["dtype"] == "int64" else "int32"
        return "string" if layer.kind == "StringLookup" and layer.attrs["invert"] else "int64"
    if _KEEPS_DTYPE.fullmatch(layer.kind) and all(not given.dtype.startswith(("float", "bfloat")) for given in inputs):
        return inputs[0].dtype  # Keras casts only floats to the layer's dtype
    policy = layer.attrs["dtype"].rpartition("_from_")[2].removeprefix("mixed_")
    if policy in DTYPES and DTYPES[policy].kind == "float":
        return str(policy)
    return "" if mode else "float32"


def _stated_by_lambda(layer: Layer, inputs: list[TensorType]) -> PartialShape | None:
    stated = layer.attrs.get("output_shape")
    if layer.kind == "Lambda" and isinstance(stated, list) and inputs:
        with suppress(ValueError):
            return checked((inputs[0].shape[0] if inputs[0].shape else None, *stated))
    return None


def _rule(pattern: str) -> Callable[[Rule], Rule]:
    return lambda rule: _RULES.setdefault(pattern, rule)


def _split(layer: Layer, shape: PartialShape) -> tuple[PartialShape, PartialShape, Size]:
    """The leading axes, the spatial ones and the channels."""
    rank = spatial_rank(layer.kind) or 2
    if layer.attrs["data_format"] == "channels_first":
        return shape[: -rank - 1], shape[-rank:], shape[-rank - 1]
    return shape[: -rank - 1], shape[-rank - 1 : -1], shape[-1]


def _join(layer: Layer, leading: PartialShape, space: Iterable[Size], channels: Size) -> PartialShape:
    is_first = layer.attrs["data_format"] == "channels_first"
    return (*leading, channels, *space) if is_first else (*leading, *space, channels)


def _argument(layer: Layer, name: str, shapes: list[PartialShape]) -> PartialShape | None:
    operand = layer.kwargs.get(name)
    return shapes[operand.position] if isinstance(operand, Operand) else None


_RULES |= {
    r"(Batch|Layer|Group|RMS|Unit)?Normalization|Activation|(Leaky|P)?ReLU|ELU|Softmax|.*Dropout.*|GaussianNoise"
    rf"|ActivityRegularization|Masking|Identity|Rescaling|Highway|{COLOR_OPERATIONS}"
    rf"|(?!RandomHeight|RandomWidth)({AUGMENTATIONS})": lambda _, shapes: shapes[:1],
    "|".join(APPLICATION_LAYERS): lambda _, shapes: shapes[:1],
    "RandomHeight": lambda _, shapes: [(*shapes[0][:-3], None, *shapes[0][-2:])],
    "RandomWidth": lambda _, shapes: [(*shapes[0][:-2], None, shapes[0][-1])],
    "(Ternary|Maxout)?Dense": lambda layer, shapes: [(*shapes[0][:-1], layer.attrs["units"])],
    "Flatten": lambda _, shapes: [(shapes[0][0], total(shapes[0][1:]))],
    "Reshape": lambda layer, shapes: [(shapes[0][0], *reshaped(total(shapes[0][1:]), layer.attrs["target_shape"]))],
    "Permute": lambda layer, shapes: [tuple(shapes[0][axis] for axis in (0, *layer.attrs["dims"]))],
    "RepeatVector": lambda layer, shapes: [(shapes[0][0], layer.attrs["n"], shapes[0][1])],
    "Concatenate": lambda layer, shapes: [concatenated(shapes, layer.attrs["axis"])],
    "SpectralNormalization": lambda layer, shapes: _shapes(layer.attrs["layer"], shapes),
}


@_rule("(Reversible)?Embedding")
def _embedding(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    if layer.kwargs.get("reverse"):
        return [(*shapes[0][:-1], layer.attrs["input_dim"])]
    return [(*shapes[0], layer.attrs["output_dim"])]


@_rule("EinsumDense")
def _einsum_dense(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    given, _, result = re.split(",|->", layer.attrs["equation"])
    shape, stated, letters = shapes[0], layer.attrs["output_shape"], given.strip(".")
    elided = len(shape) - len(letters)
    own = shape[elided:] if given.startswith("...") else shape
    sizes = dict(zip(result.strip(".")[::-1], stated[::-1], strict=False)) | dict(zip(letters, own, strict=False))
    named = tuple(sizes[letter] for letter in result.strip("."))
    return [(*shape[:elided], *named) if result.startswith("...") else (*named, *shape[len(letters) :])]


@_rule(MERGES)
def _merge(_: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    """Keras lines up the batch axes, and broadcasts the rest."""
    return [(*broadcast([shape[:1] for shape in shapes]), *broadcast([shape[1:] for shape in shapes]))]


@_rule("Dot")
def _dot(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    first, second = (list(shape) for shape in shapes)
    del first[layer.attrs["axes"][0]], second[layer.attrs["axes"][1]]
    result = (*first, *second[1:])
    return [result if len(result) > 1 else (*result, 1)]


@_rule("(Depthwise|Separable)?Conv[123]D|LocallyConnected[12]D|(Max|Average)Pooling[123]D")
def _sliding_window(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    settings = layer.attrs
    leading, space, channels = _split(layer, shapes[0])
    extents = settings.get("pool_size") or _dilated(layer)
    axes = zip(space, extents, settings["strides"], strict=True)
    sizes = [windows(size, extent, stride, settings["padding"]) for size, extent, stride in axes]
    channels = settings.get("filters") or total((channels, settings.get("depth_multiplier", 1)))
    return [_join(layer, leading, sizes, channels)]


def _dilated(layer: Layer) -> list[int]:
    pairs = zip(layer.attrs["kernel_size"], layer.attrs["dilation_rate"], strict=True)
    return [(size - 1) * rate + 1 for size, rate in pairs]


@_rule("Conv[123]DTranspose")
def _transposed(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    settings, sizes = layer.attrs, list[Size]()
    leading, space, _ = _split(layer, shapes[0])
    extras = settings["output_padding"] or [None] * len(space)
    for size, extent, stride, extra in zip(space, _dilated(layer), settings["strides"], extras, strict=True):
        is_same = settings["padding"] == "same"
        if size is None:
            sizes.append(None)
        elif extra is None:
            sizes.append(size * stride if is_same else size * stride + max(extent - stride, 0))
        else:
            sizes.append((size - 1) * stride + (extent % 2 if is_same else extent) + extra)
    return [_join(layer, leading, settings.get("output_size") or sizes, settings["filters"])]


@_rule("Global(Max|Average)Pooling[123]D")
def _global_pooling(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    leading, space, channels = _split(layer, shapes[0])
    return [_join(layer, leading, [1] * len(space) if layer.attrs["keepdims"] else [], channels)]


@_rule("(ZeroPadding|Cropping|UpSampling|Adaptive(Max|Average)Pooling)[123]D|Resizing|(Center|Random)Crop")
def _resized(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    settings = layer.attrs
    leading, space, channels = _split(layer, shapes[0])
    if "size" in settings:
        sizes = [total(pair) for pair in zip(space, settings["size"], strict=True)]
    elif "padding" in settings:
        sizes = [total((size, *sides), sum) for size, sides in zip(space, settings["padding"], strict=True)]
    elif "cropping" in settings:
        sizes = [total((size, -sum(sides)), sum) for size, sides in zip(space, settings["cropping"], strict=True)]
    else:
        sizes = settings.get("output_size") or [settings["height"], settings["width"]]
    return [_join(layer, leading, sizes, channels)]


def _state_sizes(cell: Layer) -> list[int]:
    """The output's size is that of the last cell."""
    if isinstance(cell, CustomLayer):
        raise LookupError(cell.kind)
    if cell.kind == "StackedRNNCells":
        return [size for inner in cell.attrs["cells"] for size in _state_sizes(inner)]
    return [cell.attrs["units"]] * {"SimpleRNN": 1, "GRU": 1, "LSTM": 2}[cell.kind.removesuffix("Cell")]


@_rule("(SimpleRNN|GRU|LSTM)Cell|StackedRNNCells")
def _cell(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    states = [(shapes[0][0], size) for size in _state_sizes(layer)]
    return [states[-1], *states]


@_rule("SimpleRNN|GRU|LSTM|RNN|ConvLSTM[123]D")
def _recurrent(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    settings, shape = layer.attrs, shapes[0]
    batch = shape[1] if settings.get("time_major") else shape[0]
    if layer.kind.startswith("Conv"):
        states = _sliding_window(layer, [(batch, *shape[2:])]) * 2
    else:
        states = [(batch, size) for size in _state_sizes(settings.get("cell", layer))]
    output = (*shape[:2], *states[-1][1:]) if settings["return_sequences"] else states[-1]
    return [output, *states] if settings["return_state"] else [output]


@_rule("Bidirectional")
def _bidirectional(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    forward, backward = (_shapes(layer.attrs[key], shapes) for key in ("layer", "backward_layer"))
    mode, both = layer.attrs["merge_mode"], [forward[0], backward[0]]
    merged = both if mode is None else [concatenated(both, -1) if mode == "concat" else forward[0]]
    return [*merged, *forward[1:], *backward[1:]]


@_rule("(Additive)?Attention")
def _attention(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    query, value = shapes[:2]
    results = [(*query[:-1], value[-1]), (*query[:-1], value[-2])]
    return results if layer.kwargs.get("return_attention_scores") else results[:1]


@_rule("MultiHeadAttention|GroupQueryAttention")
def _multi_head_attention(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    settings, query = layer.attrs, shapes[0]
    output = (*query[:-1], *(settings.get("output_shape") or query[-1:]))
    if not layer.kwargs.get("return_attention_scores"):
        return [output]
    value: Any = _argument(layer, "value", shapes)
    axes = [axis % len(query) for axis in settings.get("attention_axes") or range(1, len(query) - 1)]
    others = [size for axis, size in enumerate(query[:-1]) if axis not in axes]
    heads = settings.get("num_heads") or settings["num_query_heads"]
    return [output, (*others, heads, *(query[axis] for axis in axes), *(value[axis] for axis in axes))]


@_rule("CategoryEncoding|Discretization|Hashing|HashedCrossing|(Integer|String)Lookup|TextVectorization")
def _encoding(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    settings, shape = layer.attrs, shapes[0]
    if layer.kind == "TextVectorization":
        is_split = settings["split"] is not None
        if is_split:
            shape = (*(shape[:-1] if len(shape) > 1 else shape), settings["output_sequence_length"])
    if settings["output_mode"] == "int":
        return [shape]
    depth: Size
    if settings.get("bin_boundaries") is not None:
        depth = len(settings["bin_boundaries"]) + 1
    elif settings.get("pad_to_max_tokens"):
        depth = settings["max_tokens"]
    else:
        depth = settings.get("num_tokens") or settings.get("num_bins") or settings.get("vocabulary_size")
    if settings["output_mode"] == "one_hot" and (len(shape) < 2 or shape[-1] != 1):
        return [(*shape, depth)]
    return [(*shape[:-1], depth)]


@_rule("MelSpectrogram")
def _mel_spectrogram(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    *leading, samples = shapes[0]
    frames = None if samples is None else samples // layer.attrs["sequence_stride"] + 1
    return [(*leading, layer.attrs["num_mel_bins"], frames)]


@_rule("STFTSpectrogram")
def _stft_spectrogram(layer: Layer, shapes: list[PartialShape]) -> list[PartialShape]:
    settings, (batch, samples, channels) = layer.attrs, shapes[0]
    if settings["data_format"] == "channels_first":
        samples, channels = channels, samples
    frames = windows(samples, settings["frame_length"], settings["frame_step"], settings["padding"])
    bins = settings["fft_length"] // 2 + 1
    if settings["expand_dims"]:
        return [_join(layer, (batch,), (frames, bins), channels)]
    return [_join(layer, (batch,), (frames,), total((channels, bins)))]
