"""Find the arrays in a pickle, and give them the paths that their owner would expect."""

from __future__ import annotations

from typing import Any

from tf2torch.checkpoint import Role, Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.text import some
from tf2torch.readers.pickles.arrays import StoredArray, array_of, bytes_of, is_scalar
from tf2torch.readers.pickles.inert import Call, Key, Name
from tf2torch.readers.pickles.walk import Item, Route, Walk, is_torch_tensor

_NETWORK_CODE = (
    "version", "name", "static_kwargs", "build_module_src", "build_func_name",
    "input_shapes", "output_shapes", "input_names", "output_names",
)  # fmt: skip


class Contents(Walk):
    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self.skipped: list[Route] = []  # the outermost values that hold no array
        self.has_networks = False
        self._met: set[tuple[Route, Call]] = set()

    def visit(self, value: Any, route: Route, role: Role = "weight") -> None:
        if isinstance(value, Call) and (route, value) in self._met:
            return  # some dicts keep each entry as an attribute too
        found, skipped = len(self.items), len(self.skipped)
        super().visit(value, route, role)
        is_empty = value is None or (isinstance(value, dict | list | tuple) and not value)
        if len(self.items) == found and not is_empty:
            self.skipped[skipped:] = [route]

    def visit_container(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...], route: Route, role: Role) -> None:
        if isinstance(value, dict):
            entries = [(_spelling(key), inner) for key, inner in value.items()]
        else:
            entries = _by_name(value) or [(str(at), inner) for at, inner in enumerate(value)]
        for name, inner in entries:
            self.visit(inner, (*route, name), role)

    def visit_call(self, call: Call, route: Route, role: Role) -> None:
        self._met.add((route, call))
        if array := array_of(call):
            self.visit_array(array, route, role)
        elif (value := _tensorflow_value(call)) is not None:
            self.visit(value, route, role)
        elif is_torch_tensor(call):
            self.items.append(Item(route, call, role))
        elif state := _network_state(call):
            self.has_networks |= "build_func_name" in state
            self.foreign[call.name] = None
            for key, inner in state.items():
                if key in ("variables", "components"):
                    self.visit(inner, route, role)
                elif key in _NETWORK_CODE:
                    Walk.visit(self, inner, (*route, key), role)  # the note on Python objects covers these
                else:
                    self.visit(inner, (*route, _spelling(key)), role)
        else:
            super().visit_call(call, route, role)


def _tensorflow_value(call: Call) -> Any:
    """The array in a pickled `tf.Variable` or `tf.Tensor`."""
    match call:
        case Call("functools.partial", (), (Name(kind), (), {"initial_value": value}, _)):
            return value if kind.startswith("tensorflow.") else None
        case Call("tensorflow.python.framework.ops.convert_to_tensor", (value,)):
            return value
    return None


def _network_state(value: Any) -> dict[Any, Any] | None:
    """StyleGAN and ProGAN pickle a network as its name, its own variables and its named components."""
    match value:
        case Call(arguments=(), state={"name": str(), "variables": list()} as state) if not value.items:
            found: dict[Any, Any] = state
            return found
    return None


def _by_name(values: list[Any] | tuple[Any, ...]) -> list[tuple[str, Any]] | None:
    """A list of `(name, array)` pairs or of networks goes by those names, if no two are the same."""
    entries = []
    for value in values:
        if state := _network_state(value):
            entries.append((state["name"], value))
        elif isinstance(value, list | tuple) and len(value) == 2 and (name := _text(value[0])):
            entries.append((name, value[1]))
        else:
            return None
    return entries if len(dict(entries)) == len(entries) else None


def _spelling(key: Any) -> str:
    if not isinstance(key, Key):
        return str(key)
    parts = key.value if isinstance(key.value, tuple) and len(key.value) <= 32 else (key.value,)
    texts = [str(part) if _is_short_number(part) else _text(part) for part in parts]
    return "/".join(text for text in texts if text) if texts and all(texts) else str(key)


def _is_short_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)


def _text(value: Any) -> str | None:
    """A name may be text, bytes or one of NumPy's strings or integers."""
    match value:
        case str():
            return value
        case bytes() | Call("_codecs.encode", (str(), "latin1")):
            return bytes_of(value, None).decode("utf-8", "surrogateescape")
        case Call(_, (_, str() | bytes() | Call(arguments=(str(), _)))) if is_scalar(value):
            return _scalar_text(array_of(value))
    return None


def _scalar_text(scalar: StoredArray | None) -> str | None:
    if scalar is None or scalar.element.dtype.kind not in ("string", "int"):
        return None
    name = scalar.decode(bytes_of(scalar.data, None)).item()
    return name.decode("utf-8", "surrogateescape") if isinstance(name, bytes) else str(name)


def alias_layer_lists(tensors: list[Tensor]) -> list[str]:
    """Let recipes read a layer that is stored as a list, such as `[W, b]`. Returns a note if any list got aliases.

    The shapes must show which tensor is which. A norm's vectors look alike, so they keep their positions.
    """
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
