"""From a source and the user's options to a finished trace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import some
from tf2torch.frontends.probes.domains import Domain, domains_of
from tf2torch.frontends.probes.kinds import KINDS
from tf2torch.frontends.probes.scales import Line, fit_to_batch_norm, fit_to_normalisation, measure_lines
from tf2torch.frontends.probes.search import Inputs, Search
from tf2torch.frontends.probes.tokens import is_encoded
from tf2torch.frontends.tensorflow.inputs import fit_arrays, read_inputs
from tf2torch.frontends.tensorflow.probing import Prober
from tf2torch.frontends.tensorflow.safety import check_ops
from tf2torch.frontends.tensorflow.seeding import notes_on, seeded_inputs, shapes_to_try
from tf2torch.frontends.tensorflow.session import run
from tf2torch.frontends.tensorflow.watching import values_of
from tf2torch.frontends.trace import Choice, Trace, TraceWriter, Weight, fingerprint
from tf2torch.graph.dataflow import DataOp
from tf2torch.graph.op_table import BATCH_NORM, RANDOM
from tf2torch.importers.tensorflow.input_shapes import describe, fit_shapes, read_shapes
from tf2torch.importers.tensorflow.program import Input, Model, Program, RunFailure
from tf2torch.importers.tensorflow.runtime import quiet_logger
from tf2torch.importers.tensorflow.sources import find_model


class _NotANumber(RunFailure):
    """The model answered with NaN. Other values may do."""


def record_trace(
    checkpoint: Checkpoint, path: Path, options: RecordingOptions
) -> Callable[[Mapping[str, Array]], Trace]:
    """Run the model on the checkpoint's values, and write what it computed to `path`.

    Returns a function that records one more input in full, into a file beside `path`.
    """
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
        _refuse_inputs(model, [w.name for w in model.inputs or () if w.dtype in ("variant", "resource")])
        if given is not None:
            fitted, arrays = fit_arrays(given, model)
            tries = [fitted]
        else:
            tries = [fit_shapes(shapes, model.inputs)] if shapes else shapes_to_try(model.inputs)
        recorder = _Recorder(checkpoint, model, options)
        failures = []
        for attempt in tries:
            try:
                recorder.record(attempt, arrays, path)
                return partial(recorder.record_again, attempt, (path.with_name(f"{path.name}.{n}") for n in count()))
            except RunFailure as failure:
                failures.append(failure)
    others = ", and other sizes failed too" if len(tries) > 1 else ""
    takes_text = any(one.dtype == "string" for one in model.inputs or ())
    behind = f", or --input-tensor with {some(model.inner_inputs)}" if takes_text and model.inner_inputs else ""
    raise Tf2TorchError(
        f"{failures[0]}\nIts input was {describe(tries[0])}{others}. "
        f"Pass --input-shape or --input with what the model expects{behind}."
    )


def _refuse_inputs(model: Model, names: list[str]) -> None:
    if names:
        inner = f"--input-tensor with {some(model.inner_inputs)}, " if model.inner_inputs else ""
        raise Tf2TorchError(
            f"The input {some(names)} takes encoded files or serialised records, which cannot be made up. Pass {inner}"
            "--signature with one that takes arrays, or --tf-model SPEC with the model behind the parsing."
        )


@dataclass
class _Recorder:
    checkpoint: Checkpoint
    model: Model
    options: RecordingOptions
    _last_built: tuple[list[Input], Program] | None = None

    def build(self, inputs: list[Input]) -> Program:
        """A program that is the caller's to change."""
        if self._last_built is None or self._last_built[0] != inputs:
            program = self.model.build(inputs).copy()
            program.prune()
            check_ops(program, self.options.allow_code)
            program.inputs = {wanted.name: program.inputs[wanted.name] for wanted in inputs}
            self._last_built = inputs, program
        return self._last_built[1].copy()

    def record(self, inputs: list[Input], arrays: list[Array] | None, path: Path) -> None:
        program = self.build(inputs)
        if arrays is None:
            texts = (wanted.name for wanted in inputs if wanted.dtype == "string")
            _refuse_inputs(self.model, [name for name in texts if is_encoded(program, program.inputs[name])])
        domains = domains_of(program, inputs)
        given = None if arrays is None else dict(zip(program.inputs, arrays, strict=True))
        feeds, lines = _feeds(program, given or seeded_inputs(domains, self.options.seed)), {}
        with suppress(RunFailure):  # the first run will say what is wrong
            lines = measure_lines(program, domains, feeds, partial(values_of, program))
            if given is None:
                fit_to_normalisation(lines)
                fit_to_batch_norm(program, domains, feeds, partial(values_of, program))
        try:
            self._write(inputs, domains, lines, given, path)
        except _NotANumber:
            floats = [domain for domain in domains if domain.kind == "floats"]
            if given is not None or not floats:
                raise
            for domain in floats:  # for a logarithm or a root
                domain.is_bounded = True
            self._write(inputs, domains, lines, given, path)

    def record_again(self, inputs: list[Input], paths: Iterator[Path], arrays: Mapping[str, Array]) -> Trace:
        values, path = dict(arrays), next(paths)
        with quiet_logger(), TraceWriter(path) as writer:
            program = self.build([wanted._replace(shape=values[wanted.name].shape) for wanted in inputs])
            ops = run(program, _feeds(program, values), writer)
            self._finish(writer, program, ops, [])
        return Trace(path)

    def _write(
        self, inputs: list[Input], domains: list[Domain], lines: dict[str, list[Line]], given: Inputs | None, path: Path
    ) -> None:
        program, first = self.build(inputs), given or seeded_inputs(domains, self.options.seed)
        sizes_are_free = given is None and self.options.input_shape is None
        declared = self.model.inputs if sizes_are_free and self.model.inputs else inputs
        free_shapes = {wanted.name: wanted.shape or () for wanted in declared}
        if any(None in shape[1:] for shape in free_shapes.values()):  # not just the batch
            program.notes.append(f"Unknown dimensions were chosen: {describe(inputs)}. See --input-shape.")
        if given is None:
            program.notes += notes_on(domains)
        with TraceWriter(path) as writer:
            ops = run(program, _feeds(program, first), writer)
            numbers, whole = writer.numbers, self.build(inputs)
            with Prober(self.build, inputs, declared, program, writer) as prober:
                answer = prober.ask([first])
                _require_finite(answer.outputs[0], is_seeded=given is None)
                search = Search(
                    graph=whole,
                    domains=domains,
                    sites=prober.watched.sites,
                    lines=lines,
                    first=first,
                    first_answer=answer,
                    free_shapes=free_shapes,
                    values_are_given=given is not None,
                    numbers=numbers,
                    rng=np.random.default_rng([self.options.seed, 1]),
                    ask=prober.ask_if_accepted,
                    keep=prober.keep,
                )
                untested = prober.untested() + search.begin(prober.watched.is_stateful)
                for kind in KINDS:
                    kind(search)
            self._finish(writer, program, ops, search.coverage.choices() + untested)

    def _finish(self, writer: TraceWriter, program: Program, ops: list[DataOp], coverage: list[Choice]) -> None:
        tensors = {node.weight.path: node.weight for node in program.every_node() if node.weight}
        weights = {
            used: Weight(fingerprint(tensors[used]), tensors[used].name, program.layer_settings.get(used, {}))
            for used in dict.fromkeys(used for op in ops for used in op.weights if used in tensors)
        }
        program.notes = [*program.all_notes(), *_warnings(program, ops)]
        writer.finish(self.checkpoint.location, program, weights, coverage)


def _feeds(program: Program, inputs: Inputs) -> dict[str, Array]:
    return {program.inputs[name]: values for name, values in inputs.items()}


def _require_finite(outputs: Mapping[str, Array], is_seeded: bool) -> None:
    """Some infinite values are sound, as in masked logits."""
    for name, values in outputs.items():
        if np.isnan(values).any():
            raise _NotANumber(f"The model's output {name} holds NaN, so no port can be compared with it.")
        if is_seeded and values.size and np.isinf(values).all():
            raise _NotANumber(f"The model's output {name} is infinite, so no port can be compared with it.")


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
