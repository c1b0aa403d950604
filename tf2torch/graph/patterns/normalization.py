"""Batch, layer, group and RMS normalization, fused or spelled out."""

from collections.abc import Iterator
from math import prod
from typing import Any

from tf2torch.graph.core import Layer
from tf2torch.graph.patterns.activations import shortest
from tf2torch.graph.patterns.matching import Match, Matcher, layer

# Keras clips before a root, and so does a quantised sum.
_PADDED = "variance + C(epsilon) | Maximum(Minimum(variance + C(epsilon), 1e999), 0) | Relu(variance + C(epsilon))"
_INVERSE = f"(Rsqrt({_PADDED}) | 1 / Sqrt({_PADDED}) | Reciprocal(Sqrt({_PADDED})))"
_SCALED = (
    "{0} * {1} * W(gamma) | W(gamma) * ({0} / Sqrt({2})) | W(gamma) * {0} / Sqrt({2}) | {0} * {1} | {0} / Sqrt({2})"
)
_CENTRED = _SCALED.format("(x - mean)", _INVERSE, _PADDED)
_NORMALIZED = (
    f"x * (factor := {_INVERSE} * W(gamma) | {_INVERSE}) + (W(beta) - mean * factor | -mean * factor)"
    f" | ({_CENTRED}) + W(beta) | {_CENTRED}"
)
_RMS = _SCALED.format("x", _INVERSE, _PADDED)
_AFFINE = "{0} * W(gamma) + W(beta) | {0} * W(gamma) | {0} + W(beta) | {0}"

_MEAN = "(mean | StopGradient(mean))"
_SQUARES = f"SquaredDifference(x, {_MEAN}) | (x - {_MEAN}) * (x - {_MEAN})"
_CORRECTED = f"(a := Mean({_SQUARES}, _)) - (b := Mean(x - {_MEAN}, _)) * b"
_BY_SQUARES = "(a := Mean(x * x, _)) - mean * mean"
_VARIANCE = (
    f"(a := Mean({_SQUARES}, _)) | Maximum({_CORRECTED}, 0) | Relu({_CORRECTED})"
    f" | {_BY_SQUARES} | Maximum({_BY_SQUARES}, 0) | Relu({_BY_SQUARES})"
)
# TFLite spells out a batch norm in training mode, with the channels last.
_BY_TFLITE = (
    "Transpose((t := Transpose((flat := Reshape(x, _)), _)) * (factor := one * {0} | {0})"
    " + (zero - mean * factor | -mean * factor), _)"
).format("Rsqrt((variance := Mean(SquaredDifference(t, (mean := Mean(t, _))), _)) + C(epsilon))")
# Keras 2's group norm weights every number by one, if it has no mask.
_WEIGHTED = "(a := Sum((ones := Reshape(OnesLike(_), _) | 1) * {0}, _)), (b := Sum(ones + ZerosLike(x), _))"
_BATCH_WEIGHTS = ("gamma", "beta", "moving_mean", "moving_variance")


def batch_norm(ops: Matcher, tensor: str) -> Iterator[Layer]:
    node = ops.node(tensor)
    pattern = "FusedBatchNorm(x, W(gamma) | one, W(beta) | zero, W(moving_mean), W(moving_variance))"
    found = ops.first(pattern, tensor)
    if not found or node.attrs.get("is_training", True):
        return
    if _is_filled(ops, found, "one", 1) and _is_filled(ops, found, "zero", 0):
        axis = 1 if node.attrs.get("data_format", "NHWC").startswith("NC") else -1
        settings = {"axis": axis, "epsilon": shortest(node.attrs.get("epsilon", 1e-4))}
        if (factor := node.attrs.get("exponential_avg_factor", 1)) != 1:
            settings["momentum"] = round(1 - factor, 7)
        yield _layer("BatchNormalization", ops, found, _BATCH_WEIGHTS, **settings)


