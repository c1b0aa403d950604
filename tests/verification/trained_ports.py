"""Torch ports of trained models in the corpus, written from their graphs."""

import torch
from torch import nn
from torch.nn import functional as F

from tf2torch import nn as tf_nn

XCEPTION_RULES = """
rules:
  - {from: "conv2d_{i}", to: "convs.{i-1}", layer: conv}
  - {from: "separable_conv2d_{i}", to: "separable.{i-1}", layer: separable_conv}
  - {from: "batch_normalization_{i}", to: "norms.{i-1}", layer: batch_norm}
"""


class MiniXception(nn.Module):
    def __init__(self):
        super().__init__()
        stages = [(8, 16), (16, 32), (32, 64), (64, 128)]
        plain = [(1, 8, 3, 1), (8, 8, 3, 1), *((i, o, 1, 2) for i, o in stages)]
        self.convs = nn.ModuleList(
            [*(nn.Conv2d(*sizes, bias=False) for sizes in plain), nn.Conv2d(128, 7, 3, padding=1)]
        )
        self.separable = nn.ModuleList(
            tf_nn.SeparableConv2d(inputs, o, 3, padding="same", bias=False) for i, o in stages for inputs in (i, o)
        )
        widths = [8, 8, *(o for _, o in stages for _ in range(3))]
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, 1e-3, 0.01) for width in widths)
        self.pool = tf_nn.SameMaxPool2d(3, 2)

    def forward(self, x):
        for n in range(2):
            x = self.norms[n](self.convs[n](x)).relu()
        for n in range(4):
            skip = self.norms[2 + 3 * n](self.convs[2 + n](x))
            x = self.norms[3 + 3 * n](self.separable[2 * n](x)).relu()
            x = self.pool(self.norms[4 + 3 * n](self.separable[2 * n + 1](x))) + skip
        return self.convs[6](x).mean((2, 3)).softmax(-1)


FSRCNN_RULES = """
rules:
  - {from: "f{i:int}", to: "convs.{i-1}", layer: conv}
  - {from: "b{i:1|2|3|4|5|6|7}", to: "convs.{i-1}.bias"}
  - {from: "alpha{i}", to: "slopes.{i-1}", layer: prelu}
  - {from: b8, to: offset}
"""


class Fsrcnn(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = [(1, 56, 5), (56, 12, 1), *[(12, 12, 3)] * 4, (12, 56, 1)]
        self.convs = nn.ModuleList(
            [*(nn.Conv2d(*size, padding="same") for size in sizes), nn.Conv2d(56, 4, 1, bias=False)]
        )
        self.slopes = nn.ModuleList(nn.PReLU(outputs) for _, outputs, _ in sizes)
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        for conv, slope in zip(self.convs, self.slopes, strict=False):
            x = slope(conv(x))
        return F.pixel_shuffle(self.convs[-1](x), 2) + self.offset


class _Mask(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.rnn1, self.rnn2 = nn.LSTM(size, 128, batch_first=True), nn.LSTM(128, 128, batch_first=True)
        self.dense = nn.Linear(128, size)
        self.state1 = self.state2 = None

    def forward(self, x):
        x, self.state1 = self.rnn1(x, self.state1)
        x, self.state2 = self.rnn2(x, self.state2)
        return self.dense(x).sigmoid()


class _Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.ones(1, 1, 256)) for _ in range(2))
        self.eps = eps

    def forward(self, x):
        return F.layer_norm(x, (256,), eps=self.eps) * self.gamma + self.beta


class Dtln(nn.Module):
    """One block of 512 samples at a time, with the keys of dtln.yaml."""

    def __init__(self, eps=1e-14):
        super().__init__()
        self.sep1, self.sep2, self.encoder_norm1 = _Mask(257), _Mask(256), _Norm(eps)
        self.encoder_conv1, self.decoder_conv1 = nn.Conv1d(512, 256, 1, bias=False), nn.Conv1d(256, 512, 1, bias=False)

    def forward(self, block):
        spectrum = torch.fft.rfft(block[:, None])
        encoded = self.encoder_conv1(torch.fft.irfft(spectrum * self.sep1(spectrum.abs())).mT).mT
        return self.decoder_conv1((encoded * self.sep2(self.encoder_norm1(encoded))).mT).mT
