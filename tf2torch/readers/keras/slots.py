"""Tie an optimizer's numbered variables to the weights that they belong to, where that can be proven."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.optimizer import SLOTS, StoredOptimizer, class_by_name
from tf2torch.common.errors import SourceError
from tf2torch.readers.copies import same_bytes
from tf2torch.readers.keras.slot_order import TrainedLayer, possible_orders
from tf2torch.readers.keras.weight_names import NOT_TRAINED
from tf2torch.readers.name_roles import mark_slot

_MAX_WRAPPERS = 2  # scopes around the optimizer's own, as loss scaling adds: cond_1/SGD/fc/kernel/momentum


def link_named_slots(slots: Mapping[str, Tensor], weights: Sequence[tuple[str, Tensor]]) -> None:
    """`.h5` files name a slot after its variable. Both come with their stored names."""
    by_name: dict[str, list[Tensor]] = {}
    for name, weight in weights:
        for spelling in {name, name.replace("/", "_")}:
            by_name.setdefault(spelling, []).append(weight)
    for name, tensor in slots.items():
        readings: set[tuple[Tensor, str]] = set()
        for scopes in range(_MAX_WRAPPERS + 1):
            readings = readings or {
                (owner, slot)
                for variable, slot in _readings(name.split("/", scopes)[-1])
                for owner in by_name.get(variable, [])
                if owner.shape == tensor.shape
            }
        if len(readings) == 1:
            ((owner, slot),) = readings
            mark_slot(tensor, owner.path, slot)
        elif re.fullmatch(r"([^/]+/)?average/.+|[^/]+/[^/]+_average", name):
            mark_slot(tensor, "", "average")  # so that --ema refuses, instead of leaving one weight raw


def _readings(name: str) -> Iterator[tuple[str, str]]:
    first, *parts = name.removeprefix("training/").split("/")
    yield "/".join(parts), first  # m/fc/kernel, from an optimizer that was built outside of training
    if len(parts) > 1:
        yield "/".join(parts[:-1]), parts[-1]  # Adam/fc/kernel/m
        yield "/".join(parts[1:]), parts[0]  # Adam/m/fc/kernel
    elif parts:
        words = parts[0].split("_")  # adam/fc_kernel_momentum
        for cut in range(max(1, len(words) - 4), len(words)):
            yield "_".join(words[:cut]), "_".join(words[cut:])


def named_optimizer(variables: Mapping[str, Tensor], config: object) -> StoredOptimizer:
    """The one optimizer of an `.h5` file, once its slots are linked."""
    stored = StoredOptimizer("optimizer_weights", "legacy Keras")
    stored.configure(config)
    wrappers = {name.rpartition("/")[0] for name in variables if name.endswith("/dynamic_scale")}
    for name, tensor in variables.items():
        scope, _, last = name.rpartition("/")
        if tensor.role == "ema":
            continue
        if tensor.owner or tensor.shape:
            stored.add(tensor)
        elif scope not in wrappers:
            stored.scalars[last] = tensor
            stored.kind = stored.kind or class_by_name(reversed(scope.split("/")))
            if last == "iteration":
                stored.family = "Keras 3" if scope and "jit_compile" not in stored.config else "tf-keras"
    return stored


def numbered_optimizer(name: str, title: str, variables: list[Tensor], config: object, keras3: bool) -> StoredOptimizer:
    """The count of steps comes first. Keras 3 then stores the learning rate, unless it is a schedule."""
    stored = StoredOptimizer(name, "Keras 3" if keras3 else "tf-keras", class_by_name([title]))
    stored.configure(config)
    names = ["iterations"]
    is_scheduled = isinstance(stored.config.get("learning_rate"), dict)
    if (keras3 or not config) and variables[1:] and not variables[1].shape and not is_scheduled:
        stored.family = "Keras 3"
        names.append("learning_rate")
    stored.scalars, stored.unlinked = dict(zip(names, variables, strict=False)), variables[len(names) :]
    return stored


def link_numbered_slots(stored: StoredOptimizer, trained: list[Tensor] | None) -> list[str]:
    """Replay the order in which the optimizer made its variables, and accept it only if every shape agrees."""
    options, slots = stored.config, stored.unlinked
    if trained and options and "." not in stored.kind and not options.get("gradient_accumulation_steps"):
        rounds = slot_rounds(stored.kind, options, stored.family == "Keras 3")
        averages = [("average",)] if options.get("use_ema") else []
        expected = [(weight, name) for names in averages + (rounds or []) for weight in trained for name in names]
        complete = len(slots) == len(expected) if rounds is not None else len(slots) % len(trained) == 0
        if complete and [slot.shape for slot in slots[: len(expected)]] == [weight.shape for weight, _ in expected]:
            stored.unlinked = slots[len(expected) :]
            for slot, (weight, name) in zip(slots, expected, strict=False):
                mark_slot(slot, weight.path, name)
                if slot.role != "ema":
                    stored.add(slot)
            return []
    if options.get("use_ema") and slots:
        return [
            "The optimizer keeps EMA shadows, but which weight each belongs to cannot be told for sure. "
            "They are among optimizer/vars, which `tf2torch tree --all` lists."
        ]
    return []


def slot_rounds(optimizer: str, options: Mapping[str, Any], keras3: bool) -> list[tuple[str, ...]] | None:
    """The slots made in each pass over the weights."""
    if optimizer not in SLOTS:
        return None
    always: list[str] = []
    optional: list[tuple[str, ...]] = []
    for slot in SLOTS[optimizer]:
        name = slot.keras3 if keras3 else slot.tf_keras
        if not slot.setting or (optimizer == "SGD" and not keras3):  # tf-keras keeps a momentum even if it is 0
            always.append(name)
        elif options.get(slot.setting):
            optional.append((name,))
    return [tuple(always), *optional] if always else optional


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
    slots, kept = variables[len(counters) :], SLOTS.get(stored.kind, ())
    names = tuple(slot.legacy for slot in kept if not slot.setting or stored.kind == "SGD")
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
