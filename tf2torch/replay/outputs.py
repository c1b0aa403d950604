"""Pair the torch model's outputs with TensorFlow's, by the conventions, where the mapping declares nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product

from torch import Tensor, nn

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.plan.interface import CHANNELS_AFTER_TIME, CHANNELS_FIRST, SAME, TIME_FIRST, WHOLE, Link
from tf2torch.recipes.registry import traits_of
from tf2torch.replay.flow import Flow
from tf2torch.replay.links import arranged, converted, expected_output, finished_output, without_unit_axes
from tf2torch.replay.measure import UNRELATED, relative_error, tensors_in
from tf2torch.replay.patched_run import PatchedRun
from tf2torch.replay.units import MappedModule, pick

_FINAL_ACTIVATIONS = {"softmax": "softmax", "sigmoid": "sigmoid", "logistic": "sigmoid"}  # by op, in lower case
_REORDERED = "Outputs were compared in the channel order and selection that the mapping gives them."
_CLOSE = 1e-3


@dataclass(frozen=True, eq=False)
class OutputPair:
    source: str  # TensorFlow's name for the output
    value: str  # its tensor in the trace
    name: str = ""  # its place in what the torch model returns
    expected: Tensor | None = None  # in torch's arrangement; None if torch has no such output
    error: float = math.inf
    finish: Callable[[Tensor], Tensor] = Tensor.detach  # applied to torch's output before comparing
    note: str = ""
    link: Link | None = None  # with nothing left open
    condition: str = ""


def has_time_axis(model: nn.Module) -> bool:
    """Whether the model has layers that torch runs time first by default."""
    sequential = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
    return any(isinstance(module, sequential) or traits_of(module).is_recurrent for module in model.modules())


def _runs_time_first(model: nn.Module) -> bool:
    """Whether a sequence comes out of some layer with time first. The steps of a cell are stacked so by default."""
    return any(isinstance(m, nn.RNNCellBase) or not getattr(m, "batch_first", True) for m in model.modules())


def _returns_channels_first(run: PatchedRun) -> bool:
    """Whether the shape of some output shows that."""
    flow, ours = run.subject.flow, {tuple(tensor.shape) for _, tensor in tensors_in(run.output)}
    shapes = (tuple(flow.shapes[value]) for value in flow.trace.graph.outputs.values())
    return any(s not in ours and (s[0], s[-1], *s[1:-1]) in ours for s in shapes if len(s) > 2)


def _other_probes_tell_the_axes(flow: Flow, value: str) -> bool:
    """A free axis may be as long as the channels by chance. The judge then sees the layout at the other sizes."""
    names = [name for name, tensor in flow.trace.graph.outputs.items() if tensor == value]
    probes = (probe for probe in flow.trace.probes if not probe.only_warns)
    shapes = (probe.calls[0].outputs[name].shape for probe in probes for name in names)
    return any(len(set(shape[1:])) > 1 for shape in shapes)


def pair_outputs(run: PatchedRun) -> list[OutputPair]:
    """One for each of TensorFlow's outputs, in their order, but none for those that are declared absent."""
    graph, ours = run.subject.flow.trace.graph, dict(tensors_in(run.output))
    links = dict.fromkeys(graph.outputs, Link()) | dict(run.feed.interface.outputs)
    links = {name: link for name, link in links.items() if not link.absent}
    reserved = {name: place for name, link in links.items() if (place := _place(run, name, link, ours)) is not None}
    unclaimed = [place for place in ours if place not in reserved.values()]
    options = {
        name: list(_options(run, name, link, {p: ours[p] for p in ([reserved[name]] if name in reserved else ours)}))
        for name, link in links.items()
    }
    pairs: dict[str, OutputPair] = {}
    # The closest pairs are settled first, so that a wrong output cannot take a right one's partner.
    for name in sorted(options, key=lambda name: min((pair.error for pair in options[name]), default=0)):
        taken = {pair.name for pair in pairs.values()}
        free = [pair for pair in options[name] if name in reserved or pair.name in set(unclaimed) - taken]
        close = [pair for pair in options[name] if pair.error < _CLOSE]
        if candidates := [pair for pair in close if pair in free] or free or close:
            pairs[name] = min(candidates, key=_rank)

    # If both models have as many outputs left, those were meant to agree, whatever their shapes.
    taken = {pair.name for pair in pairs.values()}
    left = [name for name in links if name not in pairs and name not in reserved]
    free_places = [place for place in unclaimed if place not in taken]
    if len(left) == len(free_places):
        reserved |= dict(zip(left, free_places, strict=True))
    else:  # so were two of one size, or an output with stray axes would only go unchecked
        for name, place in product(left, free_places):
            size = math.prod(run.subject.flow.shapes[_tensors(run, name, links[name])[0]])
            if size == ours[place].numel() and name not in reserved and place not in reserved.values():
                reserved[name] = place
    for name, link in links.items():
        if name in pairs:
            continue
        value = _tensors(run, name, link)[0]
        if name not in reserved:
            pairs[name] = OutputPair(name, link.tensor or graph.outputs[name])
            continue
        actual, rank = ours[reserved[name]], len(run.subject.flow.shapes[value])
        layout = link.layout or (CHANNELS_FIRST if actual.ndim == rank == 4 else SAME)
        pairs[name] = _pair(run, name, value, replace(link, layout=layout), reserved[name], actual)
    return [pairs[name] for name in links]


