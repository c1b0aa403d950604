"""Pair the preprocessing modules of tf2torch.nn with what the source learned. No op shows those as weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tf2torch import engine
from tf2torch.checkpoint import Checkpoint, Node
from tf2torch.common.text import some
from tf2torch.frontends.torch.state import describe, resizable_modules, to_torch
from tf2torch.inference.hints import Hint
from tf2torch.inference.proposal import Proposal, Question, layer_rule
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Misfit, StoredLayer

if TYPE_CHECKING:
    import torch
    from torch import nn

_REASON = "Several layers of the source fit it, and the names do not tell which"


def pair_learned(checkpoint: Checkpoint, model: nn.Module, hints: Sequence[Hint]) -> tuple[Proposal, list[Hint]]:
    """Also fills the modules, so that the model can run, and returns the hints that are about other layers."""
    import torch

    from tf2torch.nn import Normalization

    parameters, proposal = describe(model), Proposal()
    modules = {name: module for name, module in resizable_modules(model).items() if module.state_dict()}
    # Statistics that `adapt` found are weights, which are paired with the other layers.
    if {tensor.role for tensor in checkpoint.tensors.values() if tensor.path.endswith("/mean")} == {"preprocessing"}:
        modules |= {name: module for name, module in model.named_modules() if isinstance(module, Normalization)}
    paths = (tensor.path for tensor in checkpoint.tensors.values() if tensor.role == "preprocessing")
    root = next(checkpoint.namespaces())
    scopes = {scope: root.find(checkpoint.split(scope)) for scope in (path.rpartition("/")[0] for path in paths)}
    options: dict[str, dict[str, dict[str, torch.Tensor]]] = {}
    for name, module in modules.items():
        own, recipe = module.state_dict(), _recipe(module)
        settings = parameters[join_keys(name, next(iter(own)))].settings
        fitting = {
            scope: state
            for scope, node in scopes.items()
            if node and (state := _state(recipe, node, dict(settings))) and state.keys() == own.keys()
        }
        main = next(iter(own))
        if recipe == "normalization":
            fitting = {scope: state for scope, state in fitting.items() if state[main].shape == own[main].shape}
        hinted = [hint.source for hint in hints if hint.target == name]
        equal = [scope for scope, state in fitting.items() if torch.equal(state[main], own[main].cpu())]
        named = [scope for scope in fitting if scope.rpartition("/")[2] == name.rpartition(".")[2]]
        chosen = hinted or equal[:1] or named or fitting
        options[name] = {scope: fitting[scope] for scope in chosen if scope in fitting}
    taken = {next(iter(fitting)) for fitting in options.values() if len(fitting) == 1}
    for name, fitting in options.items():
        module = modules[name]
        if len(fitting) > 1:
            fitting = {scope: state for scope, state in fitting.items() if scope not in taken} or fitting
        rules = [layer_rule([scope], [name], _recipe(module)) for scope in fitting]
        if len(rules) == 1:
            proposal.rules += rules
        elif rules:
            proposal.questions.append(Question(name, _REASON, rules))
        elif isinstance(module, Normalization):
            continue
        elif all(value.numel() for value in module.state_dict().values()):
            proposal.keep += [join_keys(name, key) for key in module.state_dict()]
        else:
            reason = "Nothing that the source learned fits its mask_token, num_oov_indices and output_mode"
            proposal.questions.append(Question(name, reason))
        if fitting:
            module.load_state_dict(next(iter(fitting.values())))
    if proposal.keep:
        proposal.notes.append(
            f"Nothing in the source fits these, so they keep their own values: {some(proposal.keep)}."
        )
    return proposal, [hint for hint in hints if hint.target not in modules]


def add_learned(proposal: Proposal, learned: Proposal) -> None:
    """These replace any rule that would keep a module's own values."""
    settled = {*(str(rule["to"]) for rule in learned.rules), *(question.target for question in learned.questions)}
    others = [rule for rule in proposal.rules if str(rule["to"]).rpartition(".")[0] not in settled]
    proposal.rules = learned.rules + others
    proposal.keep = learned.keep + [key for key in proposal.keep if key.rpartition(".")[0] not in settled]
    proposal.questions += learned.questions
    proposal.notes += learned.notes


def _recipe(module: nn.Module) -> str:
    if hasattr(module, "vocabulary"):
        return "vocabulary"
    return "discretization" if hasattr(module, "bin_boundaries") else "normalization"


def _state(recipe: str, node: Node, settings: dict[str, object]) -> dict[str, torch.Tensor]:
    """What the recipe gives a module with these settings. Empty if it does not fit."""
    try:
        made = RECIPES[recipe].convert(layer := StoredLayer(node))
    except Misfit:
        return {}
    if any(settings.get(name, needed) != needed for name, (needed, _) in layer.remarks.settings.items()):
        return {}
    return {key: to_torch(engine.compute(value), value.dtype) for key, value in made.items() if isinstance(value, Expr)}
