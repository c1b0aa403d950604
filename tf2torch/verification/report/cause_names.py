"""The causes that a finding can name."""

from typing import Literal

# A fix for one of these changes the torch model's code, and none of its weights.
CodeCause = Literal[
    "epsilon", "padding", "stride", "dilation", "pooling", "activation", "resize", "depth_to_space", "lrn", "mask",
    "state", "clip", "stft", "attention_scale", "normalization", "constant",
]  # fmt: skip
Cause = Literal[
    CodeCause, "layout", "flatten_order", "swapped_weights", "gate_order", "forget_bias", "reset_after", "heads",
    "groups", "wiring", "input", "training_mode", "weights", "bucket_edges", "unknown",
]  # fmt: skip
