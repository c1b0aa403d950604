"""Name the numbered variables of a built-in layer. Keras 3's layout stores only their order."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.common.boxes import Shape, leading_tile
from tf2torch.common.errors import SourceError
from tf2torch.readers.keras.config import snake_case
from tf2torch.recipes.spellings import RENORM

NOT_TRAINED = frozenset({"moving_mean", "moving_variance", "mean", "variance", "count", "vector_u", *RENORM})

# The variables of the classes that no recipe serves, as `Recipe.keras` spells them.
_WITHOUT_RECIPE: dict[str, tuple[str, ...]] = {
    r"locally_connected[12]d": ("kernel", "bias?use_bias"),
    r"reversible_embedding": ("embeddings", "reverse_embeddings?untied"),
    r"normalization": ("mean", "variance", "count"),
    r"spectral_normalization": ("kernel?holds_kernel", "vector_u"),
    r"attention": ("scale?use_scale", "concat_score_weight?concat"),
    r"additive_attention": ("scale",),
    r"random_fourier_features": ("kernel_scale", "unscaled_kernel", "bias"),
}
_GATES = {"simple_rnn_cell": 1, "gru_cell": 3, "lstm_cell": 4, "conv_lstm_cell": 4, "cu_dnngru": 3, "cu_dnnlstm": 4}
_FLOAT8_STATE = (
    "inputs_scale", "inputs_amax_history", "kernel_scale", "kernel_amax_history", "outputs_grad_scale",
    "outputs_grad_amax_history",
)  # fmt: skip


def is_known_class(kind: str) -> bool:
    return bool(_variables_of(kind))


@cache
def _variables_of(kind: str) -> tuple[str, ...]:
    from tf2torch.recipes import RECIPES  # a file that stores its weights' names is listed sooner without it

    for recipe in RECIPES.values():
        for classes, variables in recipe.keras.items():
            if kind in map(snake_case, classes.split()):
                return variables
    return next((names for pattern, names in _WITHOUT_RECIPE.items() if re.fullmatch(pattern, kind)), ())


def weight_names(kind: str, options: Mapping[str, Any], tensors: Sequence[Tensor]) -> list[str] | None:
    """None unless exactly one reading fits the class, its options and the shapes."""
    variables = _variables_of(kind)
    if not variables:
        return None
    if options and "gamma?scale" in variables and "center" not in options:
        return None  # somebody's own class under a built-in's name, in a config that gives no module
    if kind in ("dense", "einsum_dense", "embedding") and (quantized := _quantized(kind, options, tensors)):
        return quantized
    if not fits_config(kind, options, tensors):
        return None
    settings = {"": True, "renorm": len(tensors) == len(variables)} | _settings(options)
    conditions = dict(variable.partition("?")[::2] for variable in variables)
    choices = [
        [(name,)] if settings.get(option) is True else [()] if settings.get(option) is False else [(name,), ()]
        for name, option in conditions.items()
    ]
    readings = ([name for choice in chosen for name in choice] for chosen in product(*choices))
    fitting = [names for names in readings if len(names) == len(tensors) and _fits(kind, names, tensors)]
    return fitting[0] if len(fitting) == 1 else None


def fits_config(kind: str, options: Mapping[str, Any], tensors: Sequence[Tensor]) -> bool:
    """False if the first variable does not have the sizes that the config gives. Quantised ones may be packed."""
    if not tensors or len(tensors[0].shape) < 2 or any(tensor.dtype.kind != "float" for tensor in tensors):
        return True
    shape, sizes = tensors[0].shape, {}
    if kind == "dense":
        sizes = {"units": shape[-1]}
    elif kind == "embedding":
        sizes = {"output_dim": shape[-1]}
    elif kind in _GATES:
        sizes = {"units": shape[-1] // _GATES[kind]}
    elif re.fullmatch(r"conv[123]d(_transpose)?", kind):
        sizes = {"filters": shape[-2 if kind.endswith("transpose") else -1]}
    return all(options[name] == size for name, size in sizes.items() if isinstance(options.get(name), int))


def _settings(options: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(options)
    if "score_mode" in options:
        settings["concat"] = options["score_mode"] == "concat"
    if options.get("rms_scaling") is True:
        settings.update(scale=True, center=False)
    return settings


def _fits(kind: str, names: list[str], tensors: Sequence[Tensor]) -> bool:
    if any((tensor.dtype.kind == "float") == (name == "count") for name, tensor in zip(names, tensors, strict=True)):
        return False
    shapes = {name: tensor.shape for name, tensor in zip(names, tensors, strict=True)}
    first, bias = tensors[0].shape, shapes.get("bias")
    if kind == "einsum_dense":
        return True
    if any(len(shape) < 2 for name, shape in shapes.items() if name.endswith(("kernel", "embeddings"))):
        return False
    if kind == "normalization":
        return first == shapes["variance"] and not shapes["count"]
    if kind.endswith("_normalization") and kind != "spectral_normalization":
        return len(set(shapes.values())) == 1
    if kind.endswith("attention"):
        return all(len(shape) <= (kind == "additive_attention") for shape in shapes.values())
    if kind in _GATES:
        *_, units, width = shapes["recurrent_kernel"]
        return width == first[-1] == _GATES[kind] * units
    if kind.endswith("embedding"):
        return len(first) == 2 and shapes.get("reverse_embeddings", first[::-1]) == first[::-1]
    if "pointwise_kernel" in shapes:
        return _is_separable(first, shapes["pointwise_kernel"], bias)
    if "depthwise_kernel" in shapes:
        return bias in (None, (prod(first[-2:]),))
    if re.fullmatch(r"dense|conv[123]d(_transpose)?", kind):
        return bias in (None, (first[-2 if kind.endswith("transpose") else -1],))
    return True


def _is_separable(depthwise: Shape, pointwise: Shape, bias: Shape | None = None) -> bool:
    inputs = (*[1] * (len(depthwise) - 2), prod(depthwise[-2:]))
    return len(depthwise) > 2 and pointwise[:-1] == inputs and bias in (None, pointwise[-1:])


def _quantized(kind: str, options: Mapping[str, Any], tensors: Sequence[Tensor]) -> list[str] | None:
    """The names of an int8 or float8 layer. Packed four-bit kernels are not plain kernels, and get no name."""
    main = "embeddings" if kind == "embedding" else "kernel"
    policy, first, extra = str(options.get("dtype")), tensors[0], []
    if first.dtype.name == "int8" and len(first.shape) > 1 and "int8" in policy:
        extra = [f"{main}_scale"]
    elif "float8" in policy:
        extra = list(_FLOAT8_STATE)
    biases = len(tensors) - len(extra) - 1
    return [main, *["bias"] * biases, *extra] if extra and biases in (0, 1) else None


def names_by_shape(tensors: Sequence[Tensor]) -> list[tuple[str, ...]]:
    """Aliases for a layer of unknown class, only where no two of its variables could be swapped."""
    shapes = [tensor.shape for tensor in tensors]
    if not shapes or len(shapes[0]) < 2 or any(tensor.dtype.kind != "float" for tensor in tensors):
        return []
    if len(shapes) == 1:
        return [("kernel", "embeddings")]
    kernel, second = shapes[:2]
    outputs = [kernel[-1:], kernel[-2:-1], *([kernel[-2:], (prod(kernel[-2:]),)] if len(kernel) > 2 else [])]
    if len(shapes) == 2 and second in outputs:
        return [("kernel",), ("bias",)]
    if len(shapes) <= 3 and kernel != second and _is_separable(*shapes):
        return [(name,) for name in ("depthwise_kernel", "pointwise_kernel", "bias")[: len(shapes)]]
    return []


def could_be_swapped(tensors: Sequence[Tensor]) -> bool:
    """Whether only their order tells two of the variables apart."""
    return len({tensor.shape for tensor in tensors}) < len(tensors)


def looks_swapped(named: Mapping[str, Tensor]) -> bool:
    """Whether a normalisation's values plainly belong under each other's names.

    A scale starts at 1 and an offset at 0, and a variance is never negative.
    """
    for positive, signed in (("gamma", "beta"), ("moving_variance", "moving_mean")):
        if positive in named and signed in named:
            first, second = _peek(named[positive]), _peek(named[signed])
            if len(first) >= 12 and min(second) > 0 and 4 * sum(value < 0 for value in first) >= len(first):
                return True
            if positive == "gamma" and len(first) >= 3 and max(map(abs, first)) < 0.4 and min(second) > 0.6:
                return True
    return False


def _peek(tensor: Tensor) -> list[float]:
    """The first values, without a zip's checksum, which would read the whole file. Later reads report damage."""
    unchecked = replace(tensor, storage=getattr(tensor.storage, "inner", tensor.storage))
    try:
        values = unchecked.read(tuple((0, size) for size in leading_tile(tensor.shape, 256))) if tensor.size else None
    except SourceError:
        values = None
    return [0.0] if values is None else [float(value) for value in values.flat]
