"""Run a TFLite model with TFLite's own interpreter.

The outputs come from the file as it is. The values before them come from its float twin: the same file without
quantisation, and with each fused activation as an op of its own. So a port's layers are compared at float precision,
and only its outputs need an allowance for quantisation.
"""

from tf2torch.importers.tflite_runner.program import open_tflite

__all__ = ["open_tflite"]
