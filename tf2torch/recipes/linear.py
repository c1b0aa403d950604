"""Dense and embedding layers."""

import re
from math import prod
from typing import Any

from tf2torch.common.specs import COUNT, SIZE, TEXT, ListOf
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import Misfit, StoredLayer, Weights
from tf2torch.recipes.record import Axes, Constructor, Options, Settings, Shapes, recipe
from tf2torch.recipes.spellings import (
    BIAS,
    KERNEL,
)

DENSE = Axes("i o", "o i")
KERNEL_AND_BIAS = ("kernel", "bias?use_bias")
_EMBEDDINGS = ("embeddings", "_embeddings", "embedding", "weights", "weight", "W")
# Attention's projections: into the heads, out of them, and into query, key and value at once.
_INTO_HEADS, _FROM_HEADS, _FUSED = "...i,ihd->...hd", "...hd,hdo->...o", "...i,ithd->...thd"


def _build_linear(settings: Settings, shapes: Shapes) -> Constructor:
    return Constructor("nn.Linear", shapes["weight"][::-1], {} if "bias" in shapes else {"bias": False})


@recipe(
    "dense",
    keras={"Dense": KERNEL_AND_BIAS},
    spellings=(*KERNEL, *BIAS),
    axes=DENSE,
    modules=("nn.Linear",),
    also_in=("nn.Conv1d", "nn.Conv2d", "nn.Conv3d"),
    is_one_op=True,
    options={"flatten": ListOf(SIZE, or_one=True), "flatten_start": COUNT},
    build=_build_linear,
)
def dense(layer: StoredLayer, flatten: list[int] | None = None, flatten_start: int | None = None) -> Weights:
    """Dense to nn.Linear. After a Flatten, `flatten` is that layer's input shape, or just its channels."""
    kernel = layer.main(KERNEL, [2])
    bias = layer.bias(kernel.shape[1])
    if flatten_start is not None:
        return {"weight": _partly_flattened(kernel, flatten or [], flatten_start), **bias}
    if not flatten:
        return {"weight": DENSE.to_torch(kernel), **bias}
    if kernel.shape[0] % flatten[-1] or (len(flatten) > 1 and prod(flatten) != kernel.shape[0]):
        raise ShapeError(
            f"`flatten: {flatten}` does not give the {kernel.shape[0]} inputs that the kernel takes. If they are "
            "joined with other features, add `flatten_start` with the position of the first."
        )
    if len(flatten) > 1 and flatten[0] != flatten[-1]:
        layer.remarks.notes.append(f"`flatten: {flatten}` is read channels last: it has {flatten[-1]} channels.")
    return {"weight": channels_first_inputs(kernel, flatten[-1]), **bias}


def _partly_flattened(kernel: Expr, flatten: list[int], start: int) -> Expr:
    stop = start + prod(flatten)
    if len(flatten) < 2 or stop > kernel.shape[0]:
        raise ShapeError(f"`flatten_start` needs the whole shape in `flatten`, within the {kernel.shape[0]} inputs.")
    parts = [
        channels_first_inputs(build.take(kernel, 0, rows), flatten[-1] if rows.start == start else 1)
        for rows in (range(start), range(start, stop), range(stop, kernel.shape[0]))
        if rows
    ]
    return build.concat(parts, 1)


def channels_first_inputs(kernel: Expr, channels: int) -> Expr:
    """TensorFlow flattens with the channels changing fastest, torch with them changing slowest."""
    return build.rearrange(kernel, "(s c) o -> o (c s)", {"c": channels})


def _equations(layer: StoredLayer, module: Any) -> list[Options]:
    equations = {3: [_INTO_HEADS, _FROM_HEADS], 4: [_FUSED]}.get(layer.main(KERNEL, [3, 4]).ndim, [])
    if "output" in layer.node.name:
        equations.reverse()
    return [{"equation": equation} for equation in equations]


@recipe(
    "einsum_dense",
    keras={"EinsumDense": KERNEL_AND_BIAS},
    spellings=(*KERNEL, *BIAS),
    axes=DENSE,  # once the input axes are merged, and the output axes too
    modules=("nn.Linear",),
    is_one_op=True,
    options={"equation": TEXT},
    variants=({"equation": "abc,cde->abde"}, {"equation": "abcd,cde->abe"}),
    variants_for=_equations,
    build=_build_linear,
)
def einsum_dense(layer: StoredLayer, equation: str = "") -> Weights:
    """EinsumDense to nn.Linear, with the input axes merged, and the output axes too."""
    kernel = layer.main(KERNEL, range(1, 7))
    found = re.fullmatch(r"([a-zA-Z.]+),([a-zA-Z]+)->([a-zA-Z.]+)", equation.replace(" ", ""))
    if not found:
        raise ShapeError('the file does not say which axes are inputs. Add `with: {equation: "abc,cde->abde"}`.')
    given, own, result = found.groups()
    inputs, outputs = [a for a in given if a in own], [a for a in result if a in own]
    if len(own) != kernel.ndim:
        raise Misfit(f"its kernel has shape {kernel.shape}, but the equation names the axes {own}")
    if sorted(inputs + outputs) != sorted(set(own)) or len(set(own)) < len(own):
        raise ShapeError(f"{equation} has other weights for each position, which nn.Linear cannot hold.")
    sizes = dict(zip(own, kernel.shape, strict=True))
    ordered = build.permute(kernel, [own.index(axis) for axis in outputs + inputs])
    weight = build.reshape(ordered, [prod(sizes[axis] for axis in side) for side in (outputs, inputs)])
    bias = layer.get(BIAS)
    if bias is None:
        return {"weight": weight}
    return {"weight": weight, "bias": _full_bias(bias, result, {axis: sizes[axis] for axis in outputs})}


def _full_bias(bias: Expr, result: str, outputs: dict[str, int]) -> Expr:
    """Keras broadcasts a bias from the right, and it may cover only some of the output axes."""
    if "." in result.lstrip("."):
        raise ShapeError("its bias is aligned with the last axes. Write a letter for each axis in place of `...`.")
    covered = dict(zip(reversed(result), reversed(bias.shape), strict=False))
    if bias.ndim > len(result) or any(size not in (1, outputs.get(axis)) for axis, size in covered.items()):
        raise ShapeError(f"its bias of shape {bias.shape} differs by position, which nn.Linear cannot hold.")
    bias = build.reshape(bias, [covered.get(axis, 1) for axis in outputs])
    for number, size in enumerate(outputs.values()):
        if bias.shape[number] != size:
            bias = build.take(bias, number, [0] * size)
    return build.reshape(bias, [prod(outputs.values())])


@recipe(
    "embedding",
    keras={"Embedding": ("embeddings",)},
    spellings=_EMBEDDINGS,
    axes=Axes("i o", "i o"),
    modules=("nn.Embedding", "nn.EmbeddingBag"),
    also_in=("nn.Linear",),
    build=lambda settings, shapes: Constructor("nn.Embedding", shapes["weight"], {}),
)
def embedding(layer: StoredLayer) -> Weights:
    """Embedding to nn.Embedding."""
    table = layer.main(_EMBEDDINGS, [2])
    return {"weight": build.source(table.sources()[0])}  # a row per token, even if it also serves as a kernel
