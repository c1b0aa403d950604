"""What a recipe is given: the tensors of one layer of the source, in TensorFlow's layout."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tf2torch.checkpoint import Node, Tensor, layouts
from tf2torch.checkpoint.stated_layer import GRU_GATES, LSTM_GATES
from tf2torch.common.boxes import Shape
from tf2torch.common.specs import text
from tf2torch.common.text import some
from tf2torch.plan import Remarks, build
from tf2torch.plan.expr import Expr
from tf2torch.recipes.spellings import BIAS

# Options that a mapping resolves before the recipe sees them.
TEMPLATE = text()  # text with the rule's captures filled in
OTHER_LAYER = text()  # a path in the source, which arrives as a layer


class Misfit(Exception):
    """The tensors are not those of this kind of layer. A pattern with captures passes over such a layer."""


@dataclass(frozen=True)
class Supplied:
    """A neutral value that torch expects and TensorFlow does not store."""

    value: Expr


Weights = Mapping[str, Expr | Supplied]


class StoredLayer:
    def __init__(self, node: Node, remarks: Remarks | None = None) -> None:
        self.node = node
        self.remarks = remarks or Remarks()

    @property
    def settings(self) -> Mapping[str, object]:
        """The layer's Keras config. Empty where the source stores none."""
        tensors = (node.tensor for node in (self.node, *self.node.children.values()) if node.tensor)
        return next((tensor.settings for tensor in tensors if tensor.settings), {})

    def note(self, text: str) -> None:
        self.remarks.notes.append(f"{'/'.join(self.node.route()) or 'The layer'}: {text}")

    def has(self, name: str) -> bool:
        child = self.node.children.get(name)
        return child is not None and child.leads_to_tensor()

    def part(self, names: Sequence[str]) -> StoredLayer:
        """The sublayer under the first of these spellings."""
        for name in names:
            if (child := self.node.children.get(name)) and child.leads_to_tensor():
                return StoredLayer(child, self.remarks)
        raise self._lacks(names[0])

    def _lacks(self, name: str) -> Misfit:
        held = some(name for name, child in self.node.children.items() if _is_present(child)) or "no weights"
        return Misfit(f"it has no {name}; it holds {held}")

    def get(self, names: Sequence[str], shape: Shape | None = None) -> Expr | None:
        """The tensor under the first of these spellings, if there is one."""
        for name in names:
            child = self.node.children.get(name)
            if child and (value := _value_of(child)):
                if shape is not None and value.shape != shape:
                    raise Misfit(f"its {name} has shape {value.shape}, where {shape} is expected")
                return value
        return None

    def need(self, names: Sequence[str], shape: Shape | None = None) -> Expr:
        value = self.get(names, shape)
        if value is None:
            raise self._lacks(names[0])
        return value

    def main(self, names: Sequence[str], ranks: Collection[int]) -> Expr:
        """The layer's main tensor. TF1 code often stores it bare, under the layer's own name."""
        value = _in_tensorflow_order(self.node.tensor) if self.node.tensor else self.need(names)
        if value.dtype.kind == "int":
            raise Misfit(f"its {names[0]} is quantised ({value.dtype}), so its values mean nothing without their scale")
        if value.ndim not in ranks:
            expected = " or ".join(map(str, ranks))
            raise Misfit(f"its {names[0]} has shape {value.shape}, where {expected} axes are expected")
        return value

    def bias(self, size: int) -> dict[str, Expr]:
        value = self.get(BIAS, (size,))
        return {} if value is None else {"bias": value}


def _is_present(node: Node) -> bool:
    first = node.first_tensor()  # usually enough, and it spares a walk at each level of a deep path
    return bool(first and first.role == "weight") or any(tensor.role == "weight" for tensor in node.tensors())


def _value_of(node: Node) -> Expr | None:
    """TFLite and Keras 1 store a recurrent layer's weights gate by gate."""
    if node.tensor:
        return _in_tensorflow_order(node.tensor)
    for names in (LSTM_GATES, GRU_GATES):
        gates = [child.tensor for name in names if (child := node.children.get(name)) and child.tensor]
        if len(gates) == len(names):
            return build.concat([_in_tensorflow_order(gate) for gate in gates], -1)
    return None


def _in_tensorflow_order(tensor: Tensor) -> Expr:
    """TFLite, Theano and graphs that multiply by a transpose each store kernels in their own way."""
    value = build.source(tensor)
    if not tensor.layout:
        return value
    if tensor.layout == layouts.UNKNOWN:
        raise Misfit(
            f"the file does not show whether its kernel of shape {value.shape} has the window first or last. "
            "Map the kernel alone, with a `rearrange`, and a `flip` of the window if Theano trained it"
        )
    if len(tensor.layout) != value.ndim:
        raise Misfit(f"it is stored as {tensor.layout} with shape {value.shape}, so it needs a `rearrange`")
    for axis in layouts.mirrored_axes(tensor.layout):
        value = build.flip(value, axis)
    return build.permute(value, layouts.tensorflow_order(tensor.layout))
