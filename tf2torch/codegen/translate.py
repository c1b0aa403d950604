"""Have the converters write a layer graph's code, in the layouts that need the fewest permutes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.codegen import converters
from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.text import features
from tf2torch.codegen.frames import with_whiles
from tf2torch.codegen.syntax import call, names_in
from tf2torch.codegen.translation import Translation, needed
from tf2torch.codegen.values import Order, Value, channels_first_order
from tf2torch.common.text import some
from tf2torch.graph import Graph

_MAX_TRIALS = 8


def translate(graph: Graph, checkpoint: Checkpoint) -> Translation:
    converters.register_all()
    graph = with_whiles(graph)
    orders: dict[str, Order] = {}
    general = _held_twice(best := _translate(graph, checkpoint, orders, ()))
    if general:
        best = _translate(graph, checkpoint, orders, general)
    numeric = {name: tensor for name, tensor in graph.inputs.items() if graph.type_of(tensor).dtype != "string"}
    ranks = {name: len(graph.type_of(tensor).shape or ()) for name, tensor in numeric.items()}
    candidates = [{name: channels_first_order(rank)} for name, rank in ranks.items() if rank > 2]
    if len(candidates) > 1:  # inputs that are joined gain only if they all change
        candidates.insert(0, {name: order for one in candidates for name, order in one.items()})
    candidates += [{name: (0, 1, rank - 1, *range(2, rank - 1))} for name, rank in ranks.items() if rank > 3]  # frames
    for changed in candidates[:_MAX_TRIALS]:
        if _permutes(best) and not best.translation.problems:
            trial = _translate(graph, checkpoint, orders | changed, general)
            if _permutes(trial) < _permutes(best) and not trial.translation.problems:
                best, orders = trial, orders | changed
    translation = best.translation
    if copied := [tensor.path for tensor in _held_twice(best)]:
        translation.left_out["Several layers hold a copy of the same weight, and the copies train apart"] = copied
    translation.notes += [f"{text}: {some(names)}." for text, names in translation.left_out.items()]
    return translation


def _translate(
    graph: Graph, checkpoint: Checkpoint, orders: Mapping[str, Order], general: Collection[Tensor]
) -> Builder:
    builder = Builder(graph, checkpoint, general)
    translation = builder.translation
    for name, tensor in graph.inputs.items():
        translation.inputs[name] = Value(builder.variable(), *graph.type_of(tensor), orders.get(name, ()))
    results = builder.run(graph, list(translation.inputs.values()))
    for (name, tensor), term in zip(graph.outputs.items(), results, strict=True):
        builder.node = graph.producer(tensor)
        if term.dtype == "string":
            strings = call("tf2torch.nn.as_strings", features(builder, term))
            translation.outputs[name] = builder.let(strings, term)
            continue
        value = builder.value(term)
        is_usual = not value.permuted or value.permuted == channels_first_order(value.rank)
        translation.outputs[name] = value if is_usual else builder.plain(value)
    wanted = [name for value in translation.outputs.values() for name in names_in(value.code)]
    translation.steps = needed(translation.steps, wanted)
    read, random = set(), set(builder.random)
    for step in translation.steps:
        read.update(step.variables)
        random.update(step.results if random.intersection(step.variables) else ())
    translation.problems = list(dict.fromkeys(problem for name, problem in builder.failures.items() if name in read))
    translation.random_outputs = [
        name for name, x in translation.outputs.items() if random.intersection(names_in(x.code))
    ]
    return builder


def _permutes(builder: Builder) -> int:
    return sum(name in builder.translation.permutes for step in builder.translation.steps for name in step.results)


def _held_twice(builder: Builder) -> list[Tensor]:
    used = {name for step in builder.translation.steps for name in step.members}
    return [tensor for tensor, members in builder.copies.items() if sum(m.code.id in used for m in members) > 1]
