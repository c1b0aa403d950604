"""Products of matrices, and the convolutions and norms that no layer was found for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.windows import padded, same_padding
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.syntax import call, code, method, shortest
from tf2torch.codegen.values import Term, Value, compact
from tf2torch.graph import Layer, Node, TensorType
from tf2torch.importers.keras.shapes import broadcast

_WINDOW = "strides padding data_format dilations explicit_paddings"


@op("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", "transpose_a transpose_b adj_x adj_y")
def matmul(b: Builder, node: Node) -> Value:
    sides = []
    for at, names in enumerate((("transpose_a", "adj_x"), ("transpose_b", "adj_y"))):
        x = b.value(at, 2 if node.kind == "MatMul" else None)
        if any(map(node.attrs.get, names)):
            if x.shape is None or "complex" in x.dtype:
                x = b.let(code("x.mH" if node.attrs.get(names[1]) else "x.mT", x=b.plain(x)), TensorType(x.dtype))
            else:
                x = b.value(b.op("Transpose", x, [*range(x.rank - 2), x.rank - 1, x.rank - 2], like=TensorType("")))
        sides.append(b.plain(x))
    left, right = (side.shape or () for side in sides)
    shape = (*broadcast([left[:-2], right[:-2]]), left[-2], right[-1]) if min(len(left), len(right)) > 1 else None
    return b.result(code("a @ b", a=sides[0], b=sides[1]), like=TensorType(sides[0].dtype, shape))


@op("Einsum", "equation")
def einsum(b: Builder, node: Node) -> Value:
    operands = [b.plain(at) for at in range(len(node.inputs))]
    return b.result(call("torch.einsum", node.attrs["equation"], *operands), like=TensorType(operands[0].dtype))


def _window(b: Builder, operand: int, rank: int) -> tuple[Value, dict[str, list[int]]]:
    """The input with its channels first, and the attributes that have a number for each axis."""
    is_first = str(b.node.attrs.get("data_format")).startswith("NC")
    spatial = slice(2, None) if is_first else slice(1, -1)
    given = {name: list(b.node.attrs.get(name) or [1] * (rank + 2)) for name in ("strides", "dilations", "ksize")}
    if any(sizes[0] != 1 or sizes[1 if is_first else -1] != 1 for sizes in given.values()):
        raise Unsupported("its window moves over the batch or the channels")
    if explicit := b.node.attrs.get("explicit_paddings"):
        given |= {"before": list(explicit[::2]), "after": list(explicit[1::2])}
    x = b.channels_first(b.value(operand, rank + 2), 1 if is_first else -1)
    return x, {name: sizes[spatial] for name, sizes in given.items()}


@op("Conv2D Conv3D DepthwiseConv2dNative", _WINDOW)
def conv(b: Builder, node: Node) -> Value:
    rank = 3 if node.kind == "Conv3D" else 2
    (x, window), is_depthwise = _window(b, 0, rank), node.kind.startswith("Depthwise")
    kernel = b.arranged(1, (2, 3, 0, 1) if is_depthwise else (rank + 1, rank, *range(rank)))
    size, strides, gaps = kernel.sizes[:rank], window["strides"], window["dilations"]
    if node.attrs["padding"] == "EXPLICIT":
        x = padded(b, x, list(zip(window["before"], window["after"], strict=True)))
    elif node.attrs["padding"] == "SAME":
        sides = same_padding(x, size, strides, gaps) if None not in (kernel.shape or ()) else None  # type: ignore[arg-type]
        formula = "tf2torch.nn.pad_same(x, size, strides, gaps)"
        x = b.each(formula, x, size=size, strides=strides, gaps=gaps) if sides is None else padded(b, x, sides)
    channels = x.size(x.order[1])
    chosen = {"stride": compact(strides), "dilation": compact(gaps)}
    chosen["groups"] = channels if is_depthwise else channels // kernel.size(rank)
    weight = code("w.flatten(0, 1).unsqueeze(1)", w=kernel) if is_depthwise else kernel
    return b.result(call(f"F.conv{rank}d", x, weight, **{k: v for k, v in chosen.items() if v != 1}), x.permuted)


@op("Conv2DBackpropInput Conv3DBackpropInputV2", _WINDOW)
def conv_transpose(b: Builder, node: Node) -> Value:
    rank = 3 if "3D" in node.kind else 2
    (x, window), wanted = _window(b, 2, rank), b.sizes(0)
    if node.attrs["padding"] == "EXPLICIT":
        raise Unsupported("there is no translation of explicit padding")
    kernel = b.arranged(1, (rank + 1, rank, *range(rank)))
    size = wanted if len(wanted) == rank else [wanted[axis] for axis in x.order[2:]]
    keywords = {"stride": window["strides"], "dilation": window["dilations"], "same": node.attrs["padding"] == "SAME"}
    return b.result(call("tf2torch.nn.conv_transpose_to", x, kernel, size, **keywords), x.permuted)


@op("MaxPool AvgPool MaxPool3D AvgPool3D MaxPoolV2", f"ksize {_WINDOW}")
def pool(b: Builder, node: Node) -> Sequence[Term]:
    rank = 3 if "3D" in node.kind else 2
    if node.kind == "MaxPoolV2":
        return [b.op("MaxPool", b.term(0), **node.attrs, ksize=b.integers(1), strides=b.integers(2))]
    x, window = _window(b, 0, rank)
    if node.attrs["padding"] == "EXPLICIT":
        x = padded(b, x, list(zip(window["before"], window["after"], strict=True)), value=-float("inf"))
    settings: dict[str, Any] = {"pool_size": window["ksize"], "strides": window["strides"]}
    settings["padding"] = "same" if node.attrs["padding"] == "SAME" else "valid"
    settings["data_format"] = "channels_first" if x.order[1] == 1 else "channels_last"
    kind = f"{'Max' if 'Max' in node.kind else 'Average'}Pooling{rank}D"
    return b.convert(Layer(node.name, kind, attrs=settings, types=node.types, origin=node.origin), [x])


@op("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", "epsilon data_format is_training exponential_avg_factor")
def batch_norm(b: Builder, node: Node) -> Value:
    x = b.channels_first(b.value(0, 4), 1 if str(node.attrs.get("data_format")).startswith("NC") else -1)
    keywords = {"eps": shortest(node.attrs.get("epsilon", 1e-4))}
    if node.attrs.get("is_training", True):
        return b.let(call("F.batch_norm", x, None, None, b.plain(1), b.plain(2), training=True, **keywords), x)
    statistics = (method(b.plain(at), "detach") for at in (3, 4))
    return b.let(call("F.batch_norm", x, *statistics, b.plain(1), b.plain(2), **keywords), x)


@op("LRN", "depth_radius bias alpha beta")
def local_response_norm(b: Builder, node: Node) -> Value:
    given = {"depth_radius": 5, "bias": 1.0, "alpha": 1.0, "beta": 0.5} | {
        k: shortest(v) for k, v in node.attrs.items()
    }
    x, size = b.channels_first(b.value(0, 4)), 2 * given["depth_radius"] + 1
    # Torch divides alpha by the window's size.
    return b.let(
        call("F.local_response_norm", x, size, alpha=given["alpha"] * size, beta=given["beta"], k=given["bias"]), x
    )


@op("MatrixInverse MatrixDeterminant Cholesky L2Loss MatrixDiagPart MatrixDiag", only={"adjoint": False})
def matrix_function(b: Builder, node: Node) -> Value:
    formula = {
        "MatrixInverse": "torch.linalg.inv(x)",
        "MatrixDeterminant": "torch.linalg.det(x)",
        "Cholesky": "torch.linalg.cholesky(x)",
        "L2Loss": "x.square().sum() / 2",
        "MatrixDiagPart": "x.diagonal(0, -2, -1)",
        "MatrixDiag": "torch.diag_embed(x)",
    }[node.kind]
    return b.result(code(formula, x=(x := b.plain())), like=TensorType(x.dtype))
