"""Torch ports of the convolutional and dense originals, each with its true mapping."""

import torch
from torch import nn
from torch.nn import functional as F


def _double(inputs, width):
    return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1))


class _Up(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.grow, self.convs = nn.ConvTranspose2d(inputs, width, 2, 2), _double(2 * width, width)

    def forward(self, x, skip):
        return self.convs(torch.cat([skip, self.grow(x)], 1)).relu()


class UNet(nn.Module):
    TRUTH = """
rules:
  - {from: "**/down{i}_conv{n:int}", to: "down.{i}.{2*n-2}", layer: conv}
  - {from: "**/bottom_conv{n:int}", to: "bottom.{2*n-2}", layer: conv}
  - {from: "**/up{i}_grow", to: "up.{i}.grow", layer: conv_transpose}
  - {from: "**/up{i}_conv{n:int}", to: "up.{i}.convs.{2*n-2}", layer: conv}
  - {from: "**/mask", to: out, layer: conv}
"""

    def __init__(self):
        super().__init__()
        self.down, self.bottom = nn.ModuleList([_double(3, 4), _double(4, 8), _double(8, 8)]), _double(8, 8)
        self.up, self.out = nn.ModuleList([_Up(8, 8), _Up(8, 8), _Up(8, 4)]), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        skips = []
        for level in self.down:
            skips.append(level(x).relu())
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x).relu()
        for level in self.up:
            x = level(x, skips.pop())
        return self.out(x)


class _ConvNorm(nn.Module):
    def __init__(self, inputs, outputs, size, padding):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, padding=padding, bias=False)
        self.bn = nn.BatchNorm2d(outputs, 1e-3)

    def forward(self, x):
        return F.relu(self.bn(self.conv(x)), inplace=True)


class _Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.point = _ConvNorm(16, 4, 1, 0)
        self.left, self.right = (nn.Sequential(_ConvNorm(16, 4, 1, 0), _ConvNorm(4, 4, 3, 1)) for _ in range(2))
        self.pooled = _ConvNorm(16, 4, 1, 0)

    def forward(self, x):
        return torch.cat([self.point(x), self.left(x), self.right(x), self.pooled(F.max_pool2d(x, 3, 1, 1))], 1)


class Inception(nn.Module):
    TRUTH = """
tables:
  convs: {1: 0.pooled, 2: 0.right.0, 3: 0.right.1, 4: 0.left.0, 5: 0.left.1, 6: 0.point,
          7: 1.pooled, 8: 1.right.0, 9: 1.right.1, 10: 1.left.0, 11: 1.left.1, 12: 1.point}
  norms: {0: 0.pooled, 1: 0.right.0, 2: 0.right.1, 3: 0.left.0, 4: 0.left.1, 5: 0.point,
          6: 1.pooled, 7: 1.right.0, 8: 1.right.1, 9: 1.left.0, 10: 1.left.1, 11: 1.point}
rules:
  - {from: conv2d, to: stem, layer: conv}
  - {from: "conv2d_{i:int}", to: "mixed.{convs[i]}.conv", layer: conv}
  - {from: "batch_normalization{i:suffix}", to: "mixed.{norms[i]}.bn", layer: batch_norm}
  - {from: dense_1, to: classifier.0, layer: dense, with: {flatten: [2, 2, 16]}}
  - {from: dense, to: classifier.2, layer: dense}
  - {from: dense_2, to: classifier.4, layer: dense}
"""

    def __init__(self):
        super().__init__()
        self.stem, self.mixed = nn.Conv2d(3, 16, 3, padding=1), nn.ModuleList(_Mixed() for _ in range(2))
        self.classifier = nn.Sequential(nn.Linear(64, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5))

    def forward(self, x):
        x = self.stem(x).relu()
        for block in self.mixed:
            x = F.max_pool2d(block(x), 2)
        return self.classifier(x.flatten(1))


class Siamese(nn.Module):
    TRUTH = """
rules:
  - {from: "conv{n}", to: "tower.{2*n-2}", layer: conv}
  - {from: "{name:embed|query_head|candidate_head|score}", to: "{name}", layer: dense}
"""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU())
        self.embed, self.query_head, self.candidate_head = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.score = nn.Linear(6, 2)

    def forward(self, query, candidate):
        first, second = (self.embed(self.tower(image).mean((2, 3))) for image in (query, candidate))
        return self.score(self.query_head(first).tanh() - self.candidate_head(second).tanh())


class UnbiasedConvs(nn.Module):
    TRUTH = """
rules:
  - {from: "conv{i}", to: "features.{i}.conv", layer: conv, omit: bias}
  - {from: "bn{i}", to: "features.{i}.bn", layer: batch_norm, with: {fold_bias: "conv{i}"}}
  - {from: head, to: head, layer: dense}
"""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(*(_ConvNorm(inputs, 6, 3, 0) for inputs in (3, 6, 6, 6)))
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


class Twins(nn.Module):
    TRUTH = """
rules:
  - {from: "{name:stem|head}", to: "{name}", layer: dense}
  - {from: "a{n}", to: "left.{2*n-2}", layer: dense}
  - {from: "b{n}", to: "right.{2*n-2}", layer: dense}
"""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(5, 6), nn.Linear(6, 3)
        self.left, self.right = (nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for _ in range(2))

    def forward(self, x):
        x = self.stem(x).tanh()
        return self.head(self.left(x) + self.right(x))


class _ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, 1e-3)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, 1e-3)

    def forward(self, x):
        return x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))


class Residual(nn.Module):
    TRUTH = """
rules:
  - {from: stem, to: stem, layer: conv}
  - {from: "block{i}/conv{n}", to: "blocks.{i}.conv{n}", layer: conv}
  - {from: "block{i}/bn{n}", to: "blocks.{i}.bn{n}", layer: batch_norm}
"""

    def __init__(self, blocks):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1, bias=False)
        self.blocks = nn.Sequential(*(_ResidualBlock() for _ in range(blocks)))

    def forward(self, x):
        return self.blocks(self.stem(x))
