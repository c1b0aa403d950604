"""What the graph tells of the values that each input takes, and random values to fit."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

import numpy as np

from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.frontends.probes.choices import Site, before_clips, find_sites
from tf2torch.frontends.probes.tokens import Tokens, tokens_of
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.op_table import BACK_EDGE, GATHER, MOVES_VALUES, ONE_HOT, RECURRENT, WHILE, Ops
from tf2torch.importers.tensorflow.program import Grid, Input

_TINY_TABLE = 4  # segment ids, where 0 is no padding
_INDEX_ARITHMETIC = Ops("Add Select Maximum Minimum Mul ADD SELECT(_V2)? MAXIMUM MINIMUM MUL")


@dataclass(eq=False)
class Domain:
    name: str
    tensor: str
    dtype: np.dtype[np.generic]
    shape: Shape  # in the first probe
    kind: Literal["flag", "mask", "ids", "bytes", "integers", "floats", "tokens"]
    rows: int = 0  # of the table that its ids index
    padding: float | None = None  # the value that marks a step as padded
    # Of floats, for all values or for each channel.
    mean: Array = field(default_factory=lambda: np.zeros(1))
    spread: Array = field(default_factory=lambda: np.ones(1))
    is_bounded: bool = False  # only values between 0 and 1 are known to work
    grid: Grid | None = None  # the only floats that a quantised input can hold
    tokens: Tokens | None = None  # of text, or of integers that a table looks up

    def draw(self, rng: np.random.Generator, shape: Shape) -> Array:
        values: Array
        if self.tokens:
            values = np.array(self.tokens.draw(rng, prod(shape)), object).reshape(shape)
        elif self.kind == "flag":
            values = np.zeros(shape)
        elif self.kind == "mask":
            values = _mask(shape)
        elif self.kind == "ids":
            values = self.without_padding(rng.integers(0 if self.rows <= _TINY_TABLE else 1, self.rows, shape))
            if self.padding is not None:
                values = np.where(_mask(shape), values, self.padding)
        elif self.kind == "bytes":
            values = rng.integers(np.iinfo(self.dtype.name).min, np.iinfo(self.dtype.name).max + 1, shape)
        elif self.kind == "integers":
            values = rng.integers(1, 3, shape)
        elif self.grid:
            limits = np.iinfo(self.grid.dtype)
            values = self.grid.decode(rng.integers(limits.min, limits.max + 1, shape))
        elif self.is_bounded:
            values = rng.uniform(0.05, 0.95, shape)
        else:
            values = by_channel(self.mean, shape) + by_channel(self.spread, shape) * rng.normal(size=shape)
        return np.asarray(values).astype(self.dtype)

    def without_padding(self, ids: Array) -> Array:
        return np.where(ids == self.padding, (ids + 1) % self.rows, ids)


def by_channel(values: Array, shape: Shape) -> Array:
    """The values if there is one for each channel, and else their mean."""
    return values if shape[-1:] == values.shape else np.asarray(values.mean())


def domains_of(graph: Graph, inputs: list[Input]) -> list[Domain]:
    sites, domains = find_sites(graph, graph.inputs.values()), []
    for wanted in inputs:
        tensor, dtype = graph.inputs[wanted.name], DTYPES[wanted.dtype]
        domain = Domain(wanted.name, tensor, dtype.numpy, tuple(size or 0 for size in wanted.shape or ()), "floats")
        domain.grid = wanted.grid
        if dtype.kind in ("string", "int", "float") and (tokens := tokens_of(graph, tensor, dtype.kind == "string")):
            domains.append(replace(domain, kind="tokens", tokens=tokens))
            continue
        rows = _rows_reached(graph, tensor, dtype.kind == "int")
        if dtype.kind == "bool" and not domain.shape:
            domain.kind = "flag"
        elif dtype.kind == "bool" or (rows is None and re.search(r"mask(?!ed)", wanted.name.lower())):
            domain.kind = "mask"
        elif rows:
            domain.kind = "ids"
            domain.rows = min(rows, np.iinfo(dtype.name).max + 1) if dtype.kind == "int" else rows
        elif dtype.kind == "int":
            domain.kind = "bytes" if dtype.itemsize == 1 else "integers"
        if len(domain.shape) >= 2:
            domain.padding = 0.0 if domain.kind == "mask" else _padding(graph, domain, sites)
        domains.append(domain)
    return domains


def sites_reached(graph: Graph, domain: Domain, sites: list[Site]) -> list[Site]:
    """The choices that see this input's own values."""
    consumers, reached = graph.consumers(), [node_name(domain.tensor)]
    for name in reached:
        reached += {node.name for node, _ in consumers[name] if node.kind in MOVES_VALUES} - set(reached)
    return [site for site in sites if site.function is None and node_name(before_clips(graph, site.data)) in reached]


def has_recurrence(graph: Graph) -> bool:
    return any(node.kind in WHILE or node.kind in BACK_EDGE or node.kind in RECURRENT for node in graph.every_node())


def _padding(graph: Graph, domain: Domain, sites: list[Site]) -> float | None:
    """The least constant that the input is tested for. Any other is a special token."""
    found = []
    for site in sites_reached(graph, domain, sites):
        limit = graph.constant(site.limit) if isinstance(site.limit, str) else np.array(site.limit)
        if limit is None or limit.size != 1 or limit.dtype.kind not in "fiu":
            continue
        if site.test == "equal" or (site.test == "above" and domain.kind == "ids" and not limit.any()):
            found.append(float(limit.item()))
    return min(found, default=None)


def _mask(shape: Shape) -> Array:
    mask = np.ones(shape)
    if len(shape) >= 2 and shape[-1] > 1:
        mask[-1, ..., -max(1, shape[-1] // 4) :] = 0
    return mask


def _rows_reached(graph: Graph, tensor: str, is_integer: bool) -> int | None:
    """The size of the smallest table that this input indexes. Keras takes ids as floats, too."""
    consumers, sizes = graph.consumers(), []
    pending, seen = [(node_name(tensor), is_integer)], set()
    while pending:
        name, is_integer = pending.pop()
        for node, position in consumers[name]:
            if position == _position_of_ids(node):
                sizes.append(_rows(graph, node))
            elif node not in seen and (node.kind in MOVES_VALUES or (is_integer and node.kind in _INDEX_ARITHMETIC)):
                seen.add(node)
                pending.append((node.name, _gives_integers(node, is_integer)))
    return min(filter(None, sizes), default=None)


def _gives_integers(node: Node, takes_integers: bool) -> bool:
    if node.kind == "Cast":
        return bool(node.attrs["DstT"].kind == "int")
    return "int" in node.types[0].dtype if node.kind == "CAST" else takes_integers


def _position_of_ids(node: Node) -> int | None:
    if node.kind in ONE_HOT or node.kind == "EMBEDDING_LOOKUP":
        return 0
    return 1 if node.kind in GATHER else None


def _rows(graph: Graph, lookup: Node) -> int | None:
    def scalar(tensor: str) -> int | None:
        value = graph.constant(tensor)
        return None if value is None else int(value.item())

    if lookup.kind in ONE_HOT:
        return scalar(lookup.inputs[1])
    tensor = lookup.inputs[1 if lookup.kind == "EMBEDDING_LOOKUP" else 0]
    table = graph.source_of(tensor)
    if table.kind == "DEQUANTIZE":
        table = graph.source_of(table.inputs[0])
    axis = scalar(lookup.inputs[2]) if lookup.kind == "GatherV2" else lookup.attrs.get("axis", 0)
    return table.value.shape[axis] if table.value and table.value.shape and axis is not None else None
