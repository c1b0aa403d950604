"""Keras 1's classes and settings, in Keras 2's words."""

import re
from typing import Any

from tf2torch.importers.keras.defaults import spatial_rank
from tf2torch.importers.keras.values import as_list

Settings = dict[str, Any]
MARKS = frozenset({"nb_filter", "border_mode", "inner_init", "input_dtype", "W_regularizer"})  # no later Keras has them
_CLASSES = {"Deconvolution2D": "Conv2DTranspose", "TimeDistributedDense": "Dense"}
_NAMES = {
    "nb_filter": "filters", "border_mode": "padding", "bias": "use_bias", "filter_length": "kernel_size",
    "subsample": "strides", "subsample_length": "strides", "atrous_rate": "dilation_rate", "pool_length": "pool_size",
    "stride": "strides", "length": "size", "p": "rate", "sigma": "stddev", "inner_activation": "recurrent_activation",
    "dropout_W": "dropout", "dropout_U": "recurrent_dropout", "W_regularizer": "kernel_regularizer",
    "U_regularizer": "recurrent_regularizer", "b_regularizer": "bias_regularizer", "W_constraint": "kernel_constraint",
    "b_constraint": "bias_constraint",
}  # fmt: skip
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}


def from_keras1(kind: str, stored: Settings) -> tuple[str, Settings]:
    kind = _CLASSES.get(kind) or kind.removeprefix("Atrous").replace("Convolution", "Conv")
    settings = {_NAMES.get(key, key): value for key, value in stored.items() if not re.fullmatch(r"(.*_)?init", key)}
    settings.pop("input_dtype", None)
    if window := [key for key in ("kernel_dim1", "kernel_dim2", "kernel_dim3", "nb_row", "nb_col") if key in settings]:
        settings["kernel_size"] = [settings.pop(key) for key in window]
    if ordering := settings.pop("dim_ordering", None):
        settings["data_format"] = {"th": "channels_first", "tf": "channels_last"}.get(ordering, ordering)
    if kind == "Embedding":
        for penalty in ("regularizer", "constraint"):
            settings[f"embeddings_{penalty}"] = settings.pop(f"kernel_{penalty}", None)
        if not settings.get("dropout"):
            settings.pop("dropout", None)
    elif "output_dim" in settings:
        settings["units"] = settings.pop("output_dim")
    if kind == "Conv2DTranspose" and (shape := settings.pop("output_shape", None)):
        settings["output_size"] = shape[-2:] if ordering == "th" else shape[-3:-1]
    if kind.startswith("ZeroPadding"):
        settings["padding"] = _padding(settings.get("padding", 1), spatial_rank(kind))
    return kind, settings


def from_merge(stored: Settings) -> tuple[str, Settings]:
    """Keras 2.0 and 2.1 still wrote this class. One that merges with the user's function stays as it is."""
    mode = stored["mode"]
    if stored.get("mode_type", "raw") != "raw" or stored.get("output_mask") is not None:
        return "Merge", stored
    if mode == "concat":
        return "Concatenate", {"axis": stored.get("concat_axis", -1)}
    if mode == "dot":
        return "Dot", {"axes": stored.get("dot_axes", -1)}
    # The mode `cos` has another epsilon and one more axis than Dot gives.
    return (_MERGES[mode], {}) if mode in _MERGES else ("Merge", stored)


def mark_theano_padding(settings: Settings) -> None:
    """The backends are sure to agree only on an odd window that moves by one."""
    window = settings.get("kernel_size") or settings.get("pool_size")
    if settings.get("padding") != "same" or not window:
        return
    if any(size % 2 == 0 for size in as_list(window)) or max(as_list(settings.get("strides") or 1)) > 1:
        settings["theano_padding"] = True


def _padding(stored: Any, rank: int) -> Any:
    if isinstance(stored, dict):
        sides = ("top", "bottom", "left", "right")[-2 * rank :]
        stored = [stored.get(f"{side}_pad", 0) for side in sides]
    if rank == 2 and isinstance(stored, list) and len(stored) == 4:
        return [stored[:2], stored[2:]]
    return stored
