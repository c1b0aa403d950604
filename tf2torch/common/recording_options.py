"""The options that say how a TensorFlow model is run. A new option is a field here and a flag in `cli/options.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, eq=False)
class RecordingOptions:
    """Each field is a keyword of `record`, `verify`, `infer_mapping` and `migrate`."""

    inputs: Any = None  # an array, a list or dict of arrays, or a .npy or .npz file
    input_shape: Any = None  # one shape, or one for each input
    tf_model: Any = None  # a live model, a function that builds one, a SPEC or a .json file
    tf_model_args: Mapping[str, Any] | Sequence[Any] | None = None
    outputs: str | Sequence[str] | None = None
    signature: str | None = None
    seed: int = 0
    allow_code: bool = False
    input_tensors: str | Sequence[str] | None = None  # of a graph, to feed in place of what computes them

    @property
    def fed_tensors(self) -> list[str]:
        return [self.input_tensors] if isinstance(self.input_tensors, str) else list(self.input_tensors or ())

    @property
    def output_tensors(self) -> list[str]:
        return [self.outputs] if isinstance(self.outputs, str) else list(self.outputs or ())

    @property
    def any_given(self) -> bool:
        values = (getattr(self, field.name) for field in fields(self))
        return any(value is not None and not (isinstance(value, int) and not value) for value in values)