def normalization(ops: Matcher, tensor: str) -> Iterator[Layer]:
    for found in ops.match(_NORMALIZED, tensor):
        rank, epsilon = ops.rank(found["x"]), ops.scalar(found["epsilon"])
        if ops.weight(found["mean"]) and ops.weight(found["variance"]):
            found |= {"moving_mean": found["mean"], "moving_variance": found["variance"]}
            rank = rank or 2  # vectors lie along the last axis, whatever the rank
            for axis in reversed(range(1, rank)):
                if _lie_along(ops, found, _BATCH_WEIGHTS, [axis], rank):
                    settings = {"axis": -1 if axis == rank - 1 else axis, "epsilon": epsilon}
                    yield _layer("BatchNormalization", ops, found, _BATCH_WEIGHTS, **settings)
            continue
        axes = _moment_axes(ops, found)
        if not axes or 0 in axes:
            continue
        if _lie_along(ops, found, ("gamma", "beta"), axes, rank):
            yield _layer("LayerNormalization", ops, found, axis=_spelled(axes, rank), epsilon=epsilon)
        others = [axis for axis in range(1, rank) if axis not in axes]
        if others in ([1], [rank - 1]) and _lie_along(ops, found, ("gamma", "beta"), others, rank):  # instance norm
            groups = ops.graph.type_of(found["x"]).shape[others[0]] or -1  # type: ignore[index]
            yield _layer("GroupNormalization", ops, found, groups=groups, axis=_spelled(others, rank), epsilon=epsilon)


def fused_layer_norm(ops: Matcher, tensor: str) -> Iterator[Layer]:
    """Keras 2 makes each example a channel, and lets a batch norm in training mode take its moments."""
    fused = "FusedBatchNorm((flat := Reshape(x, _)), one, zero, _, _)"
    for found in ops.match(_AFFINE.format(f"(back := Reshape((norm := {fused} | {_BY_TFLITE}), _))"), tensor):
        x, rank, epsilon = found["x"], ops.rank(found["x"]), _epsilon_over_channels(ops, found)
        if epsilon is None or not ops.reshapes(found["back"], x, list):
            continue
        for first in reversed(range(1, rank)):
            axes = list(range(first, rank))
            is_flat = ops.reshapes(found["flat"], x, lambda s: [1, prod(s[:first]), prod(s[first:]), 1])  # noqa: B023
            is_plain = _is_filled(ops, found, "one", 1) and _is_filled(ops, found, "zero", 0)
            if is_flat and is_plain and _lie_along(ops, found, ("gamma", "beta"), axes, rank):
                yield _layer("LayerNormalization", ops, found, axis=_spelled(axes, rank), epsilon=epsilon)


def _epsilon_over_channels(ops: Matcher, found: Match) -> float | None:
    """None unless `norm` takes the moments of each entry along the second axis."""
    if "epsilon" not in found:
        attrs = ops.node(found["norm"]).attrs
        return shortest(attrs["epsilon"]) if attrs.get("is_training") and attrs.get("data_format") == "NCHW" else None
    is_moved = ops.before_channels_last(found["t"]) and ops.before_channels_first(found["norm"])
    is_reduced = all(ops.axes(ops.node(found[name]).inputs[1], 4) == [0, 1, 2] for name in ("mean", "variance"))
    return ops.scalar(found["epsilon"]) if is_moved and is_reduced else None


