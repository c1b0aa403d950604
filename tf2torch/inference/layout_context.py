"""What a layer's surroundings say about its layout, which its own tensors do not."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice
from math import prod

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.keras_names import default_kind
from tf2torch.common.boxes import Shape
from tf2torch.graph.dataflow import DataOp
from tf2torch.inference.layers import SourceLayer, TargetLayer
from tf2torch.replay.flow import Flow

_VALUES_NEARBY = 16
_MAX_GUESSES = 4
_KIND = re.compile(r"[/_]?(conv(\dd)?|batch_?norm(alization)?|bn|norm|dense|fc)")
_COUNTED_APART = ("conv1d", "conv2d", "conv3d", "dense", "batch_normalization")


class LayoutContext:
    """Guesses from the sizes of the layers, for when no model was run."""

    is_recorded = False

    def __init__(self, sources: Sequence[SourceLayer] = (), targets: Sequence[TargetLayer] = ()) -> None:
        self._dense = [layer for layer in sources if len(layer.shape) == 2 and layer.family == "plain"]
        self._convolutions = [layer for layer in sources if len(layer.shape) > 2 and not layer.compound]
        self._convolutions += [layer for layer in sources if layer.role == "pointwise"]
        self._widths = {layer.rows for layer in self._convolutions}
        self._widths |= {w for o in sources if o.family == "recurrent" for w in _recurrent_widths(o)}
        self._norms: dict[str, list[SourceLayer]] = {}
        for norm in (layer for layer in sources if layer.recipes == ("batch_norm",)):
            self._norms.setdefault(_stem(norm), []).append(norm)
        self._is_generative = any(getattr(layer.module, "transposed", False) for layer in targets)

    def is_depthwise(self, kernel: Tensor) -> bool:
        return bool(re.search(r"depthwise|(?<![a-z])dw", f"{kernel.path} {kernel.name}".lower()))

    def is_in_fused_cell(self, kernel: Tensor) -> bool:
        """Whether one op runs a whole LSTM with it."""
        return False

    def flattened(self, dense: SourceLayer, inputs: int) -> list[list[int]]:
        """Shapes, or just channels, that its input may have had before a Flatten."""
        feeds_it = (other.rows == inputs != other.size // other.rows != dense.rows for other in self._dense)
        if not self._convolutions or inputs in self._widths or any(feeds_it):
            return []
        if inputs == dense.rows and any(other is not dense and other.rows == inputs for other in self._dense):
            return []
        channels = dict.fromkeys(layer.rows for layer in reversed(self._convolutions))
        return [[count] for count in channels if count > 1 and inputs % count == 0][:_MAX_GUESSES]

    def flattened_among_others(self, dense: SourceLayer) -> list[tuple[int, list[int]]]:
        """Where a flattened part of its input starts, and the shape that it had."""
        return []

    def unflattened(self, dense: SourceLayer) -> list[int]:
        """Channel counts that its output may be reshaped to."""
        if not self._is_generative or any(other.size == other.rows * dense.rows for other in self._dense):
            return []
        channels = dict.fromkeys(size for layer in self._convolutions for size in layer.shape[:-3:-1])
        return [count for count in channels if 1 < count < dense.rows and dense.rows % count == 0][:_MAX_GUESSES]

    def norms_beside(self, dense: SourceLayer, is_after: bool) -> list[SourceLayer]:
        """A norm that stands between it and a Flatten or a Reshape."""
        return []

    def head_counts(self, layer: SourceLayer, width: int) -> list[int]:
        return []

    def norm_after(self, layer: SourceLayer) -> SourceLayer | None:
        """The batch norm that alone takes its output, with nothing in between. Here, the one named after it."""
        norms = [norm for norm in self._norms.get(_stem(layer), []) if norm.size == layer.rows]
        return norms[0] if len(norms) == 1 and _stem(layer) else None


class RecordedLayoutContext(LayoutContext):
    """Reads the ops and shapes around each layer from the trace."""

    is_recorded = True

    def __init__(self, flow: Flow, sources: Sequence[SourceLayer] = ()) -> None:
        super().__init__()
        self._flow = flow
        self._holders = {path: layer for layer in sources for path in layer.members}

    def is_depthwise(self, kernel: Tensor) -> bool:
        users = self._flow.users.get(kernel.path)
        return "Depthwise" in users[0].kind if users else super().is_depthwise(kernel)

    def is_in_fused_cell(self, kernel: Tensor) -> bool:
        return any(op.kind in ("BlockLSTM", "LSTMBlockCell") for op in self._flow.users.get(kernel.path, []))

    def _values_near(self, layer: SourceLayer, is_after: bool) -> list[str]:
        flow, users = self._flow, self._flow.users.get(layer.members[0], [])[:1]
        if is_after:
            return list(islice(flow.downstream([v for op in users for v in op.outputs], layer.members), _VALUES_NEARBY))
        return list(islice(flow.upstream([value for op in users for value in op.inputs]), _VALUES_NEARBY))

    def _ops_near(self, layer: SourceLayer, is_after: bool) -> list[DataOp]:
        flow, values = self._flow, self._values_near(layer, is_after)
        if is_after:
            return [op for value in values for op in flow.consumers.get(value, [])]
        return [flow.producer[value] for value in values if value in flow.producer]

    def _shapes_near(self, layer: SourceLayer, is_after: bool) -> list[Shape]:
        layers = (layer, *self.norms_beside(layer, is_after))
        values = (value for layer in layers for value in self._values_near(layer, is_after))
        return [self._flow.shapes[value] for value in values if value in self._flow.shapes]

    def norms_beside(self, dense: SourceLayer, is_after: bool) -> list[SourceLayer]:
        if not dense.rows:
            return []
        width = dense.rows if is_after else dense.size // dense.rows
        near = {self._holders.get(path) for op in self._ops_near(dense, is_after) for path in self._flow.weights[op]}
        return [n for n in near if n and n.shape == (width,) and {"batch_norm", "layer_norm"} & set(n.recipes)][:1]

    def flattened(self, dense: SourceLayer, inputs: int) -> list[list[int]]:
        if any(re.search("MatMul|Einsum", op.kind) and not op.weights for op in self._ops_near(dense, False)[:4]):
            return []  # attention's heads, which every framework joins alike
        shapes = self._shapes_near(dense, is_after=False)
        ops = [op for layer in (dense, *self.norms_beside(dense, False)) for op in self._ops_near(layer, False)]
        is_reshaped = any(re.search("reshape|flatten", op.kind, re.IGNORECASE) for op in ops)
        if not is_reshaped and any(shape[-1:] == (inputs,) for shape in shapes[:1]):
            return []  # the sizes fit by accident, as with the joined final states of two directions
        return _merged_axes(shapes, inputs)

    def flattened_among_others(self, dense: SourceLayer) -> list[tuple[int, list[int]]]:
        flow, found = self._flow, []
        for op in (op for op in self._ops_near(dense, False)[:4] if op.kind.startswith("Concat")):
            widths = [flow.shapes.get(value, (0,))[-1:] or (0,) for value in op.inputs]
            if sum(width for (width,) in widths) == dense.size // dense.rows:
                for number, value in enumerate(op.inputs):
                    shapes = [flow.shapes[v] for v in islice(flow.upstream([value]), 4) if v in flow.shapes]
                    start = sum(width for (width,) in widths[:number])
                    found += [(start, shape) for shape in _merged_axes(shapes, widths[number][0])]
        return found

    def unflattened(self, dense: SourceLayer) -> list[int]:
        following = (op for layer in (dense, *self.norms_beside(dense, True)) for op in self._ops_near(layer, True))
        if any(re.search("MatMul|Einsum", op.kind) and not op.weights for op in following):
            return []
        shapes = _merged_axes(self._shapes_near(dense, is_after=True), dense.rows)
        return list(dict.fromkeys(shape[-1] for shape in shapes))

    def head_counts(self, layer: SourceLayer, width: int) -> list[int]:
        shapes = (shape[-3:] for shape in self._shapes_near(layer, is_after=True) if len(shape) > 3)
        sizes = dict.fromkeys(size for shape in shapes for size in shape)
        return [size for size in sizes if 1 < size < width and width % size == 0][:_MAX_GUESSES]

    def norm_after(self, layer: SourceLayer) -> SourceLayer | None:
        flow = self._flow
        values = [value for op in flow.users.get(layer.members[-1], []) for value in op.outputs]
        takers = [op for value in values for op in flow.consumers.get(value, [])]
        for op in takers:
            if op.kind in ("Identity", "Cast"):
                takers += [following for value in op.outputs for following in flow.consumers.get(value, [])]
        takers = [op for op in takers if op.kind not in ("Identity", "Cast", "Shape")]
        found = {self._holders.get(next(iter(flow.weights[op]), "")) for op in takers}
        norm = found.pop() if len(found) == 1 else None
        return norm if norm and norm.recipes == ("batch_norm",) and norm.size == layer.rows else None


def _stem(layer: SourceLayer) -> str:
    """`block1` for both `block1_conv` and `block1_bn`. Keras' own numbers count each kind apart, so they give none."""
    if layer.route and default_kind(layer.route[-1]) in _COUNTED_APART:
        return "/".join(layer.route[:-1])
    return _KIND.sub("", "/".join(layer.route).lower()).strip("/_")


def _merged_axes(shapes: Sequence[Shape], size: int) -> list[list[int]]:
    endings = dict.fromkeys(shape[start:] for shape in shapes for start in range(1, len(shape) - 1))
    return [list(ending) for ending in endings if prod(ending) == size and 1 < ending[-1] < size][:_MAX_GUESSES]


def _recurrent_widths(cell: SourceLayer) -> set[int]:
    units = {tensor.shape[0] for name, tensor in cell.tensors.items() if "recurrent" in name}
    return units | {2 * count for count in units}
