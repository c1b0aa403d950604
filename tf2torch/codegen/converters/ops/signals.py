"""Fourier transforms and audio features."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import op
from tf2torch.codegen.syntax import call, shortest
from tf2torch.codegen.values import Value
from tf2torch.graph import Node


@op("FFT IFFT RFFT IRFFT FFT2D IFFT2D RFFT2D IRFFT2D")
def fourier(b: Builder, node: Node) -> Value:
    sizes = b.sizes(1) if len(node.inputs) > 1 else []
    name = node.kind.lower().removesuffix("d")
    return b.result(call(f"torch.fft.{name}", b.plain(), *([tuple(sizes)] if len(sizes) > 1 else sizes)))


@op("AudioSpectrogram", "window_size stride magnitude_squared")
def audio_spectrogram(b: Builder, node: Node) -> Value:
    sizes, squared = (node.attrs["window_size"], node.attrs["stride"]), node.attrs.get("magnitude_squared", False)
    return b.result(call("tf2torch.nn.audio_spectrogram", b.plain(), *sizes, squared=squared))


@op("Mfcc", "upper_frequency_limit lower_frequency_limit filterbank_channel_count dct_coefficient_count")
def mfcc(b: Builder, node: Node) -> Value:
    given = node.attrs
    band = shortest(given.get("lower_frequency_limit", 20.0)), shortest(given.get("upper_frequency_limit", 4000.0))
    counts = {
        "channels": given.get("filterbank_channel_count", 40),
        "coefficients": given.get("dct_coefficient_count", 13),
    }
    return b.result(call("tf2torch.nn.mfcc", b.plain(), b.sizes(1)[0], band, **counts))
