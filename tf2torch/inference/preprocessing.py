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

_REASON = "Several vocabularies or sets of bin edges fit it, and the names do not tell which"


def pair_learned(checkpoint: Checkpoint, model: nn.Module, hints: Sequence[Hint]) -> tuple[Proposal, list[Hint]]:
    """Also fills the modules, so that the model can run, and returns the hints that are about other layers."""
    import torch

    parameters, proposal = describe(model), Proposal()
    modules = {name: module for name, module in resizable_modules(model).items() if module.state_dict()}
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
        main = "vocabulary" if "vocabulary" in own else "bin_boundaries"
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


def _recipe(module: nn.Module) -> str:
    return "vocabulary" if hasattr(module, "vocabulary") else "discretization"


def _state(recipe: str, node: Node, settings: dict[str, object]) -> dict[str, torch.Tensor]:
    """What the recipe gives a module with these settings. Empty if it does not fit."""
    try:
        made = RECIPES[recipe].convert(layer := StoredLayer(node))
    except Misfit:
        return {}
    if any(settings.get(name, needed) != needed for name, (needed, _) in layer.remarks.settings.items()):
        return {}
    return {key: to_torch(engine.compute(value), value.dtype) for key, value in made.items() if isinstance(value, Expr)}
