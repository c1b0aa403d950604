"""The verb `record`: keep a TensorFlow model's run in a file, to verify a port where TensorFlow is absent."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tf2torch.api.arguments import PathLike, opened
from tf2torch.api.keywords import public
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import with_ema
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import count, some
from tf2torch.frontends.tensorflow import record_trace
from tf2torch.frontends.trace import Trace
from tf2torch.writers.changes import Changes, files_named


@public
def record(
    source: PathLike | Checkpoint, output: PathLike, *, force: bool = False, ema: bool = False, **recording: Any
) -> Path:
    """Run the source's model, and write every op's values to a trace, for `verify` where TensorFlow is absent.

    Args:
        source: A path or a URL, or a `Checkpoint` that is open.
        output: The file to write.
        force: Replace it.
        ema: Run with each weight's moving average.
        inputs: An array, a list or dict of arrays, or a .npy or .npz file. By default inputs are drawn at random.
        seed: Of those inputs.
        input_shape: One shape, or one for each input, where the model leaves sizes free.
        tf_model: A live model or a SPEC, for a source that holds only weights. Its values are left as they are.
        tf_model_args: The arguments of that SPEC.
        signature: The function of a SavedModel or a TFLite file.
        input_tensors: Tensors of a graph to feed, in place of its inputs.
        outputs: Tensors of a graph to take as its outputs.
        allow_code: Let code inside the model's file run.

    Returns:
        The path of the trace.

    Raises:
        Tf2TorchError: The source has no model that can be run, or the output is in the way.

    Example:
        >>> trace = tf2torch.record("model.keras", "net.trace")
        >>> bool(tf2torch.verify("model.keras", "net.yaml", Net(), trace=trace))
        True
    """
    path, options = Path(os.path.expanduser(output)), RecordingOptions(**recording)
    with opened(source) as checkpoint:
        changes = Changes.to_file(path, [*checkpoint.files, *files_named(options.inputs, options.tf_model)], force)
        changes.check()
        with changes.writing() as temporary:
            record_trace(with_ema(checkpoint) if ema else checkpoint, temporary, options)
    return path


def notes_on(trace: Trace, checkpoint: Checkpoint) -> list[str]:
    """What to know before relying on this recording."""
    notes = list(trace.graph.notes)
    weights = [path for path, tensor in checkpoint.tensors.items() if tensor.role == "weight"]
    if unused := [path for path in weights if path not in trace.weights]:
        notes.append(f"The run did not use {count(len(unused), 'weight')}: {some(unused)}.")
    return notes
