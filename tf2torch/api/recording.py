"""Record a TensorFlow model's run in a file, so that a port can be verified where TensorFlow is absent."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import with_ema
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.frontends.tensorflow import record_trace
from tf2torch.readers import open_source
from tf2torch.writers.changes import Changes, files_named


def record(
    source: str | os.PathLike[str] | Checkpoint,
    output: str | os.PathLike[str],
    *,
    force: bool = False,
    ema: bool = False,
    inputs: Any = None,
    input_shape: Any = None,
    tf_model: Any = None,
    tf_model_args: Any = None,
    outputs: Any = None,
    signature: str | None = None,
    seed: int = 0,
    allow_code: bool = False,
) -> Path:
    """Run the source's model once, and write every op's values to the trace `output`.

    `inputs` is an array, a list or dict of arrays, or a .npy or .npz file. Without it, inputs are drawn from
    `seed`, in `input_shape` (one shape, or one for each input) or else as the model's signature says.
    `tf_model` is a live model or a SPEC, for a source that holds only weights; its values are left as they are.
    `outputs` names tensors of a graph. Code inside a model file runs only with `allow_code`.
    """
    path = Path(os.path.expanduser(output))
    with nullcontext(source) if isinstance(source, Checkpoint) else open_source(source) as checkpoint:
        changes = Changes.to_file(path, [*checkpoint.files, *files_named(inputs, tf_model)], force)
        changes.check()
        with changes.writing() as temporary:
            record_trace(
                with_ema(checkpoint) if ema else checkpoint,
                temporary,
                RecordingOptions(inputs, input_shape, tf_model, tf_model_args, outputs, signature, seed, allow_code),
            )
    return path
