"""Find how the torch model takes the inputs that were given in TensorFlow's layout."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice, permutations, product
from typing import TypeVar

from torch import Tensor

from tf2torch.checkpoint import Tensor as Stored
from tf2torch.common.errors import Tf2TorchError
from tf2torch.frontends.torch.recorder import Recorder
from tf2torch.graph import Graph
from tf2torch.graph.dataflow import SMALL_CONSTANT
from tf2torch.replay.call import Call
from tf2torch.replay.measure import tensors_in
from tf2torch.replay.patched_run import Feed, Patch, PatchedRun, Patcher, StopRun, run_patched
from tf2torch.replay.subject import Subject
from tf2torch.replay.units import MappedModule, pick

_MAX_FEEDS = 48
_TIME_FIRST = (
    "The torch model agrees only when fed (time, batch, …), unlike TensorFlow. If it should take the batch first, "
    "set batch_first=True."
)
_SYNONYMS = {
    "input_ids": ("input_word_ids", "token_ids", "ids"),
    "attention_mask": ("input_mask", "padding_mask", "mask"),
    "token_type_ids": ("input_type_ids", "segment_ids", "type_ids"),
}


_P = TypeVar("_P", bound=Patcher)


def first_run(subject: Subject, ignored: Collection[Stored], new_patcher: Callable[[], _P]) -> tuple[PatchedRun, _P]:
    """A run on the feed that gets furthest, and the patcher that it had.

    A wrong feed fails at the first layer, so trying them all is cheap, and the right one runs only once.
    """
    best: tuple[tuple[int, bool, int], PatchedRun] | None = None
    for feed in islice(_feeds(subject, ignored), _MAX_FEEDS):
        attempt = _UntilFault(patcher := new_patcher())
        run = run_patched(subject, feed, attempt)
        if run.is_complete and attempt.passed:
            return run, patcher
        score = len(attempt.passed), run.failure is None, attempt.progress + bool(run.called)
        if best is None or score > best[0]:
            best = score, run
    assert best is not None
    run, patcher = best[1], new_patcher()
    if run.failure and not run.called:
        raise _no_feed_error(subject, run.failure)
    return run_patched(subject, run.feed, patcher), patcher


class _UntilFault:
    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self.passed: set[MappedModule] = set()
        self.progress = 0  # of the last call: 2 if it ran, and 1 more if its input was TensorFlow's

    def __call__(self, call: Call) -> Patch:
        patch = self._patcher(call)
        self.progress = (0 if call.output is None else 2) + patch.only_input_agrees
        if patch.agrees:
            self.passed.add(call.unit)
        elif patch.agrees is False:
            self.passed.discard(call.unit)
            if patch.output is not None:
                raise StopRun
        return patch


def record_model(subject: Subject, ignored: Collection[Stored]) -> Graph:
    """The torch model's op graph. Any feed that runs will do, since they all give the same graph."""
    failures = []
    for feed in islice(_feeds(subject, ignored), _MAX_FEEDS):
        recorder = Recorder(subject.model)
        try:
            output = feed.call(subject.model, recorder)
        except Exception as error:
            failures.append((len(recorder.graph.nodes), error))
            continue
        recorder.graph.outputs = {name: recorder.name_of(tensor) for name, tensor in tensors_in(output)}
        return recorder.graph
    raise _no_feed_error(subject, max(failures, key=lambda failure: failure[0])[1])


def _no_feed_error(subject: Subject, failure: Exception) -> Tf2TorchError:
    shapes = ", ".join(str(subject.flow.shapes[name]) for name in subject.flow.trace.graph.inputs.values())
    return Tf2TorchError(
        f"The torch model does not run on TensorFlow's inputs, of shapes {shapes}, in any layout or order: "
        f"{type(failure).__name__}: {failure}\nGive its forward() the same inputs, or pass a wrapper."
    )


def _feeds(subject: Subject, ignored: Collection[Stored]) -> Iterator[Feed]:
    flow, names = subject.flow, list(subject.flow.trace.graph.inputs)
    forms = [list(_forms(subject, value, ignored)) for value in flow.trace.graph.inputs.values()]
    parameters = inspect.signature(subject.model.forward).parameters
    keywords = [_keyword(name, parameters) for name in names]
    for chosen in product(*forms):
        values, note = [value for value, _ in chosen], " ".join(note for _, note in chosen).strip()
        if None not in keywords and len(set(keywords)) == len(keywords):
            yield Feed([], {str(keyword): value for keyword, value in zip(keywords, values, strict=True)}, note)
        else:
            for order in islice(permutations(range(len(values))), 6):
                moved = f"The torch model agrees only when given the inputs as {', '.join(names[n] for n in order)}."
                remark = f"{note} {moved}".strip() if list(order) != sorted(order) else note
                yield Feed([values[number] for number in order], {}, remark)


def _keyword(name: str, parameters: Collection[str]) -> str | None:
    name = re.sub(r"^serving_default_|:\d+$", "", name)
    spellings = [name, *(keyword for keyword, others in _SYNONYMS.items() if name in others)]
    return next((spelling for spelling in spellings if spelling in parameters), None)


def _forms(subject: Subject, name: str, ignored: Collection[Stored]) -> Iterator[tuple[Tensor, str]]:
    """One input as the torch model may want it, with a note if that is more than a layout."""
    flow = subject.flow
    reached = list(flow.downstream([name], through={tensor.path for tensor in ignored}))
    takers = {op for value in reached for op in flow.consumers.get(value, [])}
    first = [unit for unit in subject.units if any(use.spans[0].ops[0] in takers for use in unit.uses)]
    forms = [(flow.value(name), "")]
    # A mapping that ignores the weights of in-model preprocessing says that the torch model starts after it.
    # tf-keras bakes those weights into the graph as constants.
    baked = [tensor.read().reshape(-1).tolist() for tensor in ignored if 1 < tensor.size <= SMALL_CONSTANT]
    ops = (flow.producer[value] for value in reached if value in flow.producer)
    uses = [op.outputs[0] for op in ops if op.weights or any(constant in baked for constant in op.constants)]
    later = set(flow.downstream(uses, through={tensor.path for tensor in ignored}))
    after = [value for value in reached if value in later and flow.shapes.get(value) == flow.shapes[name]]
    note = (
        "The mapping ignores TensorFlow's own preprocessing, so the torch model was fed its result. Preprocess alike."
    )
    forms[:0] = [(flow.value(value), note) for value in after[-1:]]
    for unit in first[:1]:
        reordered = [pick(value, unit.inputs) for value, _ in forms] if unit.inputs else []
        note = f"The mapping reorders the input channels of {unit.name}, so the torch model was fed them in that order."
        forms[:0] = [(value, note) for value in reordered if value is not None]

    dtype = next((p.dtype for p in subject.model.parameters() if p.is_floating_point()), None)
    for value, note in forms:
        value = value.to(dtype) if value.is_floating_point() else value
        layouts = [value.movedim(-1, 1).contiguous(), value] if value.ndim > 2 else [value]
        layouts = layouts if any(unit.channels_first for unit in first) else layouts[::-1]
        layouts += [] if value.is_floating_point() else [value.to(dtype), value.bool()]
        yield from ((layout, note) for layout in layouts)
        if value.ndim in (2, 3):
            yield value.transpose(0, 1).contiguous(), f"{note} {_TIME_FIRST}"
