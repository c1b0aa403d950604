"""Optimizers of Keras up to 2.3, whose `.h5` files list the slots in order, under names that say nothing."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.optimizer import StoredOptimizer
from tf2torch.common.errors import SourceError
from tf2torch.readers.copies import same_bytes
from tf2torch.readers.keras.slot_order import TrainedLayer, possible_orders
from tf2torch.readers.keras.weight_names import NOT_TRAINED
from tf2torch.readers.name_roles import mark_slot

_PASSES = {"Adam": ("m", "v"), "SGD": ("momentum",), "RMSprop": ("rms",)}


def link_early_slots(
    stored: StoredOptimizer,
    variables: list[Tensor],
    weights: Sequence[tuple[str, Tensor]],
    frozen: Collection[Tensor],
    version: str,
) -> None:
    """`variables` are in stored order: the count of steps, if it is kept, then one pass over the weights per slot.

    `weights` include the copies of a layer that nested models share, since these versions give each its own slots.
    """
    counters = [tensor for tensor in variables[:1] if not tensor.shape]
    slots, names = variables[len(counters) :], _PASSES.get(stored.kind, ())
    stored.scalars, stored.unlinked = {"iterations": counters[0]} if counters else {}, slots
    if "lr" in stored.config:
        stored.config = {"learning_rate": stored.config["lr"], **stored.config}
    third = len(slots) // 3
    if stored.config.get("amsgrad"):
        names += ("vhat",)
    elif "amsgrad" in stored.config and all(slot.size == 1 for slot in slots[2 * third :]):
        slots = slots[: 2 * third]  # the rest only keep the places of AMSGrad's maxima
    size = len(slots) // len(names) if names else 0
    shapes = [slot.shape for slot in slots[:size]]
    if not size or [slot.shape for slot in slots] != shapes * len(names):
        return
    trainable = [(name, tensor) for name, tensor in weights if tensor.path.rpartition("/")[2] not in NOT_TRAINED]
    trained = [(name, tensor) for name, tensor in trainable if tensor not in frozen]
    # A layer may have been frozen only after compiling, so the config's word counts only if it leaves the right number.
    once = [(name, tensor) for name, tensor in trained if not tensor.owner]
    orders = [next((order for order in (trained, once) if len(order) == size), trainable)]
    if version.startswith(("1", "2.0")):  # some of these sorted the weights by name
        orders.append(sorted(orders[0], key=lambda named: f"{named[0]}:0"))
    with suppress(SourceError):
        chains = [[TrainedLayer(((0, at),), [t], False) for at, (_, t) in enumerate(order)] for order in orders]
        found = {tuple(order) for chain in chains for order in possible_orders(chain, shapes)}
        if len(found) == 1:
            stored.unlinked = []
            for number, (slot, weight) in enumerate(zip(slots, found.pop() * len(names), strict=True)):
                name = names[number // size]
                mark_slot(slot, weight.owner or weight.path, name)
                if not (twin := stored.slots.get(name, {}).get(slot.owner)) or not same_bytes(slot, twin):
                    stored.add(slot)
