"""The compiled kernels, which an install without a C compiler lacks.

Each fills its target and returns True, or returns False and leaves the work to NumPy. The bytes are the same.
"""

from importlib import import_module
from typing import Any

from tf2torch.common.dtypes import Array

try:
    compiled: Any = import_module("tf2torch.plan._kernels")
except ImportError:
    compiled = None
if not hasattr(compiled, "to_bfloat16"):  # a checkout's build can be older than its source
    compiled = None


def transpose(target: Array, source: Array) -> bool:
    return bool(compiled and compiled.transpose(target, source))


def to_float16(target: Array, source: Array) -> bool:
    """From float32. It declines unless every result is finite, so NaN and overflow are dealt with in one place."""
    return bool(compiled and compiled.to_float16(target, source))


def to_bfloat16(target: Array, source: Array) -> bool:
    """The same, into 16-bit integers."""
    return bool(compiled and compiled.to_bfloat16(target, source))
