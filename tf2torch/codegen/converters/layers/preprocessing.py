"""Layers that turn text and raw features into indices or vectors."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

from tf2torch.checkpoint.preprocessing import first_index
from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.text import array_of, features
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import Code, call, code
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer, Operand, TensorType, node_name
from tf2torch.importers.keras.defaults import defaults_of

_VOCABULARY = "vocabulary vocabulary_size idf_weights max_tokens pad_to_max_tokens output_mode sparse"
_NAMED_STEPS = {
    "standardize": ("lower_and_strip_punctuation", "lower", "strip_punctuation"),
    "split": ("whitespace", "character"),
}
_UNLEARNED = "the file does not hold its {}. Export the adapted model as a SavedModel, and port that"


def _changed(node: Layer, names: str) -> dict[str, Any]:
    """The settings that are not Keras' defaults, which are those of tf2torch.nn too."""
    defaults = defaults_of(node.kind) or {}
    return {name: node.attrs[name] for name in names.split() if node.attrs.get(name) != defaults.get(name)}


def _encoded(b: Builder, node: Layer, module: Any, *operands: Code, **keywords: Any) -> Value:
    dtype, shape = b.output_type()
    if node.attrs.get("sparse"):
        b.remark("These give dense tensors where Keras gives sparse ones")
    if node.attrs["output_mode"] == "int":
        return b.let(call(module, *operands), TensorType(dtype or "int64", shape))
    vectors = b.let(call(module, *operands, **keywords), TensorType("float32", shape))
    # Keras 3's lookups count in integers, which the next layer turns into floats.
    is_lookup = "vocabulary" in node.weights and node.is_keras3 and node.attrs["output_mode"] != "tf_idf"
    is_output = node.name in map(node_name, b.graph.outputs.values())
    return b.cast(vectors, "int64" if is_lookup and is_output else dtype or "float32")


def _with_vocabulary(b: Builder, node: Layer, names: str) -> Value:
    if "vocabulary" not in node.weights or (node.attrs["output_mode"] == "tf_idf") != ("idf_weights" in node.weights):
        raise Unsupported(_UNLEARNED.format("vocabulary"))
    if first_index(node.weights["vocabulary"].settings or {}) != first_index(node.attrs):
        raise Unsupported("its table does not number the tokens as its settings say")
    if str(node.attrs.get("encoding", "utf-8")).lower().replace("-", "") != "utf8":
        raise Unsupported("its text is not in UTF-8")
    settings = _changed(node, f"{names} output_mode")
    if node.attrs["pad_to_max_tokens"] and node.attrs["output_mode"] != "int":
        settings |= _changed(node, "pad_to_max_tokens max_tokens")
    held = {name: tensor for name, tensor in node.weights.items() if tensor.role == "preprocessing"}
    fill = replace(b.fill("vocabulary", tensors=held), tensors=())  # they are buffers, so there is nothing to freeze
    return _encoded(b, node, b.module(f"tf2torch.nn.{node.kind}", fill=fill, **settings), features(b))


@layer(
    "StringLookup IntegerLookup",
    f"{_VOCABULARY} num_oov_indices mask_token oov_token invert oov_method salt encoding vocabulary_dtype",
)
def lookup(b: Builder, node: Layer) -> Value:
    return _with_vocabulary(b, node, "num_oov_indices mask_token oov_token invert oov_method salt")


@layer(
    "TextVectorization",
    f"{_VOCABULARY} standardize split ngrams output_sequence_length encoding",
    only={"ragged": False},
)
def text_vectorization(b: Builder, node: Layer) -> Value:
    for name, known in _NAMED_STEPS.items():
        if node.attrs[name] not in (None, *known):
            raise Unsupported(
                f"its {name} is a function, which the file does not hold. Port a SavedModel of it, or pass --tf-model"
            )
    if node.attrs["output_mode"] == "one_hot" and node.attrs["split"]:
        raise Unsupported("it gives a ragged tensor")
    return _with_vocabulary(b, node, "standardize split ngrams output_sequence_length")


@layer("Hashing HashedCrossing", "num_bins mask_value salt output_mode sparse")
def hashing(b: Builder, node: Layer) -> Value:
    settings = _changed(node, "mask_value salt output_mode")
    module = b.module(f"tf2torch.nn.{node.kind}", node.attrs["num_bins"], **settings)
    given = [features(b, at) for at in range(len(node.inputs))]
    return _encoded(b, node, module, given[0] if node.kind == "Hashing" else code("given", given=given))


@layer("Discretization", "bin_boundaries num_bins epsilon output_mode sparse")
def discretization(b: Builder, node: Layer) -> Value:
    if "bin_boundaries" not in node.weights:
        raise Unsupported(_UNLEARNED.format("bin edges"))
    b.translation.written.update(node.weights.values())  # the edges stand for tf-keras' summary of the data
    fill = replace(b.fill("discretization", tensors={"bin_boundaries": node.weights["bin_boundaries"]}), tensors=())
    return _encoded(
        b, node, b.module("tf2torch.nn.Discretization", fill=fill, **_changed(node, "output_mode")), features(b)
    )


@layer("CategoryEncoding", "num_tokens output_mode sparse", arguments="count_weights")
def category_encoding(b: Builder, node: Layer) -> Value:
    module = b.module("tf2torch.nn.CategoryEncoding", node.attrs["num_tokens"], **_changed(node, "output_mode"))
    weights = node.kwargs.get("count_weights")
    keywords = {"count_weights": b.plain(weights)} if isinstance(weights, Operand) else {}
    if weights is not None and not keywords:
        raise Unsupported("its count_weights are no tensor")
    return _encoded(b, node, module, features(b), **keywords)


@layer("strings.Reshape strings.Flatten", "target_shape data_format")
def reshape_strings(b: Builder, node: Layer) -> Value:
    shape, x = b.output_type().shape, b.assign(array_of(b))
    if node.attrs.get("data_format") == "channels_first":
        raise Unsupported("it moves the axes of strings")
    sizes = node.attrs.get("target_shape") or [prod(size or -1 for size in (shape or (None, None))[1:])]
    return b.let(code("x.reshape(len(x), *sizes)", x=x, sizes=tuple(sizes)), TensorType("string", shape))


@layer("strings.Concatenate", "axis")
def concatenate_strings(b: Builder, node: Layer) -> Value:
    parts = [array_of(b, at) for at in range(len(node.inputs))]
    return b.let(call("np.concatenate", parts, node.attrs["axis"]), TensorType("string", b.output_type().shape))
