"""Put layers in the place of ops, in time that does not grow with the rest of the graph."""

from collections.abc import Collection, Sequence

from tf2torch.graph.core import Graph, Layer, Node, node_name
from tf2torch.graph.op_table import CONSTANT, READS_SHAPE, VARIABLE
from tf2torch.graph.patterns.values import op_kind

_OUTSIDE = ""  # reads the graph's inputs and outputs


class Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.removed: set[str] = set()  # these stay in the graph until it is pruned
        self.layers: list[Layer] = []
        self._readers: dict[str, set[str]] = {name: set() for name in graph.nodes}
        self._position = {name: at for at, name in enumerate(graph.nodes)}
        for node in graph.nodes.values():
            self._link(node)
        for tensor in (*graph.inputs.values(), *graph.outputs.values()):
            self._readers[node_name(tensor)].add(_OUTSIDE)

    def readers(self, tensor: str) -> list[Node]:
        nodes = (self.graph.nodes[name] for name in sorted(self._readers[node_name(tensor)] - {_OUTSIDE}))
        return [node for node in nodes if tensor in node.inputs]

    def is_output(self, tensor: str) -> bool:
        return _OUTSIDE in self._readers[node_name(tensor)] and tensor in self.graph.outputs.values()

    def is_used(self, tensor: str) -> bool:
        return bool(self.readers(tensor)) or self.is_output(tensor)

    def replace(self, nodes: Sequence[Node], aliases: dict[str, str], loop: Collection[str] = ()) -> bool:
        """Let these new nodes give the tensors that `aliases` lists, unless a value in between is needed elsewhere.

        `loop` lists the ops of a loop that goes too. They may read each other in a circle. The ops that turn its
        sequence round may stay, since converters let two loops share them.
        """
        new = {node.name for node in nodes}
        inputs = {tensor for node in nodes for tensor in node.inputs if node_name(tensor) not in new}
        dead = self._dead({*map(node_name, aliases), *loop}, set(map(node_name, inputs)))
        is_private = bool(loop) or self._between(inputs, aliases) <= dead
        if not is_private or any(self._escapes(name, dead, aliases) for name in dead):
            return False
        ops = [self.graph.nodes[name] for name in sorted(dead, key=lambda name: self._position.get(name, 0))]
        for op in ops:
            for source in self._sources(op):
                self._readers[source].discard(op.name)
        self.removed |= dead
        for node in nodes:
            self._readers[self.graph.put(node).name] = set()
            self._link(node)
            if isinstance(node, Layer):
                node.ops = [op.name for op in ops if op.kind not in CONSTANT and op.kind not in VARIABLE]
                self.layers.append(node)
        for old, alias in aliases.items():
            for reader in self.readers(old):
                reader.inputs = [alias if tensor == old else tensor for tensor in reader.inputs]
                self._readers[node_name(alias)].add(reader.name)
            if self.is_output(old):
                self.graph.outputs = {name: alias if t == old else t for name, t in self.graph.outputs.items()}
                self._readers[node_name(alias)].add(_OUTSIDE)
        return True

    def _link(self, node: Node) -> None:
        for source in self._sources(node):
            self._readers[source].add(node.name)

    @staticmethod
    def _sources(node: Node) -> list[str]:
        return [*map(node_name, node.inputs), *node.controls]

    def _dead(self, roots: set[str], kept: set[str]) -> set[str]:
        """These nodes, and those that only they need."""
        dead, pending = set(roots), list(roots)
        for name in pending:
            for source in self._sources(self.graph.nodes[name]):
                if source not in dead and source not in kept and self._readers[source] <= dead:
                    dead.add(source)
                    pending.append(source)
        return dead

    def _between(self, inputs: set[str], outputs: Collection[str]) -> set[str]:
        """The nodes through which the values of these inputs reach these outputs."""
        readers: dict[str, list[str]] = {}
        pending, found = list(dict.fromkeys(map(node_name, outputs))), []
        seen = set(pending)
        for name in pending:
            node = self.graph.nodes[name]
            if op_kind(node) in READS_SHAPE:
                continue
            for tensor in node.inputs:
                if tensor in inputs:
                    found.append(name)
                    continue
                readers.setdefault(source := node_name(tensor), []).append(name)
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
        for name in found:
            found += readers.pop(name, [])
        return set(found)

    def _escapes(self, name: str, dead: set[str], aliases: dict[str, str]) -> bool:
        """Whether something that stays needs an output of this node that nothing replaces."""
        for other in self._readers[name] - dead:
            reader = self.graph.nodes.get(other)
            needed = [*reader.inputs, *reader.controls] if reader else self.graph.outputs.values()
            if any(node_name(tensor) == name and tensor not in aliases for tensor in needed):
                return True
        return False
