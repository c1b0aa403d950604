"""The layout of convolution kernels from Keras 1, and from any Keras that ran on Theano."""

import re
from collections.abc import Mapping, Sequence

from tf2torch.checkpoint import Tensor, layouts
from tf2torch.common.text import some
from tf2torch.readers.keras.config import LayerConfig

# Keras mirrors a depthwise kernel itself before Theano does, so that one is stored as TensorFlow's is.
_KERNEL = re.compile(r"(recurrent_)?kernel|[WU]_[ifco]")
_KERAS1_KERNEL = re.compile(rf"{_KERNEL.pattern}|(depth|point)wise_kernel")


def mark_kernels(weights: Mapping[Tensor, Sequence[LayerConfig]], keras1: bool, theano: bool) -> list[str]:
    """Each weight comes with the configs around it. Returns what the user should know."""
    by_path = {tensor.path: tensor for tensor in weights}
    kernels = {}
    for tensor, configs in weights.items():
        scope, _, name = tensor.path.rpartition("/")
        config, bias = configs[-1] if configs else None, by_path.get(f"{scope}/bias")
        is_local = config.kind.startswith("locally") if config else bias is not None and len(bias.shape) > 1
        is_kernel = (_KERAS1_KERNEL if keras1 else _KERNEL).fullmatch(name) and not is_local
        if is_kernel and len(tensor.shape) in ((4, 5) if keras1 else (3, 4, 5)):
            kernels[tensor] = _ordering(tensor, bias, config)
    # Nearly every model has one ordering throughout. With no sign of it, only TensorFlow has a habit to go by.
    shown = {ordering for ordering in kernels.values() if ordering} or {"" if theano else "tf"}
    common = shown.pop() if len(shown) == 1 else ""
    for tensor, ordering in kernels.items():
        window = ("dhw" if theano else "DHW")[5 - len(tensor.shape) :]
        if keras1:
            tensor.layout = {"tf": f"{window}IO", "th": f"OI{window}"}.get(ordering or common, layouts.UNKNOWN)
        elif theano:
            tensor.layout = f"{window}.."
    return _notes(list(kernels), theano)


def _ordering(kernel: Tensor, bias: Tensor | None, config: LayerConfig | None) -> str:
    """Keras 1's word for where the outputs are: `th` for first, `tf` for last, and nothing if that is not shown."""
    if config and config.options.get("dim_ordering") in ("th", "tf"):
        return str(config.options["dim_ordering"])
    if bias is None or kernel.shape[0] == kernel.shape[-1]:
        return ""
    return {kernel.shape[:1]: "th", kernel.shape[-1:]: "tf"}.get(bias.shape, "")


def _notes(kernels: list[Tensor], theano: bool) -> list[str]:
    notes = []
    if theano and kernels:
        notes.append(
            f"Theano wrote this file, and its convolutions mirror their kernels: {some(t.path for t in kernels)}. "
            "The convolution recipes undo that. A rule without `layer` sees a kernel as stored, and needs a `flip` "
            "of each axis of its window."
        )
    if first := [tensor.path for tensor in kernels if tensor.layout.startswith("OI")]:
        notes.append(f"These kernels are stored as (out, in, window), which the recipes allow for: {some(first)}.")
    if unknown := [tensor.path for tensor in kernels if tensor.layout == layouts.UNKNOWN]:
        notes.append(
            f"Keras 1 stored kernels as (out, in, window) or (window, in, out), and the file does not show which for "
            f"{some(unknown)}. Map them without `layer`, with a `rearrange`."
        )
    return notes
