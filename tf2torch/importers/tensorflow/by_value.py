"""Link live variables to the stored tensors that hold the same values."""

from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.text import natural_key, some


class Live(NamedTuple):
    variable: Any
    layer: Any  # None if it is not known

    @property
    def label(self) -> str:
        name = str(self.variable.name).partition(":")[0]
        return name if "/" in name or not hasattr(self.layer, "name") else f"{self.layer.name}/{name}"


def has_value(live: Live, tensor: Tensor) -> bool:
    return _digest(live.variable.numpy()) == _digest(tensor.read())


def link_by_value(
    checkpoint: Checkpoint, wanted: dict[str, Live], known: dict[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """Completes `known`. Returns the links, and what the user should know about them."""
    links, taken = dict(known), set(known.values())
    values = {name: _digest(live.variable.numpy()) for name, live in wanted.items() if name not in known}
    shapes = {shape for shape, _ in values.values()}
    stored: dict[object, list[Tensor]] = {}
    for tensor in checkpoint.tensors.values():
        if tensor.shape in shapes and tensor.dtype.itemsize and tensor not in taken:
            stored.setdefault(_digest(tensor.read()), []).append(tensor)
    # A fresh optimizer slot equals a zero bias, so other roles are only a last resort.
    for key, group in stored.items():
        stored[key] = [t for t in group if t.role == "weight"] or [t for t in group if t.role != "optimizer"]
    scopes = {id(wanted[name].layer): _scope(tensor) for name, tensor in links.items()}

    def likeness(name: str, tensor: Tensor) -> tuple[bool, int]:
        live = wanted[name]
        is_sibling = live.layer is not None and scopes.get(id(live.layer)) == _scope(tensor)
        return is_sibling, max(_shared_ending(live.label, n) for n in (tensor.path, tensor.name, *tensor.aliases))

    def best(name: str) -> list[Tensor]:
        scores = {tensor: likeness(name, tensor) for tensor in stored.get(values[name], []) if tensor not in taken}
        top = max(scores.values(), default=None)
        return [tensor for tensor, score in scores.items() if score == top]

    def link(name: str, tensor: Tensor) -> None:
        links[name] = tensor
        taken.add(tensor)
        scopes[id(wanted[name].layer)] = _scope(tensor)

    for name in values:
        if len(group := stored.get(values[name], [])) == 1 and group[0] not in taken:
            link(name, group[0])
    # The surest go first, so that they can settle their siblings.
    for needed in ((True, 0), (False, 2), (True, 0), (False, 0)):
        for name in values:
            if name not in links and len(tied := best(name)) == 1 and likeness(name, tied[0]) >= needed:
                link(name, tied[0])
    by_order = []
    for name in values:
        if name not in links and (tied := best(name)):
            link(name, min(tied, key=lambda tensor: natural_key(tensor.path)))
            if len(tied) > 1:
                by_order.append(links[name].path)
    # Keras rebuilds a layer that nested models share once for each of them.
    twins = {(wanted[name].label, values[name]): links[name] for name in values if name in links}
    for name in values:
        if name not in links and (twin := twins.get((wanted[name].label, values[name]))):
            link(name, twin)
    note = f"Several stored tensors are equal, and no name tells them apart. Linked by their order: {some(by_order)}."
    return links, [note] if by_order else []


def _digest(values: Any) -> tuple[tuple[int, ...], bytes]:
    array = np.asarray(values)
    if array.dtype.kind in "fV" and array.itemsize != 4:  # a model may be loaded in another precision than it was saved
        array = array.astype("float32")
    return array.shape, blake2b(array.tobytes(), digest_size=16).digest()


def _scope(tensor: Tensor) -> str:
    """Exports list variables by number, and only their names have scopes."""
    return (tensor.name if "/" in tensor.name else tensor.path).rpartition("/")[0]


def _shared_ending(first: str, second: str) -> int:
    pairs = list(zip(reversed(first.split("/")), reversed(second.split("/")), strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))
