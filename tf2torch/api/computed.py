"""Decide which of a source's weights are computed, from its graph, its names and what the user has said."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tf2torch.checkpoint import Checkpoint, SourceKind, Tensor
from tf2torch.checkpoint.computed import Computation, with_computed
from tf2torch.checkpoint.lora import lora_by_name, lora_factors
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import some
from tf2torch.mapping import Document
from tf2torch.mapping.planner import taken_and_ignored

if TYPE_CHECKING:
    from tf2torch.graph import Graph

_DEFAULTS = RecordingOptions()


def with_lora_merged(
    document: Document, checkpoint: Checkpoint, options: RecordingOptions = _DEFAULTS, alpha: float | None = None
) -> Document:
    """Factors that the mapping neither takes nor ignores are merged into their kernels."""
    factors = lora_factors(checkpoint)
    if not factors:
        return document
    taken, ignored = taken_and_ignored(document, checkpoint)
    settled = taken | ignored | {checkpoint.find(path) for how in document.computed.values() for path in how.parts}
    if settled.issuperset(factors):
        return document
    found = [how for how in _in_graph(_graph_of(checkpoint, options), checkpoint) if how.lora]
    due = [how for how in _with_named(found, checkpoint) if _is_due(how, checkpoint, taken, settled)]
    return replace(document, computed=document.computed | {how.weight: how for how in _with_alpha(due, alpha)})


def computations_in(checkpoint: Checkpoint, graph: Graph | None, alpha: float | None = None) -> list[Computation]:
    """All that the graph computes, and the LoRA that names show. Given no graph, it looks for one to show alpha."""
    if graph is None and lora_factors(checkpoint):
        found = [how for how in _in_graph(_graph_of(checkpoint, _DEFAULTS), checkpoint) if how.lora]
    else:
        found = _in_graph(graph, checkpoint)
    return _with_alpha(_with_named(found, checkpoint), alpha)


def as_layers_use_it(checkpoint: Checkpoint, options: RecordingOptions) -> Checkpoint:
    """The view in which every computed weight is a plain one. A mapping that is written for it says how."""
    has_ops = checkpoint.architecture is None and checkpoint.source_kind is not SourceKind.TFLITE
    graph = _graph_of(checkpoint, options) if has_ops or options.tf_model is not None else None
    return with_computed(checkpoint, _in_graph(graph, checkpoint))


def _graph_of(checkpoint: Checkpoint, options: RecordingOptions) -> Graph | None:
    from tf2torch.importers.dispatch import op_graph

    with suppress(Tf2TorchError):
        return op_graph(checkpoint, options)
    return None


def _in_graph(graph: Graph | None, checkpoint: Checkpoint) -> list[Computation]:
    from tf2torch.graph.computed import find_computed

    return find_computed(graph, checkpoint) if graph and graph.nodes else []  # a trace of version 1 has no nodes


def _with_named(found: list[Computation], checkpoint: Checkpoint) -> list[Computation]:
    known = {path for how in found for path in (how.weight, *how.parts)}
    return found + [how for how in lora_by_name(checkpoint) if known.isdisjoint((how.weight, *how.parts))]


def _is_due(how: Computation, checkpoint: Checkpoint, taken: set[Tensor], settled: Collection[Tensor | None]) -> bool:
    return checkpoint.find(how.weight) in taken and not any(checkpoint.find(path) in settled for path in how.lora)


def _with_alpha(computations: list[Computation], alpha: float | None) -> list[Computation]:
    lora = [how for how in computations if how.lora]
    if alpha is None and (unknown := [how for how in lora if how.alpha is None]):
        example = f"{unknown[0].weight}: {{lora: [{', '.join(unknown[0].lora)}], alpha: 8}}"
        raise Tf2TorchError(
            f"The source has LoRA factors for {some(how.weight for how in unknown)}, but does not show their alpha, "
            "which scales them. Migrate with --lora-alpha and the `lora_alpha` of `enable_lora`, or the rank "
            f"if none was given. Or state it for each layer in a mapping, as in `computed: {{{example}}}`."
        )
    if alpha is not None and (other := next((how for how in lora if how.alpha not in (None, alpha)), None)):
        raise Tf2TorchError(f"The source shows that {other.weight} has alpha {other.alpha:g}. Leave out --lora-alpha.")
    return [replace(how, alpha=alpha) if how.lora and how.alpha is None else how for how in computations]