def _rank(pair: OutputPair) -> float:
    """Of options that are all right, or all far off, the first is the most usual."""
    return 0 if pair.error < _CLOSE**2 else min(pair.error, UNRELATED)


def _place(run: PatchedRun, name: str, link: Link, ours: dict[str, Tensor]) -> str | None:
    """Torch's output, where a declaration or a shared name settles it."""
    if link.to is None:
        return name if name in ours else None
    place = "" if link.to == WHOLE else link.to
    if place in ours:
        return place
    if run.is_complete and link.where:
        returned = some(f"`{place or WHOLE}`" for place in ours) or "no tensor"
        raise Tf2TorchError(f"{link.where}: the torch model has no output `{link.to}`. It returns {returned}.")
    return None


def order_condition(run: PatchedRun, pairs: list[OutputPair]) -> str:
    """Says so if only their values tell that two outputs come in another order than TensorFlow's."""
    ours, declared = dict(tensors_in(run.output)), run.feed.interface.outputs
    places = list(ours)
    by_value = [
        pair for pair in pairs if pair.link and pair.name != pair.source and not declared.get(pair.source, Link()).to
    ]
    for first, second in combinations(by_value, 2):
        is_alike = ours[first.name].shape == ours[second.name].shape
        if is_alike and places.index(first.name) > places.index(second.name):
            order = ", ".join(pair.source for pair in sorted(by_value, key=lambda pair: places.index(pair.name)))
            return f"the outputs are read in the order {order}, which is not TensorFlow's"
    return ""


def _options(run: PatchedRun, name: str, declared: Link, ours: dict[str, Tensor]) -> Iterator[OutputPair]:
    flow = run.subject.flow
    for value in _tensors(run, name, declared):
        recorded, before = flow.value(value), frozenset().union(*flow.weights_before([value]))
        last = [unit for unit in run.subject.units if unit.paths & before]
        forms = [(declared, "")]
        if declared.channels is None:
            for channels in (unit.parts[0].channels for unit in last if unit.parts and len(unit.parts) == 1):
                if (picked := pick(recorded, channels)) is not None and not picked.equal(recorded):
                    forms.insert(0, (replace(declared, channels=tuple(channels)), _REORDERED))
        kind = flow.producer[value].kind if value in flow.producer else ""
        for (place, actual), (link, note) in product(ours.items(), forms):
            endings = [(link, note)]
            if place.endswith("logits") and kind.lower() in _FINAL_ACTIVATIONS and not (link.omits or link.adds):
                applied = f"{note} torch returns logits, so TensorFlow's {kind} was applied to them.".strip()
                endings.insert(0, (replace(link, omits=_FINAL_ACTIVATIONS[kind.lower()]), applied))
            for layout, condition in _layouts(run, value, link, actual, last):
                for ending, remark in endings:
                    pair = _pair(run, name, value, replace(ending, layout=layout), place, actual)
                    yield replace(pair, note=remark, condition=condition and f"the output {name} {condition}")


