"""Find the ops that choose by their data, and keep count of the sides that were taken."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Literal

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.frontends.trace import Choice
from tf2torch.graph import Function, Graph, Node, node_name, op_table

Test = Literal["clip", "clipped", "above", "below", "equal", "buckets"]
_LARGEST_EPSILON = 0.01


@dataclass(frozen=True, eq=False)
class Site:
    """One limit of one op. A `clipped` site shows only the result of its clip, as a fused activation does."""

    op: str  # inside a loop or a branch, it starts with the name of that op
    node: Node
    function: str | None  # the body that holds the node
    test: Test
    data: str
    limit: str | tuple[float, ...]  # a tensor, or the values themselves
    limit_is_data: bool = False
    bounds: tuple[float, float] = (-inf, inf)  # of the data, as far as the graph tells

    @property
    def key(self) -> tuple[str, int | tuple[float, ...]]:
        """The same for every size of input, although TensorFlow names the bodies anew."""
        return self.op, self.node.inputs.index(self.limit) if isinstance(self.limit, str) else self.limit

    @property
    def operands(self) -> list[str]:
        return [self.data, self.limit] if isinstance(self.limit, str) else [self.data]


def data_nodes(graph: Graph, inputs: Iterable[str]) -> set[str]:
    return graph.downstream(map(node_name, inputs))


def find_sites(graph: Graph, inputs: Iterable[str]) -> list[Site]:
    """The choices that depend on the values of these tensors, also inside loops and branches."""
    sites: list[Site] = []
    visited: set[str] = set()

    def visit(body: Graph, function: str | None, prefix: str, data: set[str]) -> None:
        for node in body.nodes.values():
            if node.name not in data:
                continue
            is_data = [node_name(tensor) in data for tensor in node.inputs]
            for test, tensor, limit in _tests(node, is_data):
                limit_is_data = isinstance(limit, str) and node_name(limit) in data
                bounds = (-inf, inf) if test == "clipped" else _bounds(body, tensor)
                sites.append(Site(prefix + node.name, node, function, test, tensor, limit, limit_is_data, bounds))
            for name, skipped in _bodies(node):
                if name in graph.functions and name not in visited:
                    visited.add(name)
                    inner = graph.functions[name]
                    inner_data = _data_in_body(inner, is_data[skipped:], node.kind in op_table.WHILE)
                    visit(inner, name, f"{prefix}{node.name}/", inner_data)

    visit(graph, None, "", data_nodes(graph, inputs))
    return sites


def _bodies(node: Node) -> Iterator[tuple[str, int]]:
    """The functions that it may run, each with the number of inputs before its arguments. A loop's test is none."""
    yield node.kind, 0
    for attribute, skipped in op_table.BODIES.items():
        if attribute in node.attrs and attribute != "cond":
            for name in replace(node, attrs={attribute: node.attrs[attribute]}).callees():
                yield name, skipped


def _data_in_body(body: Function, is_data: list[bool], is_loop: bool) -> set[str]:
    arguments = {tensor for tensor, fed in zip(body.inputs.values(), is_data, strict=False) if fed}
    while True:
        data = data_nodes(body, arguments)
        carried = zip(body.inputs.values(), body.outputs.values(), strict=False)
        reached = {argument for argument, result in carried if node_name(result) in data}
        if not is_loop or reached <= arguments:
            return data
        arguments |= reached


def _tests(node: Node, is_data: list[bool]) -> Iterator[tuple[Test, str, str | tuple[float, ...]]]:
    kind, inputs = node.kind, node.inputs
    for limit in op_table.FIXED_LIMITS.get(node.attrs.get("fused_activation_function", ""), ()):
        yield "clipped", f"{node.name}:0", (limit,)
    if kind in op_table.FIXED_LIMITS:
        for limit in op_table.FIXED_LIMITS[kind]:
            yield "clip", inputs[0], (limit,)
    elif kind in op_table.BUCKETS and node.attrs.get("boundaries"):
        yield "buckets", inputs[0], tuple(node.attrs["boundaries"])
    elif kind in op_table.SEARCHES_SORTED and not is_data[0]:
        yield "buckets", inputs[1], inputs[0]
    elif kind in op_table.SIGN or (kind == "Cast" and node.attrs["DstT"].kind == "bool"):
        yield "equal", inputs[0], (0.0,)
    elif kind in op_table.CLIPS or kind in op_table.TESTS_EQUALITY:
        data = is_data.index(True)
        for position, tensor in enumerate(inputs):
            if position != data:
                yield "clip" if kind in op_table.CLIPS else "equal", inputs[data], tensor
    elif kind in op_table.SPLITS_ABOVE or kind in op_table.SPLITS_BELOW:
        if is_data[0]:
            yield "above" if kind in op_table.SPLITS_ABOVE else "below", inputs[0], inputs[1]
        else:
            yield "below" if kind in op_table.SPLITS_ABOVE else "above", inputs[1], inputs[0]


def _bounds(graph: Graph, tensor: str) -> tuple[float, float]:
    node = graph.producer(tensor)
    while node.kind in op_table.KEEPS_RANGE and node.kind != "IdentityN" and node.inputs:
        node = graph.producer(node.inputs[0])
    if node.kind == "Sub" and _is_variance(graph, node):
        return 0.0, inf
    limit = graph.constant(node.inputs[1]) if node.kind in op_table.CLIPS and len(node.inputs) == 2 else None
    if limit is not None and limit.size:
        side = max if node.kind.lower() == "maximum" else min
        low, high = _bounds(graph, node.inputs[0])
        return side(low, float(limit.min())), side(high, float(limit.max()))
    return op_table.RANGES.get(node.attrs.get("fused_activation_function", node.kind), (-inf, inf))


