"""List a graph's constants as tensors, and say what a user should know about them."""

import re
from collections import Counter

from tf2torch.checkpoint import Tensor
from tf2torch.common.text import count, some
from tf2torch.readers.graph_def.flow import Flow
from tf2torch.readers.graph_def.graph import Graph, GraphNode
from tf2torch.readers.graph_def.names import recover_names
from tf2torch.readers.graph_def.roles import role_of_constant

FOLD_ADVICE = (
    "Folded kernels and biases fit only a torch model without those batch norms; "
    "for the original values, use the checkpoint or SavedModel that this file was made from."
)
_FOLDED_CONSTANT = re.compile(
    r"_bn_offset$|BatchNorm\w*/(Scaled|Offset)$|_Fold\b|batchnorm(_\d+)?/(mul|sub)(/_\d+\w*)?$"
)
_FUSED_NORM = re.compile(r"FusedBatchNorm(V\d)?(_\d+)?$")


def list_constants(graph: Graph, flow: Flow) -> dict[GraphNode, Tensor]:
    uses = Counter(node.name for node in graph.nodes if node.value)
    tensors = {}
    for node in graph.nodes:
        if node.value:
            # Node names are unique only within one function.
            key = f"{node.function}/{node.name}" if node.function else ""
            path = key if key and uses[node.name] > 1 else node.name
            tensor = Tensor(path, node.value.shape, node.value.dtype, node.value.storage, key=key)
            tensor.role = role_of_constant(tensor, node, flow)
            tensors[node] = tensor
    recover_names({node: tensor for node, tensor in tensors.items() if tensor.role == "weight"}, flow)
    return tensors


def notes_on(graph: Graph, tensors: list[Tensor]) -> list[str]:
    notes = []
    if variables := graph.variables():
        notes.append(
            f"This graph is not frozen: the values of its {count(len(variables), 'variable')} ({some(variables)}) "
            "are not in the file, and the constants that initialise them are not trained weights. "
            "Open the checkpoint that was saved with it."
        )
    weights = [tensor for tensor in tensors if tensor.role == "weight"]
    if not weights:
        notes.append("This graph holds no weights.")
    if folded := [node.name for node in graph.nodes if _shows_folding(node)]:
        notes.append(f"Batch norm appears to have been folded away (see {some(folded, 3)}). {FOLD_ADVICE}")
    if quantised := [t.path for t in weights if t.dtype.kind == "int" and t.dtype.itemsize == 1]:
        notes.append(
            f"{some(quantised)}: stored as 8-bit integers and listed as stored. "
            "Any scale that the graph applies to them is not applied here."
        )
    return notes


def _shows_folding(node: GraphNode) -> bool:
    if node.value:
        return _FOLDED_CONSTANT.search(node.name) is not None
    return node.op in ("BiasAdd", "Add", "AddV2", "_FusedConv2D") and _FUSED_NORM.search(node.name) is not None
