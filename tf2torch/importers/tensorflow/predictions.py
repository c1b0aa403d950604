"""Find the outputs of a graph that names none, among its gradients, savers and losses."""

import re

from tf2torch.common.errors import Tf2TorchError
from tf2torch.importers.tensorflow.branches import loops_of
from tf2torch.importers.tensorflow.dataflow import TAKES_KERNEL, downstream
from tf2torch.importers.tensorflow.program import (
    GATHERS,
    SWITCHES,
    VARIABLES,
    Program,
    dtype_name,
    node_name,
    op_definition,
)

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
_UPDATE = re.compile(r"(Resource)?(Sparse)?Apply")
_SIDE_EFFECT = re.compile(r"Assign|Apply|Summary|^Save|^Restore|^Assert|^Print|Iterator|Queue|Dataset|^Scatter[A-MO-Z]")
_LOSS = re.compile(r"(^|[/_])(loss(es)?|cost|cross_?entropy|xent(ropy)?|logistic_loss|accuracy|metrics?)($|[/_])", re.I)


def find_predictions(program: Program, ends: set[str]) -> list[str]:
    """`ends` are the nodes that nothing consumes, even in training."""
    nodes, consumers = program.nodes, program.consumers()
    gradients = {name for name in nodes if _GRADIENT_SCOPE.search(name)}
    ignored = downstream(program, gradients | {name for name, node in nodes.items() if _SIDE_EFFECT.search(node.op)})
    fed = {tensor: downstream(program, [node_name(tensor)]) - ignored for tensor in program.inputs.values()}
    weights = (name for name, node in nodes.items() if node.op in VARIABLES or node.origin in program.weights)
    weighted = downstream(program, weights)

    losses: set[str] = set()
    if gradients or any(_UPDATE.match(node.op) for node in nodes.values()):
        # Labels are the inputs that pass through no layer.
        layers = {name for name in weighted if TAKES_KERNEL.search(nodes[name].op) or nodes[name].op in GATHERS}
        labels = [tensor for tensor, reached in fed.items() if reached.isdisjoint(layers)]
        seeds = [name for name, node in nodes.items() if _LOSS.search(name) or "CrossEntropy" in node.op]
        losses = downstream(program, [*seeds, *map(node_name, labels if len(labels) < len(fed) else ())]) - ignored

    forward = set().union(*fed.values()) - losses
    loops, found = loops_of(program), []
    for name, node in nodes.items():
        definition = op_definition(node.op)
        if name not in forward or name in loops or node.op in SWITCHES or (definition and not definition.output_arg):
            continue
        if "T" in node.attrs and dtype_name(node.attrs["T"].type) in ("bool", "string"):
            continue  # the pivot of a branch, or a summary
        readers = {consumer.name for consumer, _ in consumers[name]}
        if node.inputs and (name in ends or (readers & losses and not readers & forward)):
            found.append(name)
    if not found:
        raise Tf2TorchError("Cannot tell which tensor is the graph's output. Name it with --output-tensor.")
    # A loop has an output for each of its variables, used or not.
    spare = {name for name in found if nodes[node_name(nodes[name].inputs[0])].op.endswith("While")}
    return [name for name in found if name in weighted - spare] or found
