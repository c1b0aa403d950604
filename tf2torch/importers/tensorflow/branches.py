"""TF1's control flow: settle each `cond`, and tell which nodes make up a loop."""

from collections.abc import Callable

from tf2torch.importers.tensorflow.program import ENTERS, EXITS, IDENTITIES, MERGES, SWITCHES, Program, node_name
from tf2torch.importers.tensorflow.runtime import tensorflow


def loops_of(program: Program) -> dict[str, str]:
    """The outermost loop of each node that lies in one."""
    entered: dict[str, tuple[str, ...]] = {}
    loops = {}
    for node in program.upstream(program.nodes):
        outer = (entered.get(node_name(source), ()) for source in (*node.inputs, *node.controls))
        frames = max(outer, key=len, default=())
        if node.op in ENTERS:
            frames += (node.attrs["frame_name"].s.decode(errors="replace"),)
        if frames:
            loops[node.name] = frames[0]
        entered[node.name] = frames[:-1] if node.op in EXITS else frames
    return loops


def constant_truth(program: Program, tensor: str) -> bool | None:
    node, negated = program.node(tensor), False
    for _ in program.nodes:
        if node.op not in IDENTITIES and node.op not in ("Squeeze", "Cast", "LogicalNot"):
            break
        node, negated = program.node(node.inputs[0]), negated ^ (node.op == "LogicalNot")
    if node.op != "Const":
        return None
    return bool(tensorflow().make_ndarray(node.attrs["value"].tensor).all()) ^ negated


def take_branches(program: Program, decide: Callable[[str], bool | None]) -> None:
    """Remove the branches that do not run. `decide` gives a predicate's value, if it can."""
    if not any(node.op in SWITCHES for node in program.nodes.values()):
        return
    loops, decided = loops_of(program), {}
    dead: set[str] = set()  # nodes and tensors
    taken: dict[str, str] = {}
    for node in program.upstream(program.nodes):
        live = [taken.get(t, t) for t in node.inputs if t not in dead and node_name(t) not in dead]
        if node.op in MERGES:
            is_dead = all(program.node(tensor).op.endswith("NextIteration") for tensor in live)
            if len(live) == 1 < len(node.inputs):
                node.op, node.attrs = "Identity", {"T": node.attrs["T"]}
        else:
            is_dead = len(live) < len(node.inputs) or not dead.isdisjoint(node.controls)
        if is_dead:
            dead.add(node.name)
            continue
        node.inputs = live
        if node.op in SWITCHES and node.name not in loops:
            if live[1] not in decided:
                decided[live[1]] = decide(live[1])
            if (truth := decided[live[1]]) is not None:
                dead.add(f"{node.name}:{int(not truth)}")
                taken[f"{node.name}:{int(truth)}"] = live[0]
                node.op, node.inputs, node.attrs = "NoOp", [], {}
    program.nodes = {name: node for name, node in program.nodes.items() if name not in dead}
