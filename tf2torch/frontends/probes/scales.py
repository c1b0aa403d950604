"""Measure how the model scales and shifts its float inputs, to learn which values it expects."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.frontends.probes.choices import data_nodes
from tf2torch.frontends.probes.domains import Domain, by_channel
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.op_table import AFFINE, BATCH_NORM, DIVIDES, MOVES_VALUES, READS_SHAPE

Evaluate = Callable[[Mapping[str, Array], list[str]], list[Array]]  # from feeds by tensor, and the tensors wanted
_STEP = 65536.0  # large enough to show beside any mean
_MOST_CHANNELS = 512
_NEAR = 4  # a scale within this factor of ours is left as it is


class Line(NamedTuple):
    """Some values of a tensor are `slope * x + offset`, where x is one channel of an input."""

    domain: Domain
    channel: int
    slope: float
    offset: float

    def input_for(self, value: float) -> float:
        return (value - self.offset) / self.slope


def channels_of(domain: Domain) -> int:
    return domain.shape[-1] if len(domain.shape) >= 2 and domain.shape[-1] <= _MOST_CHANNELS else 1


def measure_lines(
    graph: Graph, domains: list[Domain], feeds: Mapping[str, Array], run: Evaluate
) -> dict[str, list[Line]]:
    """For each tensor at which the scaling of inputs ends, how it follows from them."""
    floats = [domain for domain in domains if domain.kind == "floats" and domain.shape and not domain.grid]
    ends = _ends_of_scaling(graph, floats)
    if not ends:
        return {}
    # Each channel is fed its own number, which tells where it went through any slices and joins.
    channels = [(domain, channel) for domain in floats for channel in range(channels_of(domain))]
    numbers = {
        domain: np.array([at + 1 for at, (owner, _) in enumerate(channels) if owner is domain]) for domain in floats
    }

    def results(value_of: Callable[[Domain], Array | float]) -> list[Array]:
        filled = {d.tensor: np.broadcast_to(value_of(d), d.shape).astype(d.dtype) for d in floats}
        return [np.asarray(result, np.float64).reshape(-1) for result in run({**feeds, **filled}, ends)]

    lines: dict[str, list[Line]] = {}
    with np.errstate(all="ignore"):
        measured = results(lambda _: 0), results(lambda _: _STEP), results(lambda domain: _STEP * numbers[domain])
        for tensor, offsets, stepped, numbered in zip(ends, *measured, strict=True):
            sources, places = np.unique(np.rint((numbered - offsets) / (stepped - offsets)), return_index=True)
            lines[tensor] = [
                Line(*channels[int(source) - 1], (stepped[at] - offsets[at]) / _STEP, offsets[at])
                for source, at in zip(sources, places, strict=True)
                if 1 <= source <= len(channels)
            ]
    return lines


def _ends_of_scaling(graph: Graph, floats: list[Domain]) -> list[str]:
    data = data_nodes(graph, graph.inputs.values())
    is_scaled = {node_name(domain.tensor): False for domain in floats}  # has the nodes that only move and scale
    ends = []
    for node in graph.nodes.values():
        operands = [tensor for tensor in node.inputs if node_name(tensor) in data]
        scaled = [tensor for tensor in operands if is_scaled.get(node_name(tensor))]
        follows = bool(operands) and all(node_name(tensor) in is_scaled for tensor in operands)
        if follows and _only_moves(node):
            is_scaled[node.name] = bool(scaled)
        elif follows and _only_scales(node, operands):
            is_scaled[node.name] = True
        elif node.kind not in READS_SHAPE:
            ends += scaled
    return list(dict.fromkeys(ends))


def _only_moves(node: Node) -> bool:
    if node.kind == "Cast":
        return bool(node.attrs["DstT"].kind == "float")
    return node.kind in MOVES_VALUES and node.kind not in ("Unique", "CAST")


def _only_scales(node: Node, operands: list[str]) -> bool:
    if node.kind not in AFFINE or len(operands) > 1 or node.attrs.get("is_training"):
        return False
    if node.attrs.get("fused_activation_function", "NONE") != "NONE":
        return False
    return node.kind not in DIVIDES or operands[0] == node.inputs[0]


def fit_to_normalisation(lines: Mapping[str, list[Line]]) -> None:
    """Set each input's mean and spread so that it is standard normal once the model has scaled it."""
    last = {(line.domain, line.channel): line for found in lines.values() for line in found}
    for domain in dict.fromkeys(domain for domain, _ in last):
        mean, spread = np.zeros(channels_of(domain)), np.ones(channels_of(domain))
        for line in last.values():
            if line.domain is domain:
                mean[line.channel], spread[line.channel] = line.input_for(0), 1 / abs(line.slope)
        if np.allclose(mean, 1) and (spread < 1.1e-4).all():  # (1 - mask) * -10000
            domain.kind, domain.padding = "mask", 0.0
        elif not mean.any() and np.allclose(spread, 255, rtol=0.01):
            domain.mean, domain.spread = np.array([128.0]), np.array([64.0])  # pixels
        elif (np.abs(np.log(spread)) > np.log(_NEAR)).any() or (np.abs(mean) > _NEAR * spread).any():
            domain.mean, domain.spread = mean, spread