def _pair(run: PatchedRun, name: str, value: str, link: Link, place: str, actual: Tensor) -> OutputPair:
    flow = run.subject.flow
    is_inner = value != flow.trace.graph.outputs.get(name)
    link, recorded = replace(link, to=place or WHOLE, tensor=value if is_inner else None), flow.value(value)
    expected = expected_output(recorded, link, actual.shape)
    finish = partial(finished_output, recorded, link) if link.omits else Tensor.detach
    return OutputPair(name, value, place, expected, relative_error(finish(actual), expected), finish, link=link)


def _tensors(run: PatchedRun, name: str, link: Link) -> list[str]:
    """Where the torch model may end: at the output, or before a head whose weights the mapping ignores."""
    flow, ignored = run.subject.flow, run.feed.ignored
    if link.tensor:
        return [link.tensor]
    output = flow.trace.graph.outputs[name]
    entries = [output]
    while behind := [value for value in entries if _is_in_head(flow, value, ignored)]:
        earlier = [earlier for value in behind for earlier in flow.producer[value].inputs]
        entries = list(dict.fromkeys([*(value for value in entries if value not in behind), *earlier]))
    if entries == [output]:
        return entries
    return [*last_of_each_shape(flow, entries), output]  # the head may start with pooling or flattening


def last_of_each_shape(flow: Flow, values: list[str]) -> list[str]:
    """Of these values and those before them, back to the last layers. An earlier one may lack an activation."""
    by_shape: dict[tuple[int, ...], str] = {}
    for value in flow.upstream(values):
        if value in flow.shapes and value in flow.producer:
            by_shape.setdefault(flow.shapes[value], value)
    return list(by_shape.values())


def _is_in_head(flow: Flow, value: str, ignored: frozenset[str]) -> bool:
    before = flow.weights_before([value])
    return bool(before) and all(paths <= ignored for paths in before)


def _layouts(
    run: PatchedRun, value: str, link: Link, actual: Tensor, last: list[MappedModule]
) -> Iterator[tuple[str, str]]:
    """The layouts that give torch's shape and need no declaring, each with any condition that it makes."""
    flow = run.subject.flow
    recorded = converted(flow.value(value), replace(link, layout=SAME))
    if link.layout:
        if expected_output(flow.value(value), link, actual.shape).shape == actual.shape:
            yield link.layout, ""
        return
    rank, fed = recorded.ndim, {given.layout for given in run.feed.interface.inputs.values()}
    is_reshaped = any(op.kind.lower() == "reshape" for op in flow.ops_before([value]))
    is_convolved = any(unit.channels_first for unit in last) and not is_reshaped
    # For each layout, whether the model gives a reason for it.
    reasons = {SAME: True}
    if rank > 2:
        is_fed_so = CHANNELS_FIRST in fed and (rank > 3 or not last)
        reasons[CHANNELS_FIRST] = is_convolved or is_fed_so or _returns_channels_first(run)
        if not reasons[CHANNELS_FIRST] and recorded.movedim(-1, 1).shape == recorded.shape:
            reasons[CHANNELS_FIRST] = _other_probes_tell_the_axes(flow, value)
    if rank > 4 or (rank == 4 and CHANNELS_AFTER_TIME in fed):
        reasons[CHANNELS_AFTER_TIME] = CHANNELS_AFTER_TIME in fed
    if (rank > 2 and _runs_time_first(run.subject.model)) or (rank > 1 and TIME_FIRST in fed):
        reasons[TIME_FIRST] = TIME_FIRST in fed
    shapes = {layout: arranged(recorded, layout).shape for layout in reasons}
    fitting = [layout for layout in reasons if without_unit_axes(shapes[layout]) == without_unit_axes(actual.shape)]
    if SAME in fitting:  # the shape does not tell another layout from a stray transpose
        fitting = [layout for layout in fitting if reasons[layout]]
    fitting.sort(key=lambda layout: (shapes[layout] != actual.shape, layout == SAME))
    for layout in fitting:
        rivals = [other for other in fitting if other != SAME and other in fed and shapes[other] == actual.shape]
        readings = (arranged(recorded, rival).flatten() for rival in rivals)
        is_in_doubt = layout == SAME and not all(reading.equal(recorded.flatten()) for reading in readings)
        yield layout, "is read with TensorFlow's axes, unlike the input" if is_in_doubt else ""
