"""Find what a call leaves in the model's variables for the next call. Pruning drops those assignments."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tf2torch.common.dtypes import Array
from tf2torch.frontends.probes.choices import data_nodes
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.op_table import ASSIGNS, INCREMENTS, MERGE, PLACEHOLDER, SWITCH, VARIABLE
from tf2torch.importers.tensorflow.program import Program


class Update(NamedTuple):
    variable: Node
    kind: str  # of the op that assigns
    value: str

    def apply(self, old: Array, value: Array) -> Array:
        if self.kind in ASSIGNS:
            return value
        new: Array = old + value if "Add" in self.kind else old - value
        return new


def state_updates(program: Program, inputs: list[str]) -> tuple[list[Update], list[str]]:
    """The updates, whose nodes are added to the program, and the variables whose updates cannot be repeated."""
    whole = program.with_effects
    if whole is None:
        return [], []
    needed = whole.upstream(name for name in program.nodes if name in whole.nodes)
    data, statistics = data_nodes(program, inputs), _batch_statistics(program)
    updates, lost = [], []
    remembers_data = False
    for node in needed:
        if node.kind not in ASSIGNS and node.kind not in INCREMENTS:
            continue
        variable = program.nodes.get(whole.source_of(node.inputs[0]).name)
        if variable is None or variable.kind not in VARIABLE or variable in statistics:
            continue
        extra, sources = _missing_nodes(program, whole, node.inputs[1])
        remembers_data |= not data.isdisjoint(sources)
        is_read_afterwards = any(
            node.name in other.controls and other.name in program.nodes and other.inputs[:1] == node.inputs[:1]
            for other in needed
        )
        unknown = (PLACEHOLDER, VARIABLE, SWITCH, MERGE)
        if is_read_afterwards or any(other.kind in kinds for other in extra for kinds in unknown):
            lost.append(variable.name)
        else:
            updates.append((Update(variable, node.kind, node.inputs[1]), extra))
    # Seeds, counters of steps and the power iteration of spectral norm change too, but no port is held to those.
    if not remembers_data:
        return [], []
    if lost:
        return [], lost
    for _, extra in updates:
        program.nodes |= {node.name: replace(node, controls=[]) for node in extra}
    return [update for update, _ in updates], []


def _batch_statistics(program: Program) -> set[Node]:
    """A graph that is baked in training mode updates these."""
    names = ("moving_mean", "moving_variance")
    return {n for n in program.nodes.values() if n.weight and (n.weight.name or n.weight.path).endswith(names)}


def _missing_nodes(program: Program, whole: Graph, tensor: str) -> tuple[list[Node], set[str]]:
    """The nodes that this tensor needs and the program lacks, and the program's nodes that they start from."""
    names, extra = [node_name(tensor)], []
    for name in names:
        if name not in program.nodes:
            extra.append(whole.nodes[name])
            names += [source for source in dict.fromkeys(map(node_name, extra[-1].inputs)) if source not in names]
    return extra, set(names) & program.nodes.keys()
