"""The verb `infer_mapping`: propose a mapping, write it down, and verify it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch.api.arguments import CONVERTED, PathLike, opened, recorded, torch_model, working_model
from tf2torch.api.keywords import public
from tf2torch.api.planning import checked_plan
from tf2torch.api.proposing import propose_mapping
from tf2torch.api.verdicts import verified
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import with_ema
from tf2torch.common.errors import MappingError, NoFeedError, NothingToRun, Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.frontends.torch.spec import Arguments
from tf2torch.frontends.torch.state import describe
from tf2torch.frontends.trace import Trace
from tf2torch.inference.hints import Hint, parse_hints
from tf2torch.inference.proposal import NAME, Proposal
from tf2torch.inference.result import Inference
from tf2torch.inference.writing import write_mapping
from tf2torch.inference.writing.file_text import with_verification
from tf2torch.mapping import Document, Parameter
from tf2torch.mapping.loading import parse_mapping
from tf2torch.verification.report import Report
from tf2torch.writers.changes import Changes, files_named
from tf2torch.writers.output import TORCH_SUFFIXES

if TYPE_CHECKING:
    from torch import nn


@public
def infer_mapping(
    source: PathLike | Checkpoint,
    model: nn.Module | str | None = None,
    output: PathLike | None = None,
    *,
    model_args: Arguments = None,
    like: PathLike | Checkpoint | None = None,
    hints: Iterable[str] | Mapping[str, str] = (),
    trace: PathLike | None = None,
    weights_only: bool = False,
    verify: bool = True,
    strict: bool = False,
    ema: bool = False,
    force: bool = False,
    **recording: Any,
) -> Inference:
    """Write the mapping from a source to a torch model, or to an existing port of the same weights, and verify it.

    Args:
        source: A path or a URL, or a `Checkpoint` that is open.
        model: A torch model or a SPEC. It is left as it was.
        output: The file to write. Without it, the mapping is only in the result's `text`.
        model_args: The arguments of a SPEC's class or function.
        like: A torch checkpoint of the same weights, to pair by its values.
        hints: Pairs of a layer and a module, as "FROM=TO".
        trace: A file from `record`, to compare with in place of a run.
        weights_only: Run no model.
        verify: Compare the two models once they are paired.
        strict: Fail a pass that leaves something unchecked.
        ema: Take each weight's moving average.
        force: Replace the output.
        recording: How to run the TensorFlow model: the keywords of `record`, such as `input_shape`.

    Returns:
        A result that is true if the mapping is complete and no verification failed.

    Raises:
        Tf2TorchError: The source or the model cannot be opened, or the output is in the way.

    Example:
        >>> result = tf2torch.infer_mapping("model.keras", Net())
        >>> print(result.text.splitlines()[-1].strip())
        - {from: scores, to: scores, layer: dense}
    """
    ours = torch_model(None, model_args) if model is None else working_model(model, model_args)
    options = RecordingOptions(**recording)
    if model is None and like is None:
        raise Tf2TorchError("Name the torch side: --model file.py:name, or --like with an existing port's weights.")
    if strict and (model is None or weights_only or not verify):
        raise Tf2TorchError(
            "--strict needs a verification. Pass --model, and nothing that skips it, as --weights-only does."
        )
    path, parsed = None if output is None else Path(os.path.expanduser(output)), parse_hints(hints)
    if path and path.suffix.lower() in (".safetensors", *TORCH_SUFFIXES):
        raise Tf2TorchError(f"`map` writes a mapping, so end {path} with .yaml. For the weights, use `migrate`.")
    with ExitStack() as stack:
        checkpoint = stack.enter_context(opened(source))
        port = None if like is None else stack.enter_context(opened(like))
        given = files_named(model, ours, trace, options.inputs, options.tf_model)
        inputs = [*checkpoint.files, *(port.files if port else []), *given]
        changes = Changes.to_file(path, inputs, force) if path else None
        if changes:
            changes.check()
        return infer(
            checkpoint,
            ours,
            port,
            parsed,
            trace,
            options,
            weights_only=weights_only,
            ema=ema,
            verify=verify,
            must_run=strict,
            strict=strict,
            changes=changes,
        )


def infer(
    checkpoint: Checkpoint,
    model: nn.Module | None,
    port: Checkpoint | None,
    hints: list[Hint],
    trace: PathLike | None,
    options: RecordingOptions,
    *,
    weights_only: bool,
    ema: bool,
    verify: bool = True,
    must_run: bool = False,
    strict: bool = False,
    changes: Changes | None = None,
    lora_alpha: float | None = None,
) -> Inference:
    """The model is changed. The mapping is saved before it is verified, so that no failure there loses it."""
    if (trace is not None or options.any_given) and (weights_only or model is None):
        reason = "--weights-only runs no model" if weights_only else "Without --model nothing is run"
        raise Tf2TorchError(f"{reason}, so a trace and options for recording have no use. Leave them out.")
    path = changes.written[0] if changes else None
    with ExitStack() as stack:
        checkpoint.require_intact()
        weights = with_ema(checkpoint) if ema else checkpoint
        run = None
        if model is not None and not weights_only and (verify or port is None):
            run = stack.enter_context((recorded if must_run else _recorded_if_possible)(weights, trace, options))
        propose = partial(propose_mapping, checkpoint, weights, model, port, hints, ema=ema, lora_alpha=lora_alpha)
        try:
            proposal, weights = propose(run)
        except NoFeedError as error:
            if must_run or trace is not None or options.any_given or checkpoint.source_kind not in CONVERTED:
                raise
            run, (proposal, weights) = None, propose(None)
            proposal.notes.append(" ".join(str(error).splitlines()))
        proposal.notes += checkpoint.notes
        unmarked = write_mapping(proposal, weights)
        text = with_verification(unmarked, "pending" if run and verify else "skipped")
        document = parse_mapping(text, str(path or "the inferred mapping"))
        refusal = _refusal(document, checkpoint, None if model is None else describe(model), ema)
        undecided = tuple(dict.fromkeys(question.target for question in proposal.questions))
        is_explained = undecided or proposal.models_differ
        notes = tuple(dict.fromkeys(proposal.notes))
        if not is_explained:
            notes += tuple(line for line in refusal if line.strip() not in notes)
        result = Inference(text, not refusal, undecided, notes, None, path, proposal)
        if changes:
            _save(text, changes)
        if not verify or run is None or model is None:
            return result
        if result.complete:
            result.report = report = verified(document, checkpoint, model, run, ema, strict)
            report.warnings = [warning for warning in report.warnings if warning not in notes]
            if report.ok:
                result.text = unmarked
            elif not report.agrees:
                result.text = with_verification(unmarked, "failed", report.proposed_interface or "")
            if changes:
                _save(result.text, replace(changes, force=True))
        elif proposal.suspects_fault:
            result.trial = _trial(proposal, checkpoint, weights, model, run, ema)
    return result


def _save(text: str, changes: Changes) -> None:
    with changes.writing() as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def _recorded_if_possible(
    checkpoint: Checkpoint, trace: PathLike | None, options: RecordingOptions
) -> Iterator[Trace | None]:
    with ExitStack() as stack:
        try:
            run = stack.enter_context(recorded(checkpoint, trace, options))
        except Tf2TorchError as error:
            if isinstance(error, NothingToRun) and not options.any_given:
                run = None
            elif trace is None and not isinstance(error, NothingToRun):
                raise Tf2TorchError(
                    f"{error}\nOr pass --weights-only, to pair by names and shapes, unverified."
                ) from None
            else:
                raise
        yield run


def _trial(
    proposal: Proposal, checkpoint: Checkpoint, weights: Checkpoint, model: nn.Module, run: Trace, ema: bool
) -> Report | None:
    """A fault in the model keeps every candidate from fitting. Verifying them in turn may name that fault."""
    choices = [question.candidates for question in proposal.questions if question.candidates]
    reports = []
    for turn in range(max(map(len, choices), default=0)):
        guesses = [candidates[min(turn, len(candidates) - 1)] for candidates in choices]
        completed = replace(proposal, rules=[*proposal.rules, *guesses], questions=[])
        try:
            text = write_mapping(completed, weights)
            report = verified(parse_mapping(text, NAME), checkpoint, model, run, ema, strict=False)
        except MappingError:
            continue  # these candidates do not make a whole mapping
        if report.weights_are_right:
            return None if report.ok else report
        reports.append(report)
    return min(reports, key=lambda report: len(report.mismatches), default=None)


def _refusal(document: Document, checkpoint: Checkpoint, model: Mapping[str, Parameter] | None, ema: bool) -> list[str]:
    try:
        checked_plan(document, checkpoint, model, None, ema)
    except MappingError as error:
        return str(error).splitlines()
    return []
