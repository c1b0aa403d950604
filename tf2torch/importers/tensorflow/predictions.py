"""Find the outputs of a graph that names none, among its gradients, savers and losses."""

import re
from contextlib import suppress
from itertools import combinations

from tf2torch.common.errors import Tf2TorchError, UnknownOutputError
from tf2torch.common.text import some
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.control_flow import loops_of
from tf2torch.graph.op_table import GATHER, READS_SHAPE, SWITCH, TAKES_KERNEL, UPDATES, VARIABLE, WHILE, Ops
from tf2torch.importers.tensorflow.graph_def import infer_types, op_definition

GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
SIDE_EFFECT = re.compile(r"Assign|Apply|Summary|^Save|^Restore|^Assert|^Print|Iterator|Queue|Dataset|^Scatter[A-MO-Z]")
_LOSS = re.compile(r"(^|[/_])(loss(es)?|cost|cross_?entropy|xent(ropy)?|logistic_loss|accuracy|metrics?)($|[/_])", re.I)
_REDUCES = Ops("Mean Sum Max Min Prod L2Loss")
_COMPARES = Ops("Sub SquaredDifference")
# What a loss or a metric does to a prediction. A model may end in none of these if only its loss reads them.
_MEASURES = Ops(
    _REDUCES,
    "Square Abs Sqrt Neg Log Log1p Pow ArgMax InTopK TopK Round Cast (Not)?Equal (Greater|Less)(Equal)?",
)
_GUARDS_A_LOG = Ops("Add Sub Maximum Minimum ClipByValue")
_HEADS = Ops("Softmax Sigmoid")
_AROUND_A_HEAD = Ops(_HEADS, "Reshape Identity")
_JOINS_DATA = Ops("Add AddN Concat Pack")
NAME_THE_OUTPUT = "Name it with --output-tensor: `tf2torch tree --ops` lists all tensors."


def find_predictions(graph: Graph, ends: set[str]) -> list[str]:
    """`ends` are the nodes that nothing consumes, even in training."""
    search = _Search(graph)
    losses = search.losses(ends)
    forward = search.forward - losses
    # What only a summary or an assignment reads has no bearing on where the model ends.
    needed = {node.name for node in graph.upstream(search.forward & (ends | losses))}
    found, candidates = [], []
    for name in filter(search.can_be_output, graph.nodes):
        readers = search.readers(name)
        if name in forward and (name in ends or readers & losses):
            candidates.append(name)
            if not readers & forward & needed:
                found.append(name)
    # A loop has an output for each of its variables, used or not.
    spare = {name for name in found if graph.producer(graph.nodes[name].inputs[0]).kind in WHILE}
    found = [name for name in found if name in search.weighted and name not in spare] or found
    if found and not (losses and search.has_several_towers(found)):
        return [search.with_head(name, forward) for name in found]
    candidates = [name for name in candidates if name in search.weighted] or search.last_layers()
    listed = f"It may be one of: {some(candidates, 12)}. " if candidates else ""
    raise UnknownOutputError(f"Cannot tell which tensor is the graph's output. {listed}{NAME_THE_OUTPUT}")


