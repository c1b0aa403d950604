"""Find the stored optimizer that trained the weights of a torch optimizer, and how many steps it took."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.optimizer import StoredOptimizer
from tf2torch.common.errors import SourceError, Tf2TorchError
from tf2torch.common.text import did_you_mean, some
from tf2torch.optimizers.kinds import same_state
from tf2torch.optimizers.stored_run import Run, kind_of, read_run
from tf2torch.readers.optimizers import find_optimizers

_UNDERFLOWN = 1e-36  # near the smallest float32 that has all its digits


def choose_run(
    checkpoint: Checkpoint, weights: Collection[str], kind: str, given: Mapping[str, Any], which: str | None
) -> Run:
    """`weights` are the paths that the torch optimizer's parameters come from."""
    found = _candidates(checkpoint, which)
    with_slots = [stored for stored in found if stored.slots or stored.unlinked]
    runs, refusals = [], []
    for stored in with_slots or found:
        if stored.slots and not stored.unlinked and not any(p in weights for s in stored.slots.values() for p in s):
            continue
        try:
            run = read_run(stored, kind, given)
        except SourceError as refusal:
            refusals.append((stored, refusal))
        else:
            runs += [run] if not run.slots or not run.trained.isdisjoint(weights) else []
    if refusals and not runs:
        raise refusals[0][1]
    if not runs:
        raise Tf2TorchError(
            f"No optimizer of the source ({some(stored.name for stored in found)}) trained a weight that the torch "
            "optimizer holds. Build it on the parameters that TensorFlow trained."
        )
    if len(runs) == 1 and runs[0].trained.issuperset(weights):
        # Those that cannot be read matter only if they might be meant.
        refusals = [(s, error) for s, error in refusals if s.slots or (kind and same_state(kind_of(s), kind))]
    if len(runs) + len(refusals) > 1:
        names = [f"{run.name} ({run.kind})" for run in runs] + [stored.name for stored, _ in refusals]
        raise Tf2TorchError(
            f"Several optimizers may have trained these weights: {some(names, 8)}. Build a torch optimizer for each, "
            f'on its own parameters, or name one with which="{runs[0].name}" ("which" in --optimizer-args).'
        )
    if others := [stored.name for stored in with_slots if stored.name != runs[0].name]:
        runs[0].notes.append(f"Took the optimizer {runs[0].name}. The source also holds {some(others)}.")
    return runs[0]


def _candidates(checkpoint: Checkpoint, which: str | None) -> list[StoredOptimizer]:
    found = find_optimizers(checkpoint)
    if not found and any(t.role == "optimizer" and t.shape for t in checkpoint.tensors.values()):
        raise SourceError(
            f"{checkpoint.location} holds an optimizer's slots, but does not say which weight each belongs to. Use "
            "the .h5 file of `model.save`, or migrate the weights alone and start a fresh optimizer."
        )
    if not found:
        raise SourceError(
            f"{checkpoint.location} holds no optimizer state. Use a checkpoint that was saved with its optimizer: "
            "exports, `save_weights` to .h5, and a legacy optimizer in .keras or .weights.h5 leave it out."
        )
    names = [stored.name for stored in found]
    if which is not None and which not in names:
        raise Tf2TorchError(f"The source has no optimizer {which}. {did_you_mean(str(which), names)}")
    return [stored for stored in found if which in (None, stored.name)]


def count_steps(run: Run, checkpoint: Checkpoint, betas: tuple[float, float] | None) -> int:
    if run.step is not None:
        return run.step
    counters = [t for t in checkpoint.tensors.values() if t.role == "state" and t.path.endswith("global_step")]
    counted = max(int(counters[0].read().item()), 0) if len(counters) == 1 else None
    if betas is None:  # only Adam's update depends on the count
        if counted is None:
            run.notes.append(f"The source stores no count of steps, which {run.kind} does not need. It starts at 0.")
        return counted or 0
    if run.powers is None:
        if counted is None:
            raise SourceError(
                f"{run.name} has no count of steps, no beta powers and no global_step, so Adam's bias correction is "
                "unknown. Use a checkpoint of all the variables."
            )
        run.notes.append("The source holds no beta powers, so Adam's count of steps is taken from global_step.")
        return counted
    steps = _steps_by_powers(run.powers, betas)
    if steps is None:
        slowest = min(max(*betas, 0.5), 1 - 1e-7)
        enough = math.ceil(math.log(_UNDERFLOWN) / math.log(slowest))
        # So large a count makes no difference to the update, but a count that is too small would.
        steps = counted if counted and counted >= 0.9 * enough else enough
        basis = "global_step" if steps == counted else "the fewest steps that explain it"
        run.notes.append(f"Adam's beta powers have underflowed, so the count of steps is {basis}.")
    elif counted is not None and abs(counted - steps) <= 1e-4 * steps:
        steps = counted
    elif counted is not None:
        run.notes.append(f"global_step is {counted:,}, but Adam's beta powers show {steps:,} steps, which are used.")
    return steps


def _steps_by_powers(powers: tuple[float, float], betas: tuple[float, float]) -> int | None:
    """After t steps each power is beta ** (t + 1), multiplied up in float32."""
    pairs = sorted((float(np.float32(beta)), power) for beta, power in zip(betas, powers, strict=True))
    beta, power = pairs[-1]
    if max(powers) < _UNDERFLOWN:
        return None
    exponent = round(math.log(power) / math.log(beta)) if 0 < beta < 1 and power > 0 else 0
    tolerance = 1e-5 + 2e-7 * exponent
    if exponent < 1 or not all(math.isclose(b**exponent, p, rel_tol=tolerance, abs_tol=_UNDERFLOWN) for b, p in pairs):
        raise Tf2TorchError(
            f"No count of steps gives the stored beta1_power {powers[0]:g} and beta2_power {powers[1]:g} with "
            f"betas={betas}. Give the torch optimizer the betas that TensorFlow used."
        )
    return exponent - 1
