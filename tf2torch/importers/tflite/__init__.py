"""The op graph and the layer graph of a TFLite model. Neither needs TensorFlow."""

from tf2torch.importers.tflite.layers import layer_graph
from tf2torch.importers.tflite.ops import op_graph

__all__ = ["layer_graph", "op_graph"]
