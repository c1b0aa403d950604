"""Layers that act only in training."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.windows import image
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import call, shortest, source
from tf2torch.codegen.values import Term, Value
from tf2torch.graph import Layer

_AUGMENTATIONS = """
RandomBrightness RandomColorDegeneration RandomColorJitter RandomContrast RandomElasticTransform RandomErasing
RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight RandomHue RandomInvert RandomPerspective RandomPosterization
RandomRotation RandomSaturation RandomSharpness RandomShear RandomTranslation RandomWidth RandomZoom AugMix CutMix MixUp
RandAugment Solarization Equalization
"""


@layer("Dropout SpatialDropout#D", "rate noise_shape data_format", arguments="training", keeps_mask=True)
def dropout(b: Builder, node: Layer) -> Value:
    x, rate, pinned = b.real(), shortest(node.attrs["rate"]), node.kwargs.get("training")
    if pinned is False:
        return x
    if not rate and "noise_shape" not in node.attrs:
        b.remark("The graph takes the rate of dropout as an input, so it is 0 in")
    if node.kind == "SpatialDropout1D":
        x = b.value(x, 3)
        shared = [1]
    elif node.kind != "Dropout":
        x = image(b)
        shared = list(x.order[2:])
    else:
        sizes = node.attrs.get("noise_shape") or []
        shared = (
            [x.rank + at for at, size in enumerate([1] * (x.rank - len(sizes)) + list(sizes), -x.rank) if size == 1]
            if sizes
            else []
        )
    if pinned:
        if shared:
            raise Unsupported("there is no translation of a shared mask that is pinned to training")
        b.remark("These drop at inference too, as the model asks")
        dropped = b.let(call("F.dropout", x, rate, training=True), x)
        b.random.add(source(dropped.code))
        return dropped
    if not shared:
        return b.each("module(x)", x, module=b.module("nn.Dropout", rate))
    if shared == list(x.order[2:]) and x.rank <= 5 and not x.order[0]:
        return b.each("module(x)", x, module=b.module(f"nn.Dropout{x.rank - 2}d", rate))
    dims = tuple(sorted(map(x.order.index, shared)))
    return b.each("module(x)", x, module=b.module("tf2torch.nn.SharedDropout", rate, shared=dims))


@layer(
    "AlphaDropout GaussianDropout GaussianNoise",
    "rate stddev",
    only={"noise_shape": None, "training": False},
    keeps_mask=True,
)
def noise(b: Builder, node: Layer) -> Value:
    if node.kwargs.get("training") is False:
        return b.real()
    name = "nn.AlphaDropout" if node.kind == "AlphaDropout" else f"tf2torch.nn.{node.kind}"
    return b.each("module(x)", b.real(), module=b.module(name, node.attrs.get("rate", node.attrs.get("stddev"))))


@layer("ActivityRegularization", "l1 l2", keeps_mask=True)
def activity_regularization(b: Builder, node: Layer) -> Term:
    b.remark("Regularisers and constraints are not carried")
    return b.term(0)


@layer(_AUGMENTATIONS, "*", only={"training": False})
def augmentation(b: Builder, node: Layer) -> Value:
    b.remark("Random changes to images in training are not carried")
    return b.real()
