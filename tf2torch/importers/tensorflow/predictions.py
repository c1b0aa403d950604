"""Find the outputs of a graph that names none, among its gradients, savers and losses."""

import re

from tf2torch.common.errors import UnknownOutputError
from tf2torch.graph import Graph, node_name
from tf2torch.graph.control_flow import loops_of
from tf2torch.graph.op_table import GATHER, SWITCH, TAKES_KERNEL, UPDATES, VARIABLE, WHILE
from tf2torch.importers.tensorflow.graph_def import op_definition

GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
SIDE_EFFECT = re.compile(r"Assign|Apply|Summary|^Save|^Restore|^Assert|^Print|Iterator|Queue|Dataset|^Scatter[A-MO-Z]")
_LOSS = re.compile(r"(^|[/_])(loss(es)?|cost|cross_?entropy|xent(ropy)?|logistic_loss|accuracy|metrics?)($|[/_])", re.I)


def find_predictions(graph: Graph, ends: set[str]) -> list[str]:
    """`ends` are the nodes that nothing consumes, even in training."""
    nodes, consumers = graph.nodes, graph.consumers()
    gradients = {name for name in nodes if GRADIENT_SCOPE.search(name)}
    ignored = graph.downstream(gradients | {name for name, node in nodes.items() if SIDE_EFFECT.search(node.kind)})
    fed = {tensor: graph.downstream([node_name(tensor)]) - ignored for tensor in graph.inputs.values()}
    weights = (name for name, node in nodes.items() if node.kind in VARIABLE or node.weight)
    weighted = graph.downstream(weights)

    losses: set[str] = set()
    if gradients or any(node.kind in UPDATES for node in nodes.values()):
        # Labels are the inputs that pass through no layer.
        layers = {name for name in weighted if nodes[name].kind in TAKES_KERNEL or nodes[name].kind in GATHER}
        labels = [tensor for tensor, reached in fed.items() if reached.isdisjoint(layers)]
        seeds = [name for name, node in nodes.items() if _LOSS.search(name) or "CrossEntropy" in node.kind]
        losses = graph.downstream([*seeds, *map(node_name, labels if len(labels) < len(fed) else ())]) - ignored

    forward = set().union(*fed.values()) - losses
    loops, found = loops_of(graph), []
    for name, node in nodes.items():
        definition = op_definition(node.kind)
        if name not in forward or name in loops or node.kind in SWITCH or (definition and not definition.output_arg):
            continue
        if "T" in node.attrs and str(node.attrs["T"]) in ("bool", "string"):
            continue  # the pivot of a branch, or a summary
        readers = {consumer.name for consumer, _ in consumers[name]}
        if node.inputs and (name in ends or (readers & losses and not readers & forward)):
            found.append(name)
    if not found:
        raise UnknownOutputError(
            "Cannot tell which tensor is the graph's output. "
            "Name it with --output-tensor: `tf2torch tree --ops` lists them."
        )
    # A loop has an output for each of its variables, used or not.
    spare = {name for name in found if nodes[node_name(nodes[name].inputs[0])].kind in WHILE}
    return [name for name in found if name in weighted - spare] or found