def group_norm(ops: Matcher, tensor: str) -> Iterator[Layer]:
    affine = _AFFINE.replace("gamma", "scale").replace("beta", "shift")  # these may come after the groups are joined
    for found in ops.match(affine.format(f"(back := Reshape({_NORMALIZED}, _))"), tensor):
        grouped, sizes = ops.first("Reshape(x, _)", found["x"]), ops.sizes(found["x"]) or ()
        if not grouped or not ops.reshapes(found["back"], grouped["x"], list):
            continue
        x, rank = grouped["x"], len(sizes) - 1
        for axis in (rank - 1, 1):
            groups = sizes[axis] if rank > 1 else None
            if not isinstance(groups, int) or _moment_axes(ops, found) != [a for a in range(1, rank + 1) if a != axis]:
                continue
            is_split = ops.reshapes(found["x"], x, lambda s: [*s[:axis], groups, s[axis] // groups, *s[axis + 1 :]])  # noqa: B023
            channels = ops.shape(x, 0)[axis] if is_split else 0
            inner, outer = ops.weights(found, "gamma", "beta"), ops.weights(found, "scale", "shift")
            wanted = (groups, channels // groups, *[1] * (rank - 1 - axis))
            shapes = [(1,) * rank + ops.fixed_shape(found[name]) for name in inner]
            fits = all(shape[-len(wanted) :] == wanted and prod(shape) == channels for shape in shapes)
            if not is_split or not fits or (inner and outer) or any(w.shape != (channels,) for w in inner.values()):
                continue
            renamed = {**found, "x": x}
            renamed |= {new: found[old] for old, new in (("scale", "gamma"), ("shift", "beta")) if old in found}
            if _lie_along(ops, renamed, tuple(outer), [axis], rank):
                spelled, epsilon = _spelled([axis], rank), ops.scalar(found["epsilon"])
                yield _layer("GroupNormalization", ops, renamed, groups=groups, axis=spelled, epsilon=epsilon)


def rms_norm(ops: Matcher, tensor: str) -> Iterator[Layer]:
    for found in ops.match(_RMS, tensor):
        squares, rank = ops.first("Mean(x * x, _)", found["variance"]), ops.rank(found["x"])
        axes = _reduced_axes(ops, found["variance"], rank) if squares and squares["x"] == found["x"] else []
        if axes and 0 not in axes and "gamma" in found and _lie_along(ops, found, ("gamma",), axes, rank):
            weights = {"scale": ops.weights(found, "gamma")["gamma"]}
            epsilon = ops.scalar(found["epsilon"])
            yield layer("RMSNormalization", [found["x"]], weights, axis=_spelled(axes, rank), epsilon=epsilon)


def _layer(kind: str, ops: Matcher, found: Match, names: tuple[str, ...] = ("gamma", "beta"), **settings: Any) -> Layer:
    weights = ops.weights(found, *names)
    return layer(kind, [found["x"]], weights, **settings, center="beta" in weights, scale="gamma" in weights)


def _spelled(axes: list[int], rank: int) -> int | list[int]:
    return -1 if axes == [rank - 1] else axes[0] if len(axes) == 1 else axes


def _is_filled(ops: Matcher, found: Match, name: str, number: int) -> bool:
    if name not in found or ops.first(f"Fill(_, {number})", found[name]) is not None:
        return True
    node = ops.node(found[name])
    return bool(node.kind == "Const" and node.value and (node.value.read() == number).all())


def _lie_along(ops: Matcher, found: Match, names: tuple[str, ...], axes: list[int], rank: int) -> bool:
    """Whether these weights are stored with the sizes of these axes, and are applied along them."""
    sizes = ops.sizes(found["x"]) or ("",) * rank
    for name, weight in ops.weights(found, *names).items():
        shape = ops.fixed_shape(found[name])
        applied = (1,) * (rank - len(shape)) + shape
        if not 0 < len(shape) <= rank or weight.shape != tuple(applied[axis] for axis in axes):
            return False
        if any(sizes[axis] != applied[axis] and (applied[axis] == 1 or isinstance(sizes[axis], int)) for axis in axes):
            return False
    return True


def _reduced_axes(ops: Matcher, tensor: str, rank: int) -> list[int]:
    node = ops.node(tensor)
    return ops.axes(node.inputs[1], rank) if node.attrs.get("keep_dims") else []


def _moment_axes(ops: Matcher, found: Match) -> list[int]:
    """The axes over which `mean` and `variance` are the moments of `x`. Empty if they are not."""
    known, rank = {name: found[name] for name in ("x", "mean")}, ops.rank(found["x"])
    means = ops.match(f"(a := Mean(x, _)) | DivNoNan({_WEIGHTED.format('x')})", found["mean"], known)
    weighted = f"DivNoNan({_WEIGHTED.format('SquaredDifference(x, mean)')})"
    mean, variance = next(means, None), next(ops.match(f"{_VARIANCE} | {weighted}", found["variance"], known), None)
    if not mean or not variance:
        return []
    sums = [_reduced_axes(ops, part[name], rank) for part in (mean, variance) for name in "ab" if name in part]
    return sums[0] if all(axes == sums[0] for axes in sums) else []
