"""Point to a shipped mapping that fits. It may know what no dataflow shows, such as that two heads swap x and y."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import MappingError
from tf2torch.common.text import some
from tf2torch.inference.proposal import Proposal, flat_document
from tf2torch.mapping import Parameter, load_mapping, make_plan
from tf2torch.mapping.document import Document, Rule
from tf2torch.mapping.loading import shipped_mappings
from tf2torch.mapping.planner import recognises


def shipped_advice(proposal: Proposal, checkpoint: Checkpoint, model: Mapping[str, Parameter]) -> Iterator[str]:
    for name, path in shipped_mappings().items():
        try:
            if not recognises(document := load_mapping(path), checkpoint):
                continue
            theirs = make_plan(document, checkpoint, model).targets
            ours = make_plan(flat_document(proposal.rules, checkpoint.tensors), checkpoint).targets
        except MappingError:
            continue
        reordering = {rule.where for rule in document.all_rules() if _reorders(rule)}
        reordered = [
            key
            for key, target in theirs.items()
            if target.where in reordering and (key not in ours or ours[key].value != target.value)
        ]
        advice = f"The shipped mapping {name} also fits both models."
        if reordered:
            advice += f" Prefer it: it reorders the channels of {some(reordered)}, which no dataflow can show."
        yield advice
        return


def kerashub_mapping(checkpoint: Checkpoint, model: Mapping[str, Parameter]) -> Document | None:
    """The shipped mapping for a KerasHub backbone. One that fits only the source then says what the model lacks."""
    documents = [load_mapping(path) for name, path in shipped_mappings().items() if name.startswith("kerashub-")]
    for target, document in product((model, None), documents):
        with suppress(MappingError):
            make_plan(document, checkpoint, target)
            return document
    return None


def _reorders(rule: Rule) -> bool:
    lists = rule.steps.values() if isinstance(rule.steps, dict) else [rule.steps]
    return any(step.name in ("flip", "select") for steps in lists for step in steps)
