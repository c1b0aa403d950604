"""The plan that every verb works from, checked against the source and the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from tf2torch import engine
from tf2torch.api.computed import with_lora_merged
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import ema_note, with_ema
from tf2torch.common.dtypes import DType
from tf2torch.common.errors import MappingError
from tf2torch.frontends.torch.state import describe
from tf2torch.mapping import Document, Parameter, make_plan
from tf2torch.mapping.problems import Problem, mapping_error
from tf2torch.plan import Plan

if TYPE_CHECKING:
    from torch import nn


def checked_plan(
    document: Document, checkpoint: Checkpoint, model: Mapping[str, Parameter] | None, dtype: DType | None, ema: bool
) -> Plan:
    checkpoint.require_intact()
    checkpoint = checkpoint.uncomputed or checkpoint  # the mapping says what is computed
    if ema:
        checkpoint = with_ema(checkpoint)
    document = with_lora_merged(document, checkpoint)
    hints = (*checkpoint.notes, *filter(None, [ema_note(checkpoint)]))
    try:
        plan = make_plan(document, checkpoint, model, dtype, hints)
    except MappingError as error:
        if not model or not all(parameter.unwrapped for parameter in model.values()):
            raise
        try:
            plan = _plan_through_wrappers(document, checkpoint, model, dtype, hints)
        except MappingError as inner:
            # With the naming that the mapping does not use, every key is reported as well.
            raise min(inner, error, key=lambda refusal: len(str(refusal))) from None
    plan.notes[:0] = hints
    problems = []
    for first, second in ([plan.targets[key] for key in keys] for keys in plan.ties):
        if not engine.same_values(first.value, second.value):
            fault = (
                f"the model ties {first.key} and {second.key}, but their sources differ: "
                f"{first.origin} and {second.origin}."
            )
            fix = """Untie them in the model; for hf:, with --model-args '{"tie_word_embeddings": false}'."""
            problems.append(Problem(second.where, (fault, fix), "tied weights", second.key))
    if problems:
        raise mapping_error(problems)
    return plan


def plan_to_verify(document: Document, checkpoint: Checkpoint, model: nn.Module, ema: bool) -> Plan:
    """Modules' settings are not checked: one that no weights can make right is the verifier's to find and explain."""
    parameters = {key: replace(parameter, settings={}) for key, parameter in describe(model).items()}
    return checked_plan(document, checkpoint, parameters, None, ema)


def _plan_through_wrappers(
    document: Document,
    checkpoint: Checkpoint,
    model: Mapping[str, Parameter],
    dtype: DType | None,
    hints: tuple[str, ...],
) -> Plan:
    """For a mapping that was written before DDP or torch.compile wrapped the model."""
    keys = {parameter.unwrapped: key for key, parameter in model.items()}
    inner = {
        p.unwrapped: replace(p, tied_to=p.tied_to and model[p.tied_to].unwrapped, part_of=None) for p in model.values()
    }
    plan = make_plan(document, checkpoint, inner, dtype, hints)
    plan.targets = {keys[key]: replace(target, key=keys[key]) for key, target in plan.targets.items()}
    plan.ties = [(keys[first], keys[second]) for first, second in plan.ties]
    example = next((f": {key} is {wrapped}" for key, wrapped in keys.items() if key != wrapped), "")
    plan.notes.append(f"The keys are those of the wrapped model{example}.")
    return plan
