"""Find the convention by which the torch model takes TensorFlow's inputs, where the mapping declares none."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import islice, permutations, product
from pathlib import Path
from traceback import walk_tb
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tf2torch.checkpoint import Tensor as Stored
from tf2torch.common.errors import NoFeedError
from tf2torch.frontends.torch.recorder import Recorder
from tf2torch.frontends.torch.state import keeping_state
from tf2torch.graph import Graph
from tf2torch.graph.dataflow import SMALL_CONSTANT
from tf2torch.plan.interface import CHANNELS_AFTER_TIME, CHANNELS_FIRST, SAME, TIME_FIRST, Interface, Link
from tf2torch.replay.call import Call
from tf2torch.replay.feed import Feed, float_dtype, torch_input
from tf2torch.replay.links import converted
from tf2torch.replay.measure import tensors_in
from tf2torch.replay.outputs import has_time_axis, pair_outputs
from tf2torch.replay.patched_run import Patch, PatchedRun, Patcher, StopRun, run_patched
from tf2torch.replay.subject import Subject
from tf2torch.replay.texts import TEXT
from tf2torch.replay.units import MappedModule, pick

_MAX_FEEDS = 96
_MAX_ORDERS = 6
_MAX_FULL_RUNS = 6
_AGREES = 1e-3
_NEAR = 0.1
_PREPROCESSED = (
    "The mapping ignores TensorFlow's own preprocessing, so the torch model was fed its result. Preprocess alike."
)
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


class _Form(NamedTuple):
    """One input, as the torch model may want it."""

    link: Link
    value: Tensor
    note: str


def first_run(
    subject: Subject, ignored: Collection[Stored], new_patcher: Callable[[], _P], declared: Interface | None = None
) -> tuple[PatchedRun, _P]:
    """A run on the feed that gets furthest, and the patcher that it had.

    A wrong feed fails at the first layer, so trying them all is cheap, and the right one runs only once.
    """
    best: tuple[tuple[int, bool, bool, float, int], PatchedRun] | None = None
    full_runs = 0
    for feed in islice(_feeds(subject, ignored, declared or Interface()), _MAX_FEEDS):
        if best and _may_hide_a_transpose(feed) and _has_right_shapes(best[1]):
            continue
        attempt = _UntilFault(patcher := new_patcher())
        run = run_patched(subject, feed, attempt)
        # The layers vouch for a lone input. Of several, some may act only after the last layer.
        if run.is_complete and attempt.passed and len(feed.values) == 1:
            return run, patcher
        error = _output_error(run)
        if error < _AGREES:
            return run, patcher
        is_usual = all("->" not in (link.layout or "") for link in feed.interface.inputs.values())
        progress = attempt.progress + bool(run.called)
        score = len(attempt.passed), run.failure is None, is_usual, -min(error, _NEAR), progress
        # An added axis broadcasts, and so may get a layer further by luck. The outputs' shapes give it away.
        if best is None or (score > best[0] and (is_usual or _has_right_shapes(run) or not _has_right_shapes(best[1]))):
            best = score, run
        if run.is_complete and attempt.passed:
            full_runs += 1
        if full_runs == _MAX_FULL_RUNS:
            break
    assert best is not None
    run, patcher = best[1], new_patcher()
    if run.failure and not run.called and not _reaches_weights(run):
        raise _no_feed_error(subject, run.failure)
    return run_patched(subject, run.feed, patcher), patcher


def _output_error(run: PatchedRun) -> float:
    pairs = pair_outputs(run) if run.is_complete else []
    return max((pair.error for pair in pairs if pair.expected is not None), default=float("inf"))


def _may_hide_a_transpose(feed: Feed) -> bool:
    """An added axis can take the place of one that the model exchanges by mistake.

    A batch of one is left out, since torch's layers then also run without the axis that they lack.
    """
    links = (link for link in feed.interface.inputs.values() if "1" in (link.layout or "").partition("->")[2])
    return any(value.ndim > 3 and len(value) > 1 for value in (feed.values[str(link.to)] for link in links))


def _has_right_shapes(run: PatchedRun) -> bool:
    """Whether the untouched model gives outputs of TensorFlow's shapes on this run's feed."""
    return _output_error(run_patched(run.subject, run.feed, lambda call: Patch(call.output))) < float("inf")


def _reaches_weights(run: PatchedRun) -> bool:
    """A model that uses its weights by hand may get as far as a layer, and yet call no module."""
    seen: list[Tensor] = []
    recorder = Recorder(run.subject.model, lambda _, tensor: seen.append(tensor))
    run_patched(run.subject, run.feed, lambda call: Patch(call.output), recorder)
    return any(isinstance(tensor, torch.nn.Parameter) for tensor in seen)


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
    for feed in islice(_feeds(subject, ignored, Interface()), _MAX_FEEDS):
        recorder = Recorder(subject.model)
        try:
            with keeping_state(subject.model):
                output = feed.call(subject.model, recorder)
        except Exception as error:
            failures.append((len(recorder.graph.nodes), error))
            continue
        recorder.graph.outputs = {name: recorder.name_of(tensor) for name, tensor in tensors_in(output)}
        return recorder.graph
    raise _no_feed_error(subject, max(failures, key=lambda failure: failure[0])[1])


def _no_feed_error(subject: Subject, failure: Exception) -> NoFeedError:
    flow = subject.flow
    inputs = ", ".join(f"{name} of shape {flow.shapes[value]}" for name, value in flow.trace.graph.inputs.items())
    if any(flow.trace.dtypes[value].kind == "string" for value in flow.trace.graph.inputs.values()):
        ids = dict.fromkeys(tensor for op in flow.trace.ops if op.weights for tensor in op.inputs[:1])
        return NoFeedError(
            f"The torch model does not run on TensorFlow's inputs, {inputs}, with text as NumPy arrays of str: "
            f"{type(failure).__name__}: {failure}\nGive it tf2torch.nn's preprocessing modules. If it starts behind "
            f"the lookup, name that tensor with --input-tensor, or under `interface:` in the mapping. "
            f"It may be {next(iter(ids), 'any')}."
        )
    return NoFeedError(
        f"The torch model does not run on TensorFlow's inputs, {inputs}, in any usual layout or order: "
        f"{type(failure).__name__}: {failure}{_place_of(failure)}\nGive its forward() the same inputs, or say how it "
        "takes them under `interface:` in the mapping."
    )


def _place_of(failure: Exception) -> str:
    """The last line of the user's own code on the way to it."""
    for frame, line in reversed(list(walk_tb(failure.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "tf2torch"):
            return f" (at {Path(frame.f_code.co_filename).name}:{line})"
    return ""


def _feeds(subject: Subject, ignored: Collection[Stored], declared: Interface) -> Iterator[Feed]:
    """The likeliest come first."""
    links = dict.fromkeys(subject.flow.trace.graph.inputs, Link()) | dict(declared.inputs)
    forms = {name: list(_forms(subject, name, link, ignored)) for name, link in links.items() if not link.absent}
    placings = list(_placings(subject, {name: links[name].to for name in forms}))
    paths = frozenset(tensor.path for tensor in ignored)
    for numbers in _combinations([len(options) for options in forms.values()]):
        chosen = {name: forms[name][number] for name, number in zip(forms, numbers, strict=True)}
        notes = tuple(form.note for form in chosen.values() if form.note)
        for places, moved in placings:
            inputs = links | {name: replace(form.link, to=places[name]) for name, form in chosen.items()}
            values = {places[name]: form.value for name, form in chosen.items()}
            condition = _order_condition(moved, chosen, list(links))
            yield Feed(Interface(inputs, declared.outputs), values, paths, notes, condition)


def _combinations(sizes: list[int]) -> Iterator[tuple[int, ...]]:
    """A form for each input. Inputs are usually given alike, and otherwise most of them have their first form."""
    alike = [tuple(min(number, size - 1) for size in sizes) for number in range(max(sizes, default=1))]
    yield from alike
    pending, seen = alike[:1], set(alike[:1])
    for numbers in pending:
        for at, number in enumerate(numbers):
            following = (*numbers[:at], number + 1, *numbers[at + 1 :])
            if number + 1 < sizes[at] and following not in seen:
                seen.add(following)
                pending.append(following)
                if following not in alike:
                    yield following


def _placings(subject: Subject, declared: Mapping[str, str | None]) -> Iterator[tuple[dict[str, str], list[str]]]:
    """A place among the arguments for each input, and the order of those that go by position."""
    parameters = inspect.signature(subject.model.forward).parameters.values()
    keywords = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    places = {name: place for name, place in declared.items() if place is not None}
    taken = {place.partition(".")[0] for place in places.values()}
    taken |= {keyword for at, keyword in enumerate(keywords) if str(at) in taken}
    for name in declared:
        keyword = _keyword(name, keywords)
        if name not in places and keyword and keyword not in taken:
            places[name] = keyword
            taken.add(keyword)
    left = [name for name in declared if name not in places]
    if not left:
        yield places, []
        return

    free = [keyword for keyword in keywords if keyword not in taken]
    if len(free) < len(left) or not places:
        places = {name: place for name, place in places.items() if declared[name] is not None}
        left = [name for name in declared if name not in places]
        free = [str(at) for at in range(len(declared)) if str(at) not in places.values()]
    as_dict = {name: f"0.{_plain(name)}" for name in left}
    is_packed = len(parameters) == len(keywords) and len(required) == 1 and len(keywords) < len(left)
    if is_packed:  # forward() has too few arguments, so its first must hold them all
        yield as_dict, []
        free = [f"0.{at}" for at in range(len(left))]
    for order in islice(permutations(left), _MAX_ORDERS):
        yield places | dict(zip(order, free, strict=False)), list(order)
    if not places and not is_packed and len(required) <= 1:
        yield as_dict, []
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            yield {name: _plain(name) for name in left}, []


def _order_condition(order: list[str], forms: Mapping[str, _Form], usual: list[str]) -> str:
    kinds = {name: (forms[name].value.shape, forms[name].value.dtype) for name in order}
    for at, name in enumerate(order):
        if any(kinds[later] == kinds[name] and usual.index(later) < usual.index(name) for later in order[at:]):
            return f"the inputs are given in the order {', '.join(order)}, which is not TensorFlow's"
    return ""


def _plain(name: str) -> str:
    return re.sub(r"^serving_default_|:\d+$", "", name)


def _keyword(name: str, parameters: Collection[str]) -> str | None:
    name = _plain(name)
    spellings = [name, *(keyword for keyword, others in _SYNONYMS.items() if name in others)]
    return next((spelling for spelling in spellings if spelling in parameters), None)


def _forms(subject: Subject, name: str, declared: Link, ignored: Collection[Stored]) -> Iterator[_Form]:
    flow = subject.flow
    tensor = declared.tensor or flow.trace.graph.inputs[name]
    reached = list(flow.downstream([tensor], through={weight.path for weight in ignored}))
    takers = {op for value in reached for op in flow.consumers.get(value, [])}
    first = [unit for unit in subject.units if any(use.spans[0].ops[0] in takers for use in unit.uses)]
    links = [(declared, "")]
    if not (declared.tensor or declared.scale or declared.offset):
        after = _preprocessed(subject, tensor, reached, ignored)
        links[:0] = [(replace(declared, tensor=value), _PREPROCESSED) for value in after[-1:]]
    channels = first[0].inputs if first and declared.channels is None else None
    if channels and pick(flow.value(tensor), channels) is not None:
        note = f"The mapping reorders the input channels of {first[0].name}, so the torch model was fed them so."
        links[:0] = [(replace(link, channels=tuple(channels)), note) for link, _ in links]

    for link, note in links:
        recorded = flow.value(link.tensor or tensor)
        value = converted(recorded, replace(link, layout=SAME))
        layouts = [link.layout] if link.layout else _layouts(subject, tensor, value, first)
        dtypes = [link.dtype]
        if flow.trace.dtypes[link.tensor or tensor].kind == "string":
            dtypes = [TEXT]
        elif not link.dtype and not value.is_floating_point() and not value.is_complex():
            dtypes += [str(float_dtype(subject.model, torch.float32)).removeprefix("torch."), "bool"]
        for layout, dtype in product(layouts, dtypes):
            settled = replace(link, layout=layout, dtype=dtype)
            is_unusual = layout == TIME_FIRST and not declared.layout
            remark = f"{note} {_TIME_FIRST}".strip() if is_unusual else note
            yield _Form(settled, torch_input(recorded, settled, subject.model), remark)


def _preprocessed(subject: Subject, tensor: str, reached: list[str], ignored: Collection[Stored]) -> list[str]:
    """A mapping that ignores the weights of in-model preprocessing says that the torch model starts after it."""
    flow = subject.flow
    # tf-keras bakes those weights into the graph as constants.
    baked = [weight.read().reshape(-1).tolist() for weight in ignored if 1 < weight.size <= SMALL_CONSTANT]
    ops = (flow.producer[value] for value in reached[1:] if value in flow.producer)
    uses = [op.outputs[0] for op in ops if op.weights or any(constant in baked for constant in op.constants)]
    later = set(flow.downstream(uses, through={weight.path for weight in ignored}))
    return [value for value in reached if value in later and flow.shapes.get(value) == flow.shapes[tensor]]


def _layouts(subject: Subject, tensor: str, value: Tensor, first: list[MappedModule]) -> list[str]:
    """The layouts that need no declaring. `first` holds the layers that the input reaches first."""
    is_convolved = any(unit.channels_first for unit in first)
    layouts = [SAME]
    # With as many steps as channels, only a layer that takes channels first tells that layout from a stray transpose.
    is_square = value.ndim == 3 and value.shape[1] == value.shape[2]
    if value.ndim > 2 and (is_convolved or not first or not is_square):
        layouts.insert(0 if is_convolved else 1, CHANNELS_FIRST)
    kernel_ranks = {target.value.ndim for unit in first for target in unit.targets.values()}
    if value.ndim > 4 or (value.ndim == 4 and (3 in kernel_ranks or not subject.units)):
        layouts.append(CHANNELS_AFTER_TIME)
    if value.ndim in (2, 3) and has_time_axis(subject.model):
        layouts.append(TIME_FIRST)
    graph = subject.flow.trace.graph
    stated = graph.type_of(tensor).shape if graph.nodes else None
    if stated is None or len(stated) != value.ndim:
        stated = (None, *value.shape[1:])
    unit_axes = [axis for axis in range(value.ndim) if stated[axis] == value.shape[axis] == 1]
    return [*layouts, *_unit_axis_layouts(value.ndim, unit_axes)]


def _unit_axis_layouts(rank: int, unit_axes: list[int]) -> Iterator[str]:
    """Patterns that drop axes of size 1, or add one."""
    axes = ["n", *"abdefghijklm"[: rank - 2], "c"] if rank > 1 else ["n"] * rank
    for dropped in dict.fromkeys([*((axis,) for axis in reversed(unit_axes)), tuple(unit_axes)]):
        before = " ".join("1" if at in dropped else axis for at, axis in enumerate(axes))
        kept = [axis for at, axis in enumerate(axes) if at not in dropped]
        if dropped and len(kept) > 2:
            yield f"{before} -> {' '.join([kept[0], kept[-1], *kept[1:-1]])}"
        if dropped:
            yield f"{before} -> {' '.join(kept)}"
    if not 0 < rank < 5:
        return
    grown = [[axes[0], "1", *axes[1:]], [*axes, "1"]]
    if rank == 3:  # a sequence as an image of one row or one column
        grown += [["n", "c", "1", "a"], ["n", "c", "a", "1"]]
    yield from dict.fromkeys(f"{' '.join(axes)} -> {' '.join(after)}" for after in grown)