def _is_variance(graph: Graph, difference: Node) -> bool:
    """The mean of the squares, less the square of the mean. Keras clips it at 0 only against rounding."""
    terms = [graph.source_of(tensor) for tensor in difference.inputs]
    if [term.kind for term in terms] != ["Mean", "Square"]:
        return False
    return [graph.source_of(term.inputs[0]).kind for term in terms] == ["Square", "Mean"]


def zeros_reach_a_pole(graph: Graph, inputs: Iterable[str]) -> bool:
    """Whether zeros in the input may get to a division or a logarithm, shifted by no more than an epsilon."""

    def shifts(node: Node) -> bool:
        others = (graph.constant(tensor) for tensor in node.inputs if node_name(tensor) not in data)
        return any(value is None or value.size != 1 or abs(value.item()) > _LARGEST_EPSILON for value in others)

    data = data_nodes(graph, inputs)
    nodes = [node for node in graph.nodes.values() if node.name in data]
    unshifted = data - graph.downstream(node.name for node in nodes if node.kind in op_table.SHIFTS and shifts(node))
    poles = (node for node in nodes if node.kind in op_table.POLES)
    return any(node_name(node.inputs[op_table.POLES[node.kind]]) in unshifted for node in poles)


def before_clips(graph: Graph, tensor: str) -> str:
    """The tensor whose values these are, as long as they lie within the limits."""
    node = graph.producer(tensor)
    while node.kind in op_table.CLIPS or node.kind in op_table.FIXED_LIMITS:
        tensor = node.inputs[0]
        node = graph.producer(tensor)
    return tensor


@dataclass
class Tally:
    """What was seen at one site."""

    op: str
    description: str
    limits: tuple[float, ...]  # none if they are data
    sides: dict[str, bool] = field(default_factory=dict)  # whether each was taken


class Coverage:
    def __init__(self) -> None:
        self.tallies: dict[object, Tally] = {}

    def see(self, site: Site, operands: Sequence[Array]) -> None:
        data = np.asarray(operands[0])
        limit = np.asarray(operands[1] if isinstance(site.limit, str) else site.limit)
        if data.dtype.kind == "f" and not isinstance(site.limit, str):
            limit = limit.astype(data.dtype)
        if data.dtype.kind in "fiu" and data.size and limit.size and not _only_indexes(site, data, limit):
            self._add(site.key, _tally(site, data, limit))

    def _add(self, key: object, new: Tally) -> None:
        known = self.tallies.setdefault(key, replace(new, sides=dict(new.sides)))
        # A limit that is made from a size may change, and with it the words for its sides.
        for side, was_taken in zip(list(known.sides), new.sides.values(), strict=False):
            known.sides[side] |= was_taken

    def update(self, other: Coverage) -> None:
        for key, tally in other.tallies.items():
            self._add(key, tally)

    def would_gain_from(self, other: Coverage) -> bool:
        for key, tally in other.tallies.items():
            if key not in self.tallies:
                return True
            if any(new > old for old, new in zip(self.tallies[key].sides.values(), tally.sides.values(), strict=False)):
                return True
        return False

    @property
    def is_complete(self) -> bool:
        return all(all(tally.sides.values()) for tally in self.tallies.values())

    def choices(self) -> list[Choice]:
        found = []
        for tally in self.tallies.values():
            if len(tally.sides) > 1:  # with one side that can be reached, there is nothing to choose
                taken = [side for side, was_taken in tally.sides.items() if was_taken]
                found.append(Choice(tally.op, tally.description, taken, [s for s in tally.sides if s not in taken]))
        return found


def _only_indexes(site: Site, data: Array, limit: Array) -> bool:
    """Such as the wrapping of negative ids, and the count of a loop's steps."""
    if data.dtype.kind == "f":
        return False
    return not data.ndim or (site.test in ("clip", "below") and not site.limit_is_data and not limit.any())


def _tally(site: Site, data: Array, limit: Array) -> Tally:
    limits = () if site.limit_is_data else tuple(map(float, np.unique(limit)))
    if site.test == "buckets":
        filled = np.bincount(np.searchsorted(limits, data.reshape(-1), "right"), minlength=len(limits) + 1)
        names = [f"below {limits[0]:g}", *(f"from {edge:g}" for edge in limits)]
        return Tally(site.op, "the bucket edges", limits, dict(zip(names, map(bool, filled), strict=False)))
    name = f"{limits[0]:g}" if len(limits) == 1 else "the limit" if limits else "the other value"
    description = f"the limit {name}" if len(limits) == 1 else "the limits" if limits else "a comparison of two values"
    if site.test == "equal":
        equal = data == limit
        sides = {f"equal to {name}": bool(equal.any()), f"other than {name}": not equal.all()}
        return Tally(site.op, f"the test for {name}" if len(limits) == 1 else description, limits, sides)
    ties_go_down, ties_go_up = site.test == "above", site.test == "below"
    if site.test == "clipped":
        ties_go_down, ties_go_up = limits[0] <= 0, limits[0] > 0
    low, high = site.bounds
    sides = {}
    if not limits or low < limits[-1] or (ties_go_down and low == limits[-1]):
        sides[f"below {name}"] = bool((data <= limit if ties_go_down else data < limit).any())
    if not limits or high > limits[0] or (ties_go_up and high == limits[0]):
        sides[f"above {name}"] = bool((data >= limit if ties_go_up else data > limit).any())
    return Tally(site.op, description, limits, sides)