def fit_to_batch_norm(graph: Graph, domains: list[Domain], feeds: Mapping[str, Array], run: Evaluate) -> None:
    """The statistics of the first batch norm tell the scale of the data that the model was trained on."""
    floats = [domain for domain in domains if domain.kind == "floats" and domain.shape and not domain.grid]
    found = _first_batch_norm(graph, floats[0]) if len(floats) == 1 else None
    if found is None:
        return
    domain, (tensor, *statistics) = floats[0], found
    means, variances = (np.asarray(values, np.float64).reshape(-1) for values in run(feeds, statistics))
    noise = np.random.default_rng(0).normal(size=domain.shape)

    def reaching(values: Array | float) -> Array:
        """What reaches the batch norm, with a column for each channel. The values count in the input's spreads."""
        fed = by_channel(domain.mean, domain.shape) + by_channel(domain.spread, domain.shape) * values
        result = run({**feeds, domain.tensor: np.broadcast_to(fed, domain.shape).astype(domain.dtype)}, [tensor])[0]
        channels_last = result if result.shape[-1] == variances.size else np.moveaxis(result, 1, -1)
        return channels_last.reshape(-1, channels_last.shape[-1]).astype(np.float64)

    def shortfall(scale: float) -> float:
        """How many times wider the data was than noise of this scale."""
        return float(np.sqrt(variances.sum() / np.square(reaching(scale * noise) - level).mean(0).sum()))

    level = reaching(0)
    if level.shape[1] != variances.size or means.size != variances.size:
        return
    with np.errstate(all="ignore"):
        scale = shortfall(1)
        # Behind a saturating layer, the statistics say nothing of the input, and rescaling does not close the gap.
        if not 0 < scale < np.inf or 1 / _NEAR < scale < _NEAR or not 0.5 < shortfall(scale) < 2:
            return
        slope = reaching(scale).mean(0) - level.mean(0)
        shift = np.clip(np.nan_to_num(slope @ (means - level.mean(0)) / (slope @ slope)), -_NEAR, _NEAR)
    domain.mean, domain.spread = domain.mean + shift * scale * domain.spread, scale * domain.spread


def _first_batch_norm(graph: Graph, domain: Domain) -> tuple[str, str, str] | None:
    """The tensors that hold its input, its mean and its variance."""
    data = data_nodes(graph, [domain.tensor])
    reads = {}  # by the name of a weight
    for node in graph.nodes.values():
        if node.kind != "VarHandleOp" and (weight := graph.source_of(f"{node.name}:0").weight):
            reads[(weight.name or weight.path).removesuffix(":0")] = f"{node.name}:0"
    statistics = {
        node_name(tensor): (reads[mean], tensor)
        for name, tensor in reads.items()
        if name.endswith("moving_variance") and (mean := name.removesuffix("variance") + "mean") in reads
    }
    for node in graph.nodes.values():
        operands = [tensor for tensor in node.inputs if node_name(tensor) in data]
        if operands and node.kind in BATCH_NORM and len(node.inputs) == 5 and node.kind in AFFINE:
            return None if node.attrs.get("is_training") else (node.inputs[0], node.inputs[3], node.inputs[4])
        known = [statistics[name] for name in map(node_name, node.inputs) if name in statistics]
        if known and operands:  # one that is written out as arithmetic
            return operands[0], *known[0]
        if known:
            statistics[node.name] = known[0]
    return None
