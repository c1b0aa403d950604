"""The op graph and the layer graph of a TFLite model. Neither needs TensorFlow."""

from tf2torch.importers.tflite.layers import layer_graph
from tf2torch.importers.tflite.ops import Subgraph, op_graph

__all__ = ["Subgraph", "layer_graph", "op_graph"]
