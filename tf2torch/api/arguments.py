"""Turn the arguments that verbs share into objects: a source, a torch model and a trace."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import NothingToRun, Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.frontends.torch.spec import Arguments, build_model
from tf2torch.frontends.torch.state import describe
from tf2torch.readers import open_source

if TYPE_CHECKING:
    from torch import nn

    from tf2torch.frontends.trace import Trace

PathLike = str | os.PathLike[str]
# Where one of these cannot be run, its weights are still paired by names and shapes.
CONVERTED = (SourceKind.TFLITE, SourceKind.TFJS_GRAPH, SourceKind.TFJS_LAYERS)


@contextmanager
def opened(source: PathLike | Checkpoint) -> Iterator[Checkpoint]:
    if isinstance(source, Checkpoint):
        yield source
    else:
        with open_source(source) as checkpoint:
            yield checkpoint


def torch_model(model: nn.Module | str | None, arguments: Arguments, shapes_only: bool = False) -> nn.Module | None:
    if isinstance(model, str):
        return build_model(model, arguments, shapes_only=shapes_only)
    if arguments is not None:
        raise Tf2TorchError("--model-args needs --model" + ("." if model is None else " to be a SPEC, not a module."))
    return model


def working_model(model: nn.Module | str, arguments: Arguments) -> nn.Module:
    """A model that is ours to change: a new one for a SPEC, and otherwise a copy."""
    built = torch_model(model, arguments)
    assert built is not None
    if built is not model:
        return built
    require("torch", "A torch model")
    describe(built)  # says so if this is no model
    return _copy_of(built)


def _copy_of(model: nn.Module) -> nn.Module:
    import torch

    # Tensors that were computed from parameters, as weight_norm leaves them, refuse to be copied.
    cached = (value for module in model.modules() for value in vars(module).values() if isinstance(value, torch.Tensor))
    try:
        return copy.deepcopy(model, {id(value): value.detach().clone() for value in cached if not value.is_leaf})
    except Exception as error:
        raise Tf2TorchError(
            f"Cannot copy the model ({error}). Pass a SPEC that builds it, as in 'net.py:Net'."
        ) from error


def require_one_recording(trace: PathLike | None, options: RecordingOptions) -> None:
    if trace is not None and options.any_given:
        raise Tf2TorchError(
            "A trace is already recorded, so options for recording have no use. Leave out one or the other."
        )


@contextmanager
def recorded(checkpoint: Checkpoint, trace: PathLike | None, options: RecordingOptions) -> Iterator[Trace]:
    """The given trace, or else a temporary one."""
    from tempfile import TemporaryDirectory

    from tf2torch.frontends.trace import Trace

    require_one_recording(trace, options)
    if trace is not None:
        yield Trace(Path(os.path.expanduser(trace)))
        return
    from tf2torch.frontends.tensorflow import record_trace
    from tf2torch.frontends.tensorflow.session import ALL_OUTPUTS_ARE_RANDOM

    with TemporaryDirectory(prefix="tf2torch-") as folder:
        try:
            record_again = record_trace(checkpoint, Path(folder) / "trace", options)
        except Tf2TorchError as error:
            if checkpoint.source_kind not in CONVERTED or options.any_given or isinstance(error, NothingToRun):
                raise
            (checkpoint.raw or checkpoint).notes.append(" ".join(str(error).splitlines()))
            raise NothingToRun(str(error)) from error
        fresh = Trace(Path(folder) / "trace")
        if ALL_OUTPUTS_ARE_RANDOM in fresh.graph.notes:
            raise Tf2TorchError(
                f"{ALL_OUTPUTS_ARE_RANDOM} No port can be compared with that. Pass --tf-model SPEC with the model "
                "without its sampling (such as dropout with `training=True`), or an earlier --output-tensor."
            )
        fresh.record_again = record_again
        yield fresh
