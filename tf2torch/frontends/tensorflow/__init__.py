"""Record a TensorFlow model. Every kind of source becomes one flat graph, run on the checkpoint's values."""

from tf2torch.frontends.tensorflow.recorder import record_trace

__all__ = ["record_trace"]
