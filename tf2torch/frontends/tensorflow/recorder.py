"""From a source and the user's options to a finished trace."""

from pathlib import Path

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import some
from tf2torch.frontends.tensorflow.inputs import describe, fit_arrays, fit_shapes, read_inputs, read_shapes
from tf2torch.frontends.tensorflow.safety import check_ops
from tf2torch.frontends.tensorflow.seeding import seeded_arrays, shapes_to_try
from tf2torch.frontends.tensorflow.session import run
from tf2torch.frontends.trace import TraceWriter, Weight, fingerprint
from tf2torch.graph.dataflow import DataOp
from tf2torch.graph.op_table import BATCH_NORM, RANDOM
from tf2torch.importers.tensorflow.program import Input, Model, Program, RunFailure
from tf2torch.importers.tensorflow.runtime import quiet_logger
from tf2torch.importers.tensorflow.sources import find_model


def record_trace(checkpoint: Checkpoint, path: Path, options: RecordingOptions) -> None:
    """Run the model once on the checkpoint's values, and write what it computed to `path`."""
    if options.inputs is not None and options.input_shape is not None:
        raise Tf2TorchError("Pass --input or --input-shape, not both.")
    if options.seed < 0:
        raise Tf2TorchError(f"The seed must be 0 or more, not {options.seed}.")
    checkpoint.require_intact()
    given = None if options.inputs is None else read_inputs(options.inputs)
    shapes = None if options.input_shape is None else read_shapes(options.input_shape)
    open_model = find_model(checkpoint, options, inputs_are_named=isinstance(given, dict))
    with quiet_logger():
        model, arrays = open_model(), None
        _require_numbers(model)
        if given is not None:
            fitted, arrays = fit_arrays(given, model.inputs)
            tries = [fitted]
        else:
            tries = [fit_shapes(shapes, model.inputs)] if shapes else shapes_to_try(model.inputs)
        free = [wanted for wanted in model.inputs or () if None in (wanted.shape or ())[1:]]  # not just the batch
        were_chosen = given is None and shapes is None and bool(free)
        failures = []
        for attempt in tries:
            try:
                program = model.build(attempt).copy()
                program.prune()
                check_ops(program, options.allow_code)
                if were_chosen:
                    program.notes.append(f"Unknown dimensions were chosen: {describe(attempt)}. See --input-shape.")
                _write(checkpoint, program, attempt, arrays or seeded_arrays(program, attempt, options.seed), path)
                return
            except RunFailure as failure:
                failures.append(failure)
    others = ", and other sizes failed too" if len(tries) > 1 else ""
    raise Tf2TorchError(
        f"{failures[0]}\nIts input was {describe(tries[0])}{others}. "
        "Pass --input-shape or --input with what the model expects."
    )


def _require_numbers(model: Model) -> None:
    if texts := [wanted.name for wanted in model.inputs or () if wanted.dtype in ("string", "variant", "resource")]:
        raise Tf2TorchError(
            f"The input {some(texts)} takes text or serialised records, and only numbers can be recorded. Pass "
            "--signature with one that takes arrays, or --tf-model SPEC with the model behind the parsing."
        )


def _write(checkpoint: Checkpoint, program: Program, inputs: list[Input], arrays: list[Array], path: Path) -> None:
    program.inputs = {wanted.name: program.inputs[wanted.name] for wanted in inputs}
    with TraceWriter(path) as writer:
        ops = run(program, dict(zip(program.inputs.values(), arrays, strict=True)), writer)
        tensors = {node.weight.path: node.weight for node in program.every_node() if node.weight}
        weights = {
            used: Weight(fingerprint(tensors[used]), tensors[used].name, program.layer_settings.get(used, {}))
            for used in dict.fromkeys(used for op in ops for used in op.weights if used in tensors)
        }
        program.notes = [*program.all_notes(), *_warnings(program, ops)]
        writer.finish(checkpoint.location, program, weights)


def _warnings(program: Program, ops: list[DataOp]) -> list[str]:
    notes = []
    if training := [op.name for op in ops if op.kind in BATCH_NORM and op.weights and op.settings.get("is_training")]:
        notes.append(
            f"Batch norm is baked in training mode at {some(training)}: it uses the batch's statistics, not the "
            "stored ones. Record an export made for inference, or pass --tf-model."
        )
    if random := [node.name for node in program.every_node() if node.kind in RANDOM]:
        notes.append(f"The model drew random numbers at {some(random)}, so no port can match what follows exactly.")
    return notes
