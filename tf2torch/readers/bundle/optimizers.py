"""The optimizers of an object graph. Older ones record their slots; newer ones keep plain lists."""

from tf2torch.checkpoint import Node, Tensor
from tf2torch.checkpoint.optimizer import SLOTS, Family, StoredOptimizer, class_by_name
from tf2torch.readers.bundle.object_graph import ObjectGraph
from tf2torch.readers.name_roles import mark_slot

_KERAS3_SLOTS = (*dict.fromkeys(slot.keras3 for slots in SLOTS.values() for slot in slots), "average")
_SIGNS = {"_average_gradients": "RMSprop", "_velocities": "Adam", "momentums": "SGD"}


def read_optimizers(graph: ObjectGraph, tensors: list[Tensor]) -> list[StoredOptimizer]:
    """Also links the listed slots to their weights."""
    by_name: dict[str, list[Tensor]] = {}
    if graph.optimizers:
        for tensor in tensors:
            if tensor.role == "weight":
                by_name.setdefault(tensor.name, []).append(tensor)
    wrapped = {node.children[key] for node in graph.optimizers for key in node.children.keys() & {"inner_optimizer"}}
    found = {node: _start(node, node in wrapped) for node in graph.optimizers if "inner_optimizer" not in node.children}
    for slot in graph.slots:
        if slot.value.tensor and slot.value.tensor.role != "ema" and slot.optimizer in found:
            stored = found[slot.optimizer]
            stored.add(slot.value.tensor)
            if stored.family == "TF1":
                stored.kind = class_by_name(slot.value.tensor.name.split("/")[-1:])
    for node, stored in found.items():
        if "_variables" in node.children:
            _link_lists(node, stored, by_name)
    return list(found.values())


def _start(node: Node, is_wrapped: bool) -> StoredOptimizer:
    names = node.children
    family: Family = "legacy Keras" if "iter" in names else "TF1"
    if "_variables" in names:
        family = "Keras 3" if "_trainable_variables" in names else "tf-keras"
    stored = StoredOptimizer("/".join(node.route()), family, scales_loss=is_wrapped or "loss_scale" in names)
    stored.scalars = {name.lstrip("_"): c.tensor for name, c in names.items() if c.tensor and not c.tensor.shape}
    if counter := stored.scalars.get("iter") or stored.scalars.get("iterations"):
        stored.kind = class_by_name(reversed(counter.name.split("/")[:-1]))
    return stored


def _link_lists(node: Node, stored: StoredOptimizer, by_name: dict[str, list[Tensor]]) -> None:
    stored.looks_like = next((kind for sign, kind in _SIGNS.items() if sign in node.children), "")
    trained = node.children.get("_trainable_variables")
    for listed in SLOTS.get(stored.looks_like, ()):
        word = listed.tf_keras if trained is None else listed.keras3
        for position, child in node.children.get(listed.attribute, Node()).children.items():
            if not (slot := child.tensor):
                continue
            if trained is not None:
                owners = [trained.children.get(position, Node()).tensor]
            else:  # tf-keras records no link, but names a slot SCOPE/m/WEIGHT
                scope, _, name = f"/{slot.name}".partition(f"/{word}/")
                owners = list(by_name.get(name, []))
                stored.kind = stored.kind or class_by_name(reversed(scope.split("/")))
            owners = [owner for owner in owners if owner and owner.shape == slot.shape]
            if len(owners) == 1 and owners[0]:
                mark_slot(slot, owners[0].path, word)
                stored.add(slot)
    held = [child.tensor for child in node.children["_variables"].children.values() if child.tensor]
    if trained is not None:
        weights = [child.tensor for child in trained.children.values()]
        _link_in_order(stored, [tensor for tensor in held if not tensor.owner], weights)
    known = {*stored.scalars.values(), *(slot for slots in stored.slots.values() for slot in slots.values())}
    stored.unlinked += [tensor for tensor in held if tensor not in known and tensor.role != "ema"]
    if held and not stored.kind:
        stored.kind = class_by_name(held[-1].name.split("/")[:1])


def _link_in_order(stored: StoredOptimizer, slots: list[Tensor], weights: list[Tensor | None]) -> None:
    """Keras up to 3.8 records only the list of all slots. Each kind is in the order of the weights."""
    for word in _KERAS3_SLOTS:
        alike = [slot for slot in slots if slot.name.endswith(f"_{word}")]
        pairs = [(slot, weight) for slot, weight in zip(alike, weights, strict=False) if weight]
        if len(alike) == len(pairs) == len(weights) and all(_is_named_after(*pair, word) for pair in pairs):
            for slot, weight in pairs:
                mark_slot(slot, weight.path, word)
                if slot.role != "ema":
                    stored.add(slot)


def _is_named_after(slot: Tensor, weight: Tensor, word: str) -> bool:
    return slot.shape == weight.shape and slot.name.endswith(f"{weight.name.replace('/', '_')}_{word}")
