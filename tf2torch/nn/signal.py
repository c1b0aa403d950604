"""TensorFlow's and Keras' audio features."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def _mel(hertz: Tensor) -> Tensor:
    return 1127 * torch.log1p(hertz / 700)


def _mel_filters(bins: int, channels: int, sample_rate: float, low: float, high: float) -> Tensor:
    """Triangles of shape (bins, channels), evenly spaced on the mel scale. The constant bin counts for nothing."""
    mels = _mel(torch.linspace(0, sample_rate / 2, bins, dtype=torch.float64))[:, None]
    first, last = _mel(torch.tensor([low, high], dtype=torch.float64)).tolist()
    edges = torch.linspace(first, last, channels + 2, dtype=torch.float64)
    filters = (1 - (mels - edges[1:-1]).abs() / (edges[1] - edges[0])).clamp(min=0)
    return functional.pad(filters[1:], (0, 0, 1, 0)).float()


class MelSpectrogram(nn.Module):
    """Keras' MelSpectrogram, (N, samples) -> (N, mel_bins, frames). With `top_db`, it gives decibels."""

    window: Tensor
    filters: Tensor

    def __init__(
        self,
        fft_length: int,
        stride: int,
        mel_bins: int,
        *,
        window: str,
        window_length: int,
        sample_rate: float,
        band: tuple[float, float],
        power: float,
        top_db: float | None = None,
        min_power: float = 1e-10,
        ref_power: float = 1,
    ) -> None:
        super().__init__()
        self.fft_length, self.stride, self.power = fft_length, stride, power
        self.top_db, self.min_power, self.ref_power = top_db, min_power, ref_power
        make_window = {"hann": torch.hann_window, "hamming": torch.hamming_window}[window]
        # TensorFlow's window of an odd length is never periodic.
        self.register_buffer("window", make_window(window_length, window_length % 2 == 0), persistent=False)
        filters = _mel_filters(fft_length // 2 + 1, mel_bins, sample_rate, *band)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        spectrum = torch.stft(input, self.fft_length, self.stride, len(self.window), self.window, return_complex=True)
        mels = self.filters.T @ spectrum.abs() ** self.power
        if self.top_db is None:
            return mels
        decibels = 10 * (mels.clamp(min=self.min_power).log10() - math.log10(max(abs(self.ref_power), self.min_power)))
        return decibels.maximum(decibels.max() - self.top_db)


def audio_spectrogram(audio: Tensor, window_size: int, stride: int, squared: bool) -> Tensor:
    """The op AudioSpectrogram, (samples, channels) -> (channels, frames, bins)."""
    frames = audio.T.unfold(1, window_size, stride) * torch.hann_window(window_size, device=audio.device)
    magnitude: Tensor = torch.fft.rfft(frames, 1 << (window_size - 1).bit_length()).abs()
    return magnitude**2 if squared else magnitude


def mfcc(power: Tensor, sample_rate: int, band: tuple[float, float], channels: int, coefficients: int) -> Tensor:
    """The op Mfcc, (..., bins) -> (..., coefficients)."""
    bins = power.shape[-1]
    filters = _mel_filters(bins, channels, sample_rate, *band)
    filters[: int(1.5 + band[0] * 2 * (bins - 1) / sample_rate)] = 0  # the op skips the bin next to the low edge
    angles = torch.outer(torch.arange(channels) + 0.5, torch.arange(coefficients) * math.pi / channels)
    cosines = math.sqrt(2 / channels) * angles.cos()
    return (power.sqrt() @ filters.to(power)).clamp(min=1e-12).log() @ cosines.to(power)
