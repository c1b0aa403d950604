"""The verb `verify`: record TensorFlow, give a copy of the torch model its weights, and compare."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from tf2torch.api.migration import PathLike, checked_plan, opened
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import with_ema
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.frontends.torch.filling import fill
from tf2torch.frontends.torch.spec import build_model
from tf2torch.frontends.torch.state import describe, state_of
from tf2torch.frontends.trace import Trace
from tf2torch.mapping import Document, load_mapping
from tf2torch.verification.report import Report

if TYPE_CHECKING:
    from torch import nn


def verify(
    source: PathLike | Checkpoint,
    mapping: PathLike,
    model: nn.Module | str,
    *,
    weights: PathLike | None = None,
    as_is: bool = False,
    trace: PathLike | None = None,
    ema: bool = False,
    **recording: Any,
) -> Report:
    """Compare a torch model with the TensorFlow one, layer by layer, and name the cause of each mismatch.

        assert tf2torch.verify("model.keras", "net.yaml", Net())

    A copy of the model is verified, in evaluation mode, with the weights that the mapping gives or those in
    the file `weights`. With `as_is`, it keeps its own weights and mode. Other keywords are those of `record`.
    """
    torch = require("torch", "verify")
    options: dict[str, Any] = {"weights": weights, "as_is": as_is, "trace": trace, "ema": ema, "recording": recording}
    if isinstance(model, str):
        return verify_model(source, mapping, build_model(model), **options)
    theirs = state_of(model)
    report = verify_model(source, mapping, ours := copy_of(model), **options)
    is_loaded = all(torch.equal(value, theirs[key]) for key, value in state_of(ours).items())
    steps = ["tf2torch.load_into"] * (not is_loaded) + ["model.eval()"] * model.training
    if steps and not as_is:
        report.warnings.append(f"A copy was verified. Your own model still needs {' and '.join(steps)}.")
    return report


def verify_model(
    source: PathLike | Checkpoint,
    mapping: PathLike | Document,
    model: nn.Module,
    *,
    weights: PathLike | Checkpoint | None,
    as_is: bool,
    trace: PathLike | None,
    ema: bool,
    recording: dict[str, Any],
) -> Report:
    """As `verify`, for a model that is ours to change."""
    from tf2torch.verification.comparison import compare
    from tf2torch.verification.weights import load_file

    if as_is and weights is not None:
        raise Tf2TorchError("--as-is verifies the model's own weights, so it cannot go with --weights.")
    _require_one_recording(trace, recording)
    document = load_mapping(mapping)
    # A module that no weights can make right is the verifier's to find and explain.
    parameters = {key: replace(parameter, settings={}) for key, parameter in describe(model).items()}
    with ExitStack() as stack:
        checkpoint = stack.enter_context(opened(source))
        plan = checked_plan(document, checkpoint, parameters, None, ema)
        checkpoint = with_ema(checkpoint) if ema else checkpoint
        warnings = list(checkpoint.notes)
        if weights is not None:
            warnings += load_file(model, stack.enter_context(opened(weights)), plan)
        elif not as_is:
            fill(model, list(plan.targets.values()))
        run = stack.enter_context(recorded(checkpoint, trace, recording))
        weights_from = "the model's" if as_is else None if weights is None else "the file's"
        report = compare(model if as_is else model.eval(), checkpoint, plan, run, weights_from)
    report.warnings += warnings
    return report


def given_options(recording: dict[str, Any]) -> list[str]:
    return [
        name for name, value in recording.items() if value is not None and not (isinstance(value, int) and not value)
    ]


def _require_one_recording(trace: PathLike | None, recording: dict[str, Any]) -> None:
    if trace is not None and given_options(recording):
        raise Tf2TorchError(
            "A trace is already recorded, so options for recording have no use. Leave out one or the other."
        )


@contextmanager
def recorded(checkpoint: Checkpoint, trace: PathLike | None, recording: dict[str, Any]) -> Iterator[Trace]:
    """The given trace, or else a temporary one."""
    _require_one_recording(trace, recording)
    if trace is not None:
        yield Trace(Path(os.path.expanduser(trace)))
        return
    from tf2torch.frontends.tensorflow import record_trace

    with TemporaryDirectory(prefix="tf2torch-") as folder:
        record_trace(checkpoint, Path(folder) / "trace", RecordingOptions(**recording))
        yield Trace(Path(folder) / "trace")


def copy_of(model: nn.Module) -> nn.Module:
    import torch

    # Tensors that were computed from parameters, as weight_norm leaves them, refuse to be copied.
    cached = (value for module in model.modules() for value in vars(module).values() if isinstance(value, torch.Tensor))
    try:
        return copy.deepcopy(model, {id(value): value.detach().clone() for value in cached if not value.is_leaf})
    except Exception as error:
        raise Tf2TorchError(
            f"Cannot copy the model ({error}). Pass a SPEC that builds it, as in 'net.py:Net'."
        ) from error
