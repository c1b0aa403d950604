"""Find how the torch model takes the inputs that were given in TensorFlow's layout."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterator
from itertools import islice, permutations, product

from torch import Tensor

from tf2torch.checkpoint import Tensor as Stored
from tf2torch.common.errors import Tf2TorchError
from tf2torch.graph.dataflow import SMALL_CONSTANT
from tf2torch.replay.patched_run import Feed, PatchedRun, Subject
from tf2torch.replay.units import pick

MAX_FEEDS = 48
_TIME_FIRST = (
    "The torch model agrees only when fed (time, batch, …), unlike TensorFlow. If it should take the batch first, "
    "set batch_first=True."
)
_SYNONYMS = {
    "input_ids": ("input_word_ids", "token_ids", "ids"),
    "attention_mask": ("input_mask", "padding_mask", "mask"),
    "token_type_ids": ("input_type_ids", "segment_ids", "type_ids"),
}


def first_run(subject: Subject, ignored: Collection[Stored], start: type[PatchedRun] = PatchedRun) -> PatchedRun:
    """A wrong feed fails at the first layer, so trying them all is cheap, and the right one runs only once."""
    best: PatchedRun | None = None
    for feed in islice(feeds(subject, ignored), MAX_FEEDS):
        run = start(subject, feed, stop_at_fault=True)
        if run.is_complete and run.with_status("ok"):
            return run
        if best is None or _score(run) > _score(best):
            best = run
    assert best is not None
    if best.failure and not best.findings:
        raise no_feed_error(subject, best.failure)
    return start(subject, best.feed)


def no_feed_error(subject: Subject, failure: Exception) -> Tf2TorchError:
    shapes = ", ".join(str(subject.flow.shapes[name]) for name in subject.flow.trace.graph.inputs.values())
    return Tf2TorchError(
        f"The torch model does not run on TensorFlow's inputs, of shapes {shapes}, in any layout or order: "
        f"{type(failure).__name__}: {failure}\nGive its forward() the same inputs, or pass a wrapper."
    )


def _score(run: PatchedRun) -> tuple[int, bool, int]:
    return len(run.with_status("ok")), run.failure is None, run.fit + bool(run.findings)


def feeds(subject: Subject, ignored: Collection[Stored]) -> Iterator[Feed]:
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
    baked = [
        tensor.read().reshape(-1).tolist() for tensor in ignored if 1 < tensor.size <= SMALL_CONSTANT
    ]  # as tf-keras does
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
