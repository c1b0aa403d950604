"""Propose a mapping. Where the source computes weights at run time, verification decides whether to fold them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, cast

from tf2torch.api.arguments import working_model
from tf2torch.api.computed import computations_in
from tf2torch.api.verdicts import verified
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.computed import Computation, with_computed
from tf2torch.common.errors import MappingError
from tf2torch.frontends.torch.parametrisations import make_plain, parts_in
from tf2torch.frontends.torch.pretrained import is_transformers_model
from tf2torch.frontends.torch.state import describe
from tf2torch.frontends.trace import Trace
from tf2torch.inference.hints import Hint
from tf2torch.inference.preprocessing import add_learned, pair_learned
from tf2torch.inference.proposal import NAME, Proposal, flat_document
from tf2torch.inference.shipped import shipped_advice
from tf2torch.inference.writing import meaning_of, write_mapping
from tf2torch.mapping.loading import parse_mapping
from tf2torch.plan.expr import Expr

if TYPE_CHECKING:
    from torch import nn


def propose_mapping(
    checkpoint: Checkpoint,
    weights: Checkpoint,
    model: nn.Module | None,
    port: Checkpoint | None,
    hints: list[Hint],
    run: Trace | None,
    *,
    ema: bool,
    lora_alpha: float | None,
) -> tuple[Proposal, Checkpoint]:
    """`weights` is the checkpoint, or its EMA view. Also returns the view that the rules are written for."""
    if model is None or port is not None:
        return _propose(weights, model, port, hints, run), weights
    found = computations_in(weights, run.graph if run else None, lora_alpha)
    return _best_reading(_readings(weights, model, found, hints, run), checkpoint, model, run, ema)


def _readings(
    weights: Checkpoint, model: nn.Module, found: list[Computation], hints: list[Hint], run: Trace | None
) -> Iterator[tuple[Proposal, Checkpoint]]:
    """Proposals with the computed weights folded, and then for a torch model that does that computing itself."""
    folded, plain = with_computed(weights, found), model
    is_parametrised = bool(parts_in(model))
    if is_parametrised and not is_transformers_model(model):
        plain = make_plain(working_model(model, None), keep_norms=run is None)
    yield (first := _propose(folded, plain, None, hints, run)), folded
    if run is None or not (found or is_parametrised):
        return
    yield _propose(weights, model, None, hints, run), weights
    if 0 < len(stock := _in_stock_layers(found, first, folded, plain)) < len(found):
        mixed = with_computed(weights, stock)
        yield _propose(mixed, plain, None, hints, run), mixed


def _in_stock_layers(
    found: list[Computation], proposal: Proposal, folded: Checkpoint, model: nn.Module
) -> list[Computation]:
    """Those that torch's own layers receive, which compute nothing, and those with parts that have no other place."""
    modules = dict(model.named_modules(remove_duplicate=False))
    stock = {name for name, module in modules.items() if type(module).forward.__module__.startswith("torch.")}
    writes = meaning_of(flat_document(proposal.rules), folded).writes
    values = [cast(Expr, write[0]) for key in writes if key.rpartition(".")[0] in stock for write in writes[key]]
    received = {tensor for value in values for tensor in value.sources()}
    return [how for how in found if how.parts or folded.find(how.weight) in received]


def _best_reading(
    readings: Iterator[tuple[Proposal, Checkpoint]],
    checkpoint: Checkpoint,
    model: nn.Module,
    run: Trace | None,
    ema: bool,
) -> tuple[Proposal, Checkpoint]:
    """The first that passes, or else the one with the fewest faults."""
    first = next(readings)
    if run is None or not (first[1].computations or parts_in(model)):
        return first
    tried = []
    for proposal, weights in chain([first], readings):
        try:
            document = parse_mapping(write_mapping(proposal, weights), NAME)
            report = verified(document, checkpoint, model, run, ema, strict=False)
        except MappingError:
            continue
        if report.agrees:
            return proposal, weights
        tried.append(((not report.weights_are_right, len(report.mismatches)), proposal, weights))
    return min(tried, key=lambda trial: trial[0])[1:] if tried else first


def _propose(
    checkpoint: Checkpoint, model: nn.Module | None, port: Checkpoint | None, hints: list[Hint], run: Trace | None
) -> Proposal:
    if port is not None:
        from tf2torch.inference.like import propose_like

        return propose_like(checkpoint, port, hints)
    from tf2torch.inference.conventions import propose_by_convention
    from tf2torch.inference.matching import propose_by_dataflow, propose_by_name

    assert model is not None
    if not hints and (known := propose_by_convention(checkpoint, model, must_be_whole=run is not None)):
        return known
    learned, hints = pair_learned(checkpoint, model, hints)
    if run is None:
        proposal = propose_by_name(checkpoint, model, hints)
    else:
        proposal = propose_by_dataflow(checkpoint, model.eval(), hints, run)
    add_learned(proposal, learned)
    proposal.notes += shipped_advice(proposal, checkpoint, describe(model))
    return proposal
