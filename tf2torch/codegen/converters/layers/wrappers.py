"""Layers that apply other layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import code
from tf2torch.codegen.values import Term, Value
from tf2torch.graph import Layer, TensorType
from tf2torch.importers.keras.shapes import output_types

_BY_LAST_AXIS = ("Dense", "Activation", "Dropout", "ReLU", "LeakyReLU", "ELU")


def apply(b: Builder, inner: Layer, x: Value, training: bool | None = None) -> Value:
    """Call a wrapped layer. The file does not give its types."""
    pinned = {} if training is None or inner.kind not in ("Dropout", "BatchNormalization") else {"training": training}
    trainable = inner.attrs.get("trainable", True) and b.node.attrs.get("trainable", True)
    called = replace(inner, inputs=[""], kwargs=pinned, attrs={**inner.attrs, "trainable": trainable})
    called.types = output_types(called, [TensorType(x.dtype, x.shape)])
    results = b.convert(called, [x])
    if len(results) != 1:
        raise Unsupported("the layer in it has several outputs")
    return b.value(results[0])


@layer("Functional", "graph")
def model(b: Builder, node: Layer) -> Sequence[Term]:
    return b.run(node.attrs["graph"], [b.term(at) for at in range(len(node.inputs))])


@layer("TimeDistributed", "layer", arguments="mask training")
def time_distributed(b: Builder, node: Layer) -> Value:
    return replace(_for_each_step(b, node), mask=b.passed_mask())


def _for_each_step(b: Builder, node: Layer) -> Value:
    inner, x, training = node.attrs["layer"], b.value(), node.kwargs.get("training")
    if inner.kind in _BY_LAST_AXIS and not inner.is_custom:
        return apply(b, inner, x, training)
    x = x if x.order[:2] == (0, 1) else b.plain(x)
    _, order = x.without([1])
    steps = b.let(code("x.flatten(0, 1)", x=x), TensorType(x.dtype, (None, *(x.shape or ())[2:])), order)
    mask = b.mask()
    if mask is not None and mask.rank > 2:
        steps = replace(
            steps, mask=b.let(code("x.flatten(0, 1)", x=mask), TensorType("bool", (None, *(mask.shape or ())[2:])))
        )
    y = apply(b, inner, steps, training)
    y = b.plain(y) if y.permuted and y.order[0] else y
    order = (0, 1, *(axis + 1 for axis in y.order[1:])) if y.permuted else ()
    like = TensorType(y.dtype, y.shape and (*(x.shape or ())[:2], *y.shape[1:]))
    return b.result(code("y.unflatten(0, (-1, steps))", y=y, steps=x.size(1)), order, like)


@layer("Pipeline", "layers", only={"training": False})
def pipeline(b: Builder, node: Layer) -> Value:
    x = b.value()
    for inner in node.attrs["layers"]:
        x = apply(b, inner, x)
    return x


@layer("SpectralNormalization", "layer power_iterations", arguments="training")
def spectral_normalization(b: Builder, node: Layer) -> Value:
    """Keras divides the stored kernel itself in each training step, and uses it as it is at inference."""
    b.remark("Spectral normalisation in training is not carried")
    return apply(b, node.attrs["layer"], b.value())
