"""Which weights the torch model is verified with, and whether the trace was recorded with the same source."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from tf2torch import engine
from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import CheckError
from tf2torch.common.text import count, some
from tf2torch.frontends.torch.filling import fill
from tf2torch.frontends.torch.state import describe, state_of, to_torch
from tf2torch.plan import Plan, Target, build
from tf2torch.replay.units import MappedModule
from tf2torch.verification.causes import Guess
from tf2torch.verification.report import Cause


def load_file(model: nn.Module, written: Checkpoint, plan: Plan) -> list[str]:
    """Fill the model from the file that was written. Returns warnings."""
    written.require_intact()
    parameters = describe(model)
    stored = {path: tensor for path, tensor in written.tensors.items() if tensor.role == "weight"}
    ties = {parameter.tied_to: key for key, parameter in parameters.items() if parameter.tied_to and key in stored}
    found = {
        key: stored.get(key) or stored.get(p.tied_to) or stored.get(ties.get(key, "")) for key, p in parameters.items()
    }
    faults = {
        "lacks": [key for key, tensor in found.items() if tensor is None],
        "has no place in the model for": [path for path in stored if path not in parameters],
        "has another shape for": [
            key
            for key, t in found.items()
            if t and t.shape != parameters[key].shape and not parameters[key].takes_any_size
        ],
    }
    if listed := [f"{fault} {some(keys)}" for fault, keys in faults.items() if keys]:
        raise CheckError(
            f"{written.location} does not fit the model: it {'; it '.join(listed)}. Migrate again with --model."
        )

    targets, rounded = [], set()
    for key, tensor in found.items():
        assert tensor is not None
        value, mapped = build.source(tensor), plan.targets[key].value
        narrower = value.dtype.kind == mapped.dtype.kind == "float" and value.dtype.itemsize < mapped.dtype.itemsize
        if narrower and engine.same_values(value, build.cast(mapped, value.dtype)):
            rounded.add(value.dtype.name)
            value = mapped  # the file is right to its last bit, and its rounding would hide any fault of the model
        targets.append(Target(key, value))
    fill(model, targets)
    note = (
        f"The file holds the mapped weights rounded to {some(sorted(rounded))}. Layers were compared before rounding."
    )
    return [note] if rounded else []


def unmapped_weights(units: list[MappedModule], whose: str) -> dict[str, Guess]:
    """For each unit whose tensors are not what the mapping gives, the guess that this is the fault."""
    held = {unit: state_of(unit.module) for unit in units}
    guesses = {}
    for unit in units:
        mapped = {
            name: to_torch(engine.compute(target.value), target.value.dtype).to(held[unit][name])
            for name, target in unit.targets.items()
            if target.value.sources()
        }
        if wrong := [name for name, value in mapped.items() if not torch.equal(value, held[unit][name])]:
            twins = (other for other in units if other.signature == unit.signature and other is not unit)
            other = next((other for other in twins if _holds(held[other], mapped, wrong)), None)
            cause: Cause = "swapped_weights" if other else "weights"
            fix = f"{whose} {' and '.join(wrong)} {'is' if len(wrong) == 1 else 'are'} not what the mapping gives"
            fix += (
                f"; {other.name} has those values" if other else ": it was never loaded, or came from another mapping"
            )
            guesses[unit.name] = Guess(cause, fix, unit.variant(**mapped))
    return guesses


def _holds(state: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor], names: list[str]) -> bool:
    return all(torch.equal(state[name], values[name]) for name in names)


def default_value_warning(units: list[MappedModule]) -> list[str]:
    plain = []
    for unit in units:
        state = state_of(unit.module)
        tensors = [state[name] for name, target in unit.targets.items() if target.value.sources()]
        if any(t.numel() > 1 and t.ndim == 1 and float(t[0]) in (0, 1) and bool((t == t[0]).all()) for t in tensors):
            plain.append(unit.name)
    if not plain:
        return []
    return [
        f"{count(len(plain), 'layer')} ({some(plain)}) hold default-initialised tensors, all zeros or all ones. Those "
        "would pass even if swapped or left out, so a pass says little there. Verify with trained or random weights."
    ]


def momentum_warning(units: list[MappedModule], settings: Mapping[str, Mapping[str, object]]) -> list[str]:
    wrong: dict[tuple[float, float | None], list[str]] = {}
    for unit in units:
        own = getattr(unit.module, "momentum", None)
        if isinstance(own, float) and getattr(unit.module, "running_mean", None) is not None:
            known = (settings.get(path, {}).get("momentum") for path in sorted(unit.paths))
            theirs = next((value for value in known if isinstance(value, float)), None)
            if own > 0.5 if theirs is None else abs(own - (1 - theirs)) > 1e-6:
                wrong.setdefault((own, theirs), []).append(unit.name)
    return [
        f"Batch-norm momentum will differ in fine-tuning, though not in inference: {some(names)} "
        f"{'has' if len(names) == 1 else 'have'} momentum={own:g}, and torch's is 1 − TensorFlow's. "
        + (
            f"TensorFlow's is {theirs:g}, so set {1 - theirs:.6g}."
            if theirs is not None
            else f"Did you mean {1 - own:.6g}?"
        )
        for (own, theirs), names in wrong.items()
    ]
