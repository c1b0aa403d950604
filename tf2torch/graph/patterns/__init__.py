"""Find the layers among a graph's ops.

A pattern is a function that takes a tensor, and proposes layers that compute exactly that tensor. It goes by structure
and constants, never by names. To add one, write it with the help of `matching`, and list it in `_PATTERNS`.

Settings and weights have Keras 3's names and shapes, with these additions:

- `kernel_layout="OI"` marks a Dense layer whose kernel is stored transposed, unless its `Tensor.layout` says so.
- A 1D layer from TFLite holds the kernel of a 2D one, in which one axis of the window has size 1.
- A PReLU's `alpha` may lack axes of size 1, or have more.
- The activations `gelu_approximate` and `legacy_hard_sigmoid` are GELU's tanh form, and `clip(0.2 * x + 0.5, 0, 1)`.
- A recurrent layer with `fused_kernel=True` is one of TF1's cells, whose kernels take the input and the state side by
  side. An LSTM's gates are then in the order i, c, f, o, and it has a `forget_bias`. A GRU then has `gates_kernel` and
  `gates_bias`, in the order r, z, and `candidate_kernel` and `candidate_bias`.
- A recurrent layer from one of TFLite's loops has kernels with the layout `OI`. A GRU's two rows of biases are then
  `bias` and `recurrent_bias`.
- A recurrent layer's mask and initial state are always among the keywords of its call. TF1's `sequence_length`
  becomes a mask, which is `Less(Range(0, steps, 1), Reshape(lengths, [-1, 1]))`.
"""

from tf2torch.graph.control_flow import loops_of
from tf2torch.graph.core import Graph, Layer, node_name
from tf2torch.graph.op_table import CONSTANT
from tf2torch.graph.patterns import activations, kernels, normalization, reshaping
from tf2torch.graph.patterns.loops import find_loops
from tf2torch.graph.patterns.matching import Matcher
from tf2torch.graph.patterns.naming import name_layers
from tf2torch.graph.patterns.recurrent import lift_loop
from tf2torch.graph.patterns.rewriting import Rewriter
from tf2torch.graph.patterns.simplify import simplify

__all__ = ["lift"]

# Where several end in the same op, the larger comes first.
_PATTERNS = (
    normalization.batch_norm,
    normalization.group_norm,
    normalization.fused_layer_norm,
    normalization.normalization,
    normalization.rms_norm,
    kernels.kernel_layer,
    kernels.embedding,
    activations.activation,
    activations.leaky_relu,
    activations.prelu,
    activations.dropout,
    reshaping.global_pooling,
    reshaping.zero_padding,
    reshaping.resizing,
    reshaping.repeating,
    reshaping.channels_first_upsampling,
    reshaping.reshape,
    activations.merge,
)


def lift(graph: Graph) -> Graph:
    """A copy of a typed op graph, with layers in the place of the ops that make them up. Other ops stay as they are.

    A weight that such an op reads becomes a Const with that `weight`.
    """
    graph = graph.copy()
    simplify(graph)
    ops, rewriter, in_loop = Matcher(graph), Rewriter(graph), loops_of(graph)
    nodes = list(graph.nodes.values())
    for loop in find_loops(ops, in_loop):
        lift_loop(loop, rewriter)
    fed = graph.downstream(map(node_name, graph.inputs.values()))
    for node in reversed(nodes):  # from the outputs, so that a layer is found before its parts
        is_op = not isinstance(node, Layer) and node.kind not in CONSTANT and node.name not in in_loop
        if is_op and node.types and node.name not in rewriter.removed:
            _lift_op(ops, rewriter, f"{node.name}:0", fed)
    graph.prune()
    ops.state_sizes()
    ops = Matcher(graph)  # a layer may know sizes that its ops did not
    for node in graph.nodes.values():
        ops.learn_sizes(node)
    ops.state_sizes()
    layers = set(rewriter.layers)
    ordered = [node for node in graph.nodes.values() if isinstance(node, Layer) and node in layers]
    _add_momentum(graph, ordered)
    name_layers(graph, ordered)
    graph.prune()
    return graph


def _lift_op(ops: Matcher, rewriter: Rewriter, tensor: str, fed: set[str]) -> None:
    if "float" not in ops.graph.type_of(tensor).dtype:
        return
    for pattern in _PATTERNS:
        for layer in pattern(ops, tensor):
            # Without weights, it is a layer only if it works on the model's inputs.
            if layer.weights or all(node_name(source) in fed for source in layer.inputs):
                layer.name, layer.types = f"{node_name(tensor)}#", [ops.type_of(tensor)]
                if rewriter.replace([layer], {tensor: f"{layer.name}:0"}):
                    return


def _add_momentum(graph: Graph, layers: list[Layer]) -> None:
    """An inference graph does not use it, but the source may have stored it beside the weights."""
    stored = getattr(graph, "layer_settings", {})
    for layer in layers:
        if mean := layer.weights.get("moving_mean"):
            settings = {**(mean.settings or {}), **stored.get(mean.path, {})}
            if "momentum" in settings:
                layer.attrs = {**layer.attrs, "momentum": settings["momentum"]}
