"""The verb `infer_mapping`: propose a mapping, write it down, and verify it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch.api.migration import PathLike, checked_plan, opened
from tf2torch.api.verifying import copy_of, given_options, recorded, verify_model
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import with_ema
from tf2torch.common.errors import MappingError, NothingToRun, Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.frontends.torch.spec import build_model
from tf2torch.frontends.torch.state import describe
from tf2torch.frontends.trace import Trace
from tf2torch.inference.hints import Hint, parse_hints
from tf2torch.inference.proposal import Proposal
from tf2torch.inference.result import Inference
from tf2torch.inference.shipped import shipped_advice
from tf2torch.inference.writing import write_mapping
from tf2torch.mapping import Document, Parameter
from tf2torch.mapping.loading import parse_mapping
from tf2torch.writers.changes import Changes, files_named
from tf2torch.writers.output import TORCH_SUFFIXES

if TYPE_CHECKING:
    from torch import nn


def infer_mapping(
    source: PathLike | Checkpoint,
    model: nn.Module | str | None = None,
    output: PathLike | None = None,
    *,
    like: PathLike | Checkpoint | None = None,
    hints: Iterable[str] | Mapping[str, str] = (),
    trace: PathLike | None = None,
    weights_only: bool = False,
    verify: bool = True,
    ema: bool = False,
    force: bool = False,
    **recording: Any,
) -> Inference:
    """Write the mapping from a source to a torch model, or to an existing port of the same weights, and verify it.

        result = tf2torch.infer_mapping("model.keras", Net(), "net.yaml")
        assert result, str(result)

    Each hint is "FROM=TO". The model is left as it was. Other keywords are those of `record`.
    """
    if model is not None and not isinstance(model, str):
        require("torch", "A torch model")
        describe(model)  # says so if this is no model
        model = copy_of(model)
    return infer_for(
        source,
        build_model(model) if isinstance(model, str) else model,
        output,
        like=like,
        hints=hints,
        trace=trace,
        weights_only=weights_only,
        verify=verify,
        ema=ema,
        force=force,
        recording=recording,
    )


def infer_for(
    source: PathLike | Checkpoint,
    model: nn.Module | None,
    output: PathLike | None,
    *,
    like: PathLike | Checkpoint | None,
    hints: Iterable[str] | Mapping[str, str],
    trace: PathLike | None,
    weights_only: bool,
    verify: bool = True,
    ema: bool,
    force: bool,
    recording: dict[str, Any],
) -> Inference:
    """As `infer_mapping`, for a model that is ours to change."""
    if model is None and like is None:
        raise Tf2TorchError("Name the torch side: --model file.py:name, or --like with an existing port's weights.")
    asks_to_run = trace is not None or bool(given_options(recording))
    if asks_to_run and (weights_only or model is None):
        reason = "--weights-only runs no model" if weights_only else "Without --model nothing is run"
        raise Tf2TorchError(f"{reason}, so a trace and options for recording have no use. Leave them out.")
    path, parsed = None if output is None else Path(os.path.expanduser(output)), parse_hints(hints)
    if path and path.suffix.lower() in (".safetensors", *TORCH_SUFFIXES):
        raise Tf2TorchError(f"`map` writes a mapping, so end {path} with .yaml. For the weights, use `migrate`.")
    with ExitStack() as stack:
        checkpoint = stack.enter_context(opened(source))
        port = None if like is None else stack.enter_context(opened(like))
        given = files_named(model, trace, recording.get("inputs"), recording.get("tf_model"))
        inputs = [*checkpoint.files, *(port.files if port else []), *given]
        changes = Changes.to_file(path, inputs, force) if path else None
        if changes:
            changes.check()
        checkpoint.require_intact()
        weights = with_ema(checkpoint) if ema else checkpoint
        run = None
        if model is not None and not weights_only and (verify or port is None):
            run = stack.enter_context(_recorded_if_possible(weights, trace, recording))
        proposal = _propose(weights, model, port, parsed, run)
        proposal.notes += checkpoint.notes
        text = write_mapping(proposal, weights)
        document = parse_mapping(text, str(path or "the inferred mapping"))
        refusal = _refusal(document, checkpoint, None if model is None else describe(model), ema)
        undecided = tuple(dict.fromkeys(question.target for question in proposal.questions))
        is_explained = undecided or proposal.models_differ
        notes = (*proposal.notes, *([] if is_explained else refusal))
        result = Inference(text, not refusal, undecided, notes, None, path, proposal)
        if changes:
            with changes.writing() as temporary:
                temporary.write_text(text, encoding="utf-8")
        if verify and run and model is not None and result.complete:
            options: dict[str, Any] = {"weights": None, "as_is": False, "trace": run.path, "recording": {}}
            result.report = verify_model(checkpoint, document, model, ema=ema, **options)
    return result


@contextmanager
def _recorded_if_possible(
    checkpoint: Checkpoint, trace: PathLike | None, recording: dict[str, Any]
) -> Iterator[Trace | None]:
    with ExitStack() as stack:
        try:
            run = stack.enter_context(recorded(checkpoint, trace, recording))
        except Tf2TorchError as error:
            if isinstance(error, NothingToRun) and not given_options(recording):
                run = None
            elif trace is None and not isinstance(error, NothingToRun):
                raise Tf2TorchError(
                    f"{error}\nOr pass --weights-only, to pair by names and shapes, unverified."
                ) from None
            else:
                raise
        yield run


def _propose(
    checkpoint: Checkpoint, model: nn.Module | None, port: Checkpoint | None, hints: list[Hint], run: Trace | None
) -> Proposal:
    if port is not None:
        from tf2torch.inference.like import propose_like

        return propose_like(checkpoint, port, hints)
    from tf2torch.inference.matching import propose_by_dataflow, propose_by_name

    assert model is not None
    if run is None:
        proposal = propose_by_name(checkpoint, model, hints)
    else:
        proposal = propose_by_dataflow(checkpoint, model.eval(), hints, run)
    proposal.notes += shipped_advice(proposal, checkpoint, describe(model))
    return proposal


def _refusal(document: Document, checkpoint: Checkpoint, model: Mapping[str, Parameter] | None, ema: bool) -> list[str]:
    try:
        checked_plan(document, checkpoint, model, None, ema)
    except MappingError as error:
        return str(error).splitlines()
    return []
