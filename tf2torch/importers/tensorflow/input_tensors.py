"""Feed a graph from the middle."""

from contextlib import suppress

from tf2torch.common.dtypes import DTYPES, DType
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.graph import Graph, TensorType, index_of, node_name
from tf2torch.graph.control_flow import loops_of
from tf2torch.graph.op_table import TAKES_KERNEL
from tf2torch.importers.tensorflow.graph_def import infer_types
from tf2torch.importers.tensorflow.program import Input, Program


def describe_tensors(program: Program, names: list[str]) -> dict[str, Input]:
    """By tensor, the input that would stand in for each."""
    if not names:
        return {}
    tensors = program.find_tensors(names)
    loops = loops_of(program)
    if inside := [name for name, tensor in tensors.items() if node_name(tensor) in loops]:
        raise Tf2TorchError(f"{some(inside)} lies inside a loop. Pass --input-tensor with a tensor outside it.")
    before = program.copy()
    before.nodes = {node.name: node for node in before.upstream(tensors.values())}
    with suppress(Tf2TorchError):  # what is cut away need not be runnable
        infer_types(before)
    return {tensor: Input(name, *_type_of(program, before, tensor)) for name, tensor in tensors.items()}


def _type_of(program: Program, typed: Graph, tensor: str) -> TensorType:
    types = typed.producer(tensor).types
    if types and index_of(tensor) >= len(types):
        raise Tf2TorchError(f"The graph has no tensor {tensor}. `tf2torch tree --ops` lists them.")
    if types:
        return typed.type_of(tensor)
    readers = (node for node, at in program.consumers()[node_name(tensor)] if node.inputs[at] == tensor)
    stated = (node.attrs.get("SrcT", node.attrs.get("T")) for node in readers)
    return TensorType(next((dtype for dtype in stated if isinstance(dtype, DType)), DTYPES["float32"]).name)


def require_used(program: Program, fed: dict[str, Input]) -> None:
    """Call it once the program's inputs are just those that its outputs need."""
    if idle := [described.name for described in fed.values() if described.name not in program.inputs]:
        raise Tf2TorchError(
            f"The output {some(program.outputs)} does not depend on {some(idle)}. "
            "Pass another --input-tensor or --output-tensor."
        )


def before_first_weights(graph: Graph) -> list[str]:
    """The tensors that the first layers read. They are what to feed where the true input is text."""
    fed = graph.downstream(map(node_name, graph.inputs.values()))
    weighted = graph.downstream(name for name, node in graph.nodes.items() if node.weight)
    plain = fed - weighted
    layers = (node for node in graph.nodes.values() if node.kind in TAKES_KERNEL and node.name in weighted)
    read = (tensor for node in layers for tensor in node.inputs if node_name(tensor) in plain)
    return [tensor.removesuffix(":0") for tensor in dict.fromkeys(read)]
