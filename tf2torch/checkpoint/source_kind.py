"""The kinds of source. Code chooses by these; `Checkpoint.kind` is only for display."""

from enum import Enum


class SourceKind(Enum):
    TF1_CHECKPOINT = "TF1 checkpoint"
    TF2_CHECKPOINT = "TF2 checkpoint"
    V1_CHECKPOINT = "V1 checkpoint"
    SAVED_MODEL = "SavedModel"
    FROZEN_GRAPH = "frozen graph"
    UNFROZEN_GRAPH = "unfrozen graph"
    KERAS_ARCHIVE = "Keras archive"
    KERAS_HDF5 = "Keras HDF5"
    KERAS_WEIGHTS = "Keras weights"
    SHARDED_KERAS_WEIGHTS = "sharded Keras weights"
    TFJS_GRAPH = "TF.js graph model"
    TFJS_LAYERS = "TF.js layers model"
    TFLITE = "TFLite model"
    NUMPY = "NumPy dump"
    SAFETENSORS = "safetensors"
    TORCH_FILE = "torch file"
    OTHER = "tensors"  # which nothing but our own reader can load

    @property
    def is_torch(self) -> bool:
        return self in (SourceKind.SAFETENSORS, SourceKind.TORCH_FILE)
