"""Passes that flatten a graph: inline its calls, settle TF1's `cond`s, and find TF1's loops."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from tf2torch.common.errors import SourceError
from tf2torch.common.text import some
from tf2torch.graph.core import Graph, Node, node_name
from tf2torch.graph.op_table import BACK_EDGE, CALL, ENTER, EXIT, KEEPS_VALUES, MERGE, SWITCH

_MAX_CALL_DEPTH = 100


def inline_calls(graph: Graph) -> None:
    """Replace every plain call by the function's body. Loops and branches keep their bodies."""
    aliases: dict[str, str] = {}
    calls = _calls_among(graph, graph.nodes.values())
    for _ in range(_MAX_CALL_DEPTH):
        calls = _calls_among(graph, [node for call in calls for node in _inline(graph, call, aliases)])
    if calls:
        raise SourceError(f"The function of {calls[0].name} calls itself, which cannot be followed.")
    graph.redirect(aliases)


def inline_constant_branches(graph: Graph) -> None:
    """Replace each If whose predicate is constant, such as a training flag, by the branch that it takes."""
    for _ in range(_MAX_CALL_DEPTH):
        branches = (node for node in graph.nodes.values() if "then_branch" in node.attrs)
        truths = {node: truth for node in branches if (truth := constant_truth(graph, node.inputs[0])) is not None}
        if not truths:
            return
        for node, truth in truths.items():
            taken = node.attrs["then_branch" if truth else "else_branch"]
            node.kind, node.inputs, node.attrs = "PartitionedCall", node.inputs[1:], {"f": taken}
        inline_calls(graph)
        drop_side_effects(graph)
        graph.prune()


def _callee(node: Node) -> str:
    return str(node.attrs["f"].name) if node.kind in CALL and "f" in node.attrs else node.kind


def _calls_among(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if _callee(node) in graph.functions]


def _inline(graph: Graph, call: Node, aliases: dict[str, str]) -> list[Node]:
    name, scope = _callee(call), call.name[: call.name.rfind("/") + 1]
    function = graph.functions[name]
    if len(function.inputs) != len(call.inputs):
        raise SourceError(f"The call of {name} is malformed. Export the model again.")
    arguments = dict(zip(function.inputs.values(), call.inputs, strict=True))
    inner = (node for node in function.nodes.values() if f"{node.name}:0" not in arguments)
    body = {node.name: graph.add(replace(node, name=scope + node.name)) for node in inner}

    def resolve(tensor: str) -> str:
        if tensor in arguments:
            return arguments[tensor]
        if node_name(tensor) not in body:
            raise SourceError(f"{name} is malformed at {tensor}. Export the model again.")
        return f"{body[node_name(tensor)].name}:{tensor.partition(':')[2]}"

    for node in body.values():
        node.inputs = list(map(resolve, node.inputs))
        node.controls = [body[other].name for other in node.controls if other in body] + call.controls
    aliases |= {f"{call.name}:{index}": resolve(tensor) for index, tensor in enumerate(function.outputs.values())}
    call.kind, call.inputs, call.attrs, call.types = "NoOp", [], {}, []  # keeps its name taken
    return list(body.values())


def drop_side_effects(graph: Graph) -> dict[str, str]:
    """Keep only the control edges that tie a node to its TF1 branch or loop, so that pruning leaves pure functions.

    Returns a note for each node that read a variable after an assignment, and now reads the stored value.
    """
    nodes = graph.nodes

    def kind_of(name: str) -> str:
        return nodes[name].kind if name in nodes else ""

    def is_pivot(name: str) -> bool:
        if name not in nodes:
            return False
        sources = [kind_of(node_name(tensor)) for tensor in nodes[name].inputs]
        if kind_of(name) in MERGE:
            return any(kind in BACK_EDGE for kind in sources)
        return kind_of(name) == "Identity" and any(kind in SWITCH for kind in sources)

    notes = {}
    for node in nodes.values():
        assigned = (nodes[name].inputs[:1] for name in node.controls if kind_of(name).startswith("Assign"))
        if node.kind == "ReadVariableOp" and node.inputs in assigned:
            notes[node.name] = (
                f"The model assigns to a variable before {some([node.name])} reads it. The assignment was left out."
            )
        node.controls = list(filter(is_pivot, node.controls))
    return notes


def loops_of(graph: Graph) -> dict[str, str]:
    """The outermost TF1 loop of each node that lies in one."""
    entered: dict[str, tuple[str, ...]] = {}
    loops = {}
    for node in graph.upstream(graph.nodes):
        outer = (entered.get(node_name(source), ()) for source in (*node.inputs, *node.controls))
        frames = max(outer, key=len, default=())
        if node.kind in ENTER:
            frames += (node.attrs["frame_name"],)
        if frames:
            loops[node.name] = frames[0]
        entered[node.name] = frames[:-1] if node.kind in EXIT else frames
    return loops


def constant_truth(graph: Graph, predicate: str) -> bool | None:
    """The value of a predicate that is made of a constant alone."""
    node, negated = graph.producer(predicate), False
    for _ in graph.nodes:
        if node.kind not in KEEPS_VALUES and node.kind not in ("Squeeze", "LogicalNot"):
            break
        node, negated = graph.producer(node.inputs[0]), negated ^ (node.kind == "LogicalNot")
    value = graph.constant(f"{node.name}:0")
    return None if value is None else bool(value.all()) ^ negated


def take_branches(graph: Graph, decide: Callable[[str], bool | None]) -> None:
    """Remove the TF1 branches that do not run. `decide` gives a predicate's value, if it can."""
    if not any(node.kind in SWITCH for node in graph.nodes.values()):
        return
    loops, decided = loops_of(graph), {}
    dead: set[str] = set()  # nodes and tensors
    taken: dict[str, str] = {}
    for node in graph.upstream(graph.nodes):
        live = [taken.get(t, t) for t in node.inputs if t not in dead and node_name(t) not in dead]
        if node.kind in MERGE:
            is_dead = all(graph.producer(tensor).kind in BACK_EDGE for tensor in live)
            if len(live) == 1 < len(node.inputs):
                node.kind, node.attrs, node.types = "Identity", {"T": node.attrs["T"]}, node.types[:1]
        else:
            is_dead = len(live) < len(node.inputs) or not dead.isdisjoint(node.controls)
        if is_dead:
            dead.add(node.name)
            continue
        node.inputs = live
        if node.kind in SWITCH and node.name not in loops:
            if live[1] not in decided:
                decided[live[1]] = decide(live[1])
            if (truth := decided[live[1]]) is not None:
                dead.add(f"{node.name}:{int(not truth)}")
                taken[f"{node.name}:{int(truth)}"] = live[0]
                node.kind, node.inputs, node.attrs, node.types = "NoOp", [], {}, []
    graph.nodes = {name: node for name, node in graph.nodes.items() if name not in dead}