class _Search:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self._consumers, self._loops = graph.consumers(), loops_of(graph)
        gradients = {name for name in self._nodes if GRADIENT_SCOPE.search(name)}
        effects = {name for name, node in self._nodes.items() if SIDE_EFFECT.search(node.kind)}
        ignored = graph.downstream(gradients | effects)
        self._fed = {tensor: graph.downstream([node_name(tensor)]) - ignored for tensor in graph.inputs.values()}
        self.forward: set[str] = set().union(*self._fed.values())
        self._weights = {name for name, node in self._nodes.items() if node.kind in VARIABLE or node.weight}
        self.weighted = graph.downstream(self._weights)
        self._layers = {name for name in self.weighted & self.forward if _is_layer(self._nodes[name])}
        self._is_trained = bool(gradients) or any(node.kind in UPDATES for node in self._nodes.values())

    def readers(self, name: str) -> set[str]:
        return {node.name for node, _ in self._consumers[name] if node.kind not in READS_SHAPE} & self.forward

    def can_be_output(self, name: str) -> bool:
        node = self._nodes[name]
        definition = op_definition(node.kind)
        if not node.inputs or name in self._loops or node.kind in SWITCH or (definition and not definition.output_arg):
            return False
        # The pivot of a branch, a summary, or what a branch keeps for its gradient.
        return str(node.attrs.get("T")) not in ("bool", "string", "variant")

    def losses(self, ends: set[str]) -> set[str]:
        """The losses and metrics, with all their steps from the predictions on."""
        named = {name for name in self.forward if _LOSS.search(name)}
        entropies = {name for name in self.forward if "CrossEntropy" in self._nodes[name].kind}
        totals = self._totals()
        labels = self._labels()
        of_labels = self._graph.downstream(labels)
        if not self._is_trained and not entropies and not totals & ends & (named | of_labels):
            return set()  # some exports call their probabilities `loss`
        before_layers = {node.name for node in self._graph.upstream(self._layers)}
        losses = (self._graph.downstream((named - before_layers) | entropies) | of_labels | totals) & self.forward
        after_a_difference: set[str] = set()
        for node in reversed(self._graph.upstream(self.forward)):
            readers = self.readers(node.name)
            if readers and readers <= losses and node.name not in losses:
                is_prediction = bool(readers & after_a_difference) and node.kind not in ("ArgMax", "Cast", "Round")
                if not is_prediction and self._is_step_of_a_loss(node, readers):
                    losses.add(node.name)
            if node.name in losses and node.kind in _COMPARES and len(self._data_inputs(node)) == 2:
                after_a_difference.add(node.name)
        return losses

    def _is_step_of_a_loss(self, node: Node, readers: set[str]) -> bool:
        if node.kind in _MEASURES:
            return True
        if len(self._data_inputs(node)) == 2:
            return node.kind in _COMPARES and all(self._nodes[name].kind in _MEASURES for name in readers)
        has_weights = any(node_name(tensor) in self.weighted - self.forward for tensor in node.inputs)
        before_a_log = all(self._nodes[name].kind in ("Log", "Maximum") for name in readers)
        return node.kind in _GUARDS_A_LOG and before_a_log and not has_weights

    def _data_inputs(self, node: Node) -> list[str]:
        return [tensor for tensor in node.inputs if node_name(tensor) in self.forward]

    def _totals(self) -> set[str]:
        """The nodes that sum up a whole batch in one number, and those that are computed from such numbers alone."""
        if not any(self._nodes[name].kind in _REDUCES for name in self.forward):
            return set()
        typed = self._graph.copy()
        typed.nodes = {node.name: node for node in typed.upstream(self.forward)}
        with suppress(Tf2TorchError):
            infer_types(typed)
        totals: set[str] = set()
        for node in typed.nodes.values():
            data = self._data_inputs(node)
            if not data or node.name in self._loops:
                continue
            if node.kind in _REDUCES:
                has_all_axes = typed.producer(node.inputs[-1]).kind == "Range" and not node.attrs.get("keep_dims")
                if has_all_axes or typed.type_of(f"{node.name}:0").shape == ():
                    totals.add(node.name)
            if all(node_name(tensor) in totals for tensor in data):
                totals.add(node.name)
        return totals

    def _labels(self) -> list[str]:
        """The inputs that pass through no layer, but for those that are only added to the model's result."""
        labels = []
        for tensor, reached in self._fed.items():
            joins = [
                self._nodes[name]
                for name in reached & self.weighted
                if any(node_name(t) in reached and node_name(t) not in self.weighted for t in self._nodes[name].inputs)
            ]
            is_added = bool(joins) and all(node.kind in _JOINS_DATA for node in joins)
            if reached.isdisjoint(self._layers) and not is_added:
                labels.append(node_name(tensor))
        return labels if len(labels) < len(self._fed) else []

    def with_head(self, logits: str, forward: set[str]) -> str:
        """A loss takes logits, and often only a summary reads the probabilities that are made of them."""
        pending = [(logits, False)]
        for name, is_probability in pending:
            following = (self._nodes[reader] for reader in sorted(self.readers(name) & forward))
            pending += [(n.name, is_probability or n.kind in _HEADS) for n in following if n.kind in _AROUND_A_HEAD]
        heads = [name for name, _ in pending[1:] if self._nodes[name].kind in _HEADS]
        return [name for name, is_probability in pending if is_probability][-1] if len(heads) == 1 else logits

    def has_several_towers(self, names: list[str]) -> bool:
        """Whether the same weights make some of these from different inputs, as for pairs of images."""
        inputs = set(map(node_name, self._fed))
        sources = [{node.name for node in self._graph.upstream([name])} for name in names]
        return any(a & b & self._weights and not a & b & inputs for a, b in combinations(sources, 2))

    def last_layers(self) -> list[str]:
        earlier = {node.name for node in self._graph.upstream(t for n in self._layers for t in self._nodes[n].inputs)}
        return [name for name in self._nodes if name in self._layers and name not in earlier]


def _is_layer(node: Node) -> bool:
    return node.kind in TAKES_KERNEL or node.kind in GATHER
