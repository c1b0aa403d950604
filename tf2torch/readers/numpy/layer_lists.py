"""Let recipes read a layer that is stored as a list, such as `{"conv1": [W, b]}`.

Only lists whose shapes show which tensor is which get aliases. A norm's vectors look alike, so they keep positions.
"""

from tf2torch.checkpoint import Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.text import some


def alias_layer_lists(tensors: list[Tensor]) -> list[str]:
    """Returns a note if any list got aliases."""
    layers: dict[str, dict[str, Tensor]] = {}
    for tensor in tensors:
        layer, _, name = tensor.path.rpartition("/")
        layers.setdefault(layer, {})[name] = tensor
    named = []
    for layer, parts in layers.items():
        listed = [parts[str(at)] for at in range(len(parts)) if str(at) in parts]
        if not layer or len(listed) < len(parts) or any(tensor.dtype.kind != "float" for tensor in listed):
            continue
        if names := _names([tensor.shape for tensor in listed]):
            for tensor, name in zip(listed, names, strict=True):
                tensor.aliases = (f"{layer}/{name}",)
            named.append(layer)
    if not named:
        return []
    return [
        f"The lists under {some(named)} have no names. Recipes take their kernels and biases by shape, "
        "and expect TensorFlow's order of axes and gates, which the file does not state."
    ]


def _names(shapes: list[Shape]) -> tuple[str, ...]:
    match shapes:
        case [(_, _, *_)]:
            return ("weights",)
        case [kernel, (size,)] if size in _bias_sizes(kernel):
            return ("kernel", "bias")
        case [(size,), kernel] if size in _bias_sizes(kernel):
            return ("bias", "kernel")
        case [(_, width), (units, same), bias] if width == same and width in (units, 3 * units, 4 * units):
            if bias == (width,) or (bias == (2, width) and width == 3 * units):
                return ("kernel", "recurrent_kernel", "bias")
    return ()


def _bias_sizes(kernel: Shape) -> tuple[int, ...]:
    """A convolution may also be transposed or depthwise."""
    if len(kernel) > 2:
        return kernel[-1], kernel[-2], kernel[-2] * kernel[-1]
    return kernel[1:]
