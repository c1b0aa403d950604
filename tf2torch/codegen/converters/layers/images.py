"""Layers that prepare images and sound."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.ops.images import resized
from tf2torch.codegen.converters.windows import image, padded
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import Code, call, code, shortest, subscript
from tf2torch.codegen.values import Term, Value
from tf2torch.graph import Layer, TensorType


@layer("Rescaling", "scale offset")
def rescaling(b: Builder, node: Layer) -> Value:
    x = result = b.real()
    for kind, name, neutral in (("Mul", "scale", 1), ("AddV2", "offset", 0)):
        given = getattr(node.attrs[name], "values", node.attrs[name])
        if isinstance(given, list):
            result = b.value(b.op(kind, result, b.constant(given, "float32", f"{node.origin}_{name}"), like=x))
        elif name == "scale" and 0 < given < 1 and round(1 / given, 1) == round(1 / given, 9):
            result = b.each("x / divisor", result, divisor=round(1 / given, 1))
        elif given != neutral:
            result = b.value(b.op(kind, result, shortest(float(given)), like=x))
    return replace(result, mask=x.mask if node.is_keras3 else None)


def _fixed_size(x: Value) -> tuple[int, int]:
    height, width = (x.torch_shape or ())[2:]
    if height is None or width is None:
        raise Unsupported("the size of its input is not known. Pass --input-shape")
    return height, width


def _centre(x: Value, size: tuple[int, int], wanted: tuple[int, int]) -> Code:
    starts = [(given - own) // 2 for given, own in zip(size, wanted, strict=True)]
    return subscript(x, ..., *(slice(start, start + own) for start, own in zip(starts, wanted, strict=True)))


def _to_aspect_ratio(x: Value, height: int, width: int) -> Code:
    given = _fixed_size(x)
    return _centre(
        x, given, (max(min(given[0], given[1] * height // width), 1), max(min(given[1], given[0] * width // height), 1))
    )


@layer(
    "Resizing",
    "height width interpolation crop_to_aspect_ratio pad_to_aspect_ratio fill_value antialias data_format",
    only={"fill_mode": "constant"},
)
def resizing(b: Builder, node: Layer) -> Value:
    x, settings = image(b), node.attrs
    height, width, source = settings["height"], settings["width"], x.code
    if settings.get("crop_to_aspect_ratio"):
        source = _to_aspect_ratio(x, height, width)
    elif settings.get("pad_to_aspect_ratio"):
        given = _fixed_size(x)
        extra = max(given[1] * height // width - given[0], 0) // 2, max(given[0] * width // height - given[1], 0) // 2
        source = padded(b, x, [(size, size) for size in extra], value=settings["fill_value"]).code
    return b.result(
        resized(source, [height, width], settings["interpolation"], settings.get("antialias", False)), x.permuted
    )


@layer("CenterCrop RandomCrop", "height width data_format rng_type", only={"training": False})
def crop(b: Builder, node: Layer) -> Value:
    x, wanted = image(b), (node.attrs["height"], node.attrs["width"])
    if node.kind == "RandomCrop":
        b.remark("Random changes to images in training are not carried")
        if node.is_keras3:
            return x
    elif all(own <= size for own, size in zip(wanted, _fixed_size(x), strict=True)):
        return b.result(_centre(x, _fixed_size(x), wanted), x.permuted)
    return b.result(resized(_to_aspect_ratio(x, *wanted), list(wanted), "bilinear"), x.permuted)


@layer("AutoContrast", "value_range data_format")
def auto_contrast(b: Builder, node: Layer) -> Value:
    x, (low, high) = image(b), node.attrs["value_range"]
    least, most = (b.assign(code(f"x.{name}((2, 3), keepdim=True)", x=x), name[1:]) for name in ("amin", "amax"))
    formula = "((x - least) / (most - least)).nan_to_num() * span" + (" + low" if low else "")
    return b.each(formula, x, least=least, most=most, span=high - low, low=low)


@layer(
    "MelSpectrogram",
    "fft_length sequence_stride sequence_length window sampling_rate num_mel_bins min_freq max_freq power_to_db top_db "
    "mag_exp min_power ref_power",
)
def mel_spectrogram(b: Builder, node: Layer) -> Value:
    given = node.attrs
    if given["window"] not in ("hann", "hamming"):
        raise Unsupported(f"there is no translation of window={given['window']!r:.40}")
    keywords: dict[str, Any] = {
        "window": given["window"],
        "window_length": given["sequence_length"] or given["fft_length"],
        "sample_rate": given["sampling_rate"],
        "band": (given["min_freq"], given["max_freq"] or given["sampling_rate"] / 2),
        "power": given["mag_exp"],
    }
    if given["power_to_db"]:
        keywords |= {name: given[name] for name in ("top_db", "min_power", "ref_power")}
    sizes = given["fft_length"], given["sequence_stride"], given["num_mel_bins"]
    return b.result(call(b.module("tf2torch.nn.MelSpectrogram", *sizes, **keywords), b.plain(b.real())))


_SPECTRA = {
    "real": "real",
    "imag": "imag",
    "stft": "torch.cat([real, imag], -1)",
    "angle": "torch.atan2(imag, real)",
    "magnitude": "torch.sqrt((real**2 + imag**2).clamp(min=1e-7))",
    "log": "torch.log((real**2 + imag**2).clamp(min=1e-7)) / 2",
}


@layer(
    "STFTSpectrogram",
    "frame_length frame_step fft_length mode window periodic scaling padding expand_dims",
    only={"data_format": "channels_last"},
)
def stft_spectrogram(b: Builder, node: Layer) -> Term:
    """Its kernels are weights, and hold the window and the scaling."""
    given, x = node.attrs, b.channels_first(b.real(0, 3))
    if given["mode"] not in (*_SPECTRA, "psd"):
        raise Unsupported(f"there is no translation of mode={given['mode']!r:.40}")
    if len(node.weights) != (1 if given["mode"] in ("real", "imag") else 2):
        raise Unsupported("the file does not hold its kernels")
    if given["padding"] == "same":
        x = b.each("tf2torch.nn.pad_same(x, [length], step)", x, length=given["frame_length"], step=given["frame_step"])
    frames = b.assign(
        code("x.unfold(2, length, step)", x=x, length=given["frame_length"], step=given["frame_step"]), "frames"
    )
    kernels = dict(zip(("imag",) if given["mode"] == "imag" else ("real", "imag"), node.weights, strict=False))
    parts = {
        part: b.assign(code("frames @ kernel[:, 0]", frames=frames, kernel=b.plain(b.weight(name))), part)
        for part, name in kernels.items()
    }
    if given["mode"] == "psd":
        formula = "F.pad((real**2 + imag**2)[..., 1:-1], (1, 1)) + real**2 + imag**2"
    else:
        formula = _SPECTRA[given["mode"]]
    result = b.let(code(formula, **parts), TensorType("float32", (None,) * 4), (0, 3, 1, 2))
    return (
        b.result(result.code, result.permuted)
        if given["expand_dims"]
        else b.result(code("x.transpose(1, 2).flatten(2)", x=result))
    )
