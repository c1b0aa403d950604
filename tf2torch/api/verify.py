"""The verb `verify`: record TensorFlow, give a copy of the torch model its weights, and compare."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch.api.arguments import PathLike, opened, recorded, require_one_recording, working_model
from tf2torch.api.computed import with_lora_merged
from tf2torch.api.keywords import public
from tf2torch.api.planning import plan_to_verify
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import with_ema
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.frontends.torch.filling import fill
from tf2torch.frontends.torch.spec import Arguments
from tf2torch.frontends.torch.state import state_of
from tf2torch.mapping import load_mapping
from tf2torch.verification.comparison import compare
from tf2torch.verification.report import Report
from tf2torch.verification.weights import load_file
from tf2torch.writers.changes import Changes, files_named

if TYPE_CHECKING:
    from torch import nn


@public
def verify(
    source: PathLike | Checkpoint,
    mapping: PathLike,
    model: nn.Module | str,
    *,
    model_args: Arguments = None,
    weights: PathLike | None = None,
    as_is: bool = False,
    trace: PathLike | None = None,
    ema: bool = False,
    strict: bool = False,
    html: PathLike | None = None,
    force: bool = False,
    **recording: Any,
) -> Report:
    """Compare a torch model with the TensorFlow one, layer by layer, and name the cause of each mismatch.

    Args:
        source: A path or a URL, or a `Checkpoint` that is open.
        mapping: A mapping file, or the name of a shipped one.
        model: A torch model or a SPEC. A copy is verified, in evaluation mode, with the weights that the mapping gives.
        model_args: The arguments of a SPEC's class or function.
        weights: Verify this file's weights in their place.
        as_is: Keep the model's own weights and mode.
        trace: A file from `record`, to compare with in place of a run.
        ema: Take the moving averages, on both sides.
        strict: Fail a pass that has a condition, something unchecked, or a choice that no probe took.
        html: A web page to write the report to.
        force: Replace that page.
        recording: How to run the TensorFlow model: the keywords of `record`, such as `input_shape`.

    Returns:
        A report, which is true if the port is right.

    Raises:
        Tf2TorchError: The mapping does not fit, or a model cannot be run. A port that differs raises nothing.

    Example:
        >>> report = tf2torch.verify("model.keras", "net.yaml", Net())
        >>> print(str(report).splitlines()[0])
        PASSED. 2 layers: 2 ok, 0 mismatched, 0 unchecked.
    """
    options = RecordingOptions(**recording)
    if model is None:
        raise Tf2TorchError("verify needs the torch model. Pass --model file.py:name.")
    if as_is and weights is not None:
        raise Tf2TorchError("--as-is verifies the model's own weights, so it cannot go with --weights.")
    require_one_recording(trace, options)
    with ExitStack() as stack:
        checkpoint = stack.enter_context(opened(source))
        ours, document = working_model(model, model_args), load_mapping(mapping)
        written = None if weights is None else stack.enter_context(opened(weights))
        page = None
        if html is not None:
            inputs = [*checkpoint.files, *document.files, *files_named(model, trace, options.inputs, options.tf_model)]
            if written is not None:
                inputs += written.files
            page = Changes.to_file(Path(os.path.expanduser(html)), inputs, force)
            page.check()
        plan = plan_to_verify(with_lora_merged(document, checkpoint, options), checkpoint, ours, ema)
        checkpoint = with_ema(checkpoint) if ema else checkpoint
        warnings = list(checkpoint.notes)
        if written is not None:
            warnings += load_file(ours, written, plan)
        elif not as_is:
            fill(ours, list(plan.targets.values()))
        run = stack.enter_context(recorded(checkpoint, trace, options))
        weights_from = "the model's" if as_is else None if weights is None else "the file's"
        result = compare(
            ours if as_is else ours.eval(), checkpoint, plan, run, weights_from, strict, document.interface
        )
    result.warnings += warnings
    if not isinstance(model, str) and not as_is and (steps := _steps_left(model, ours)):
        result.warnings.append(f"A copy was verified. Your own model still needs {' and '.join(steps)}.")
    if page:
        with page.writing() as temporary:
            temporary.write_text(result.as_html(), encoding="utf-8")
    return result


def _steps_left(model: nn.Module, verified: nn.Module) -> list[str]:
    """What would make the caller's model the same as the copy that was verified."""
    theirs, steps = state_of(model), []
    if not all(value.equal(theirs[key]) for key, value in state_of(verified).items()):
        steps.append("tf2torch.load_into")
    if model.training:
        steps.append("model.eval()")
    return steps
