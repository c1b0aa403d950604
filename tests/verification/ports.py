"""Torch ports of `originals`, each right unless it is given the name of a fault."""

import torch
from torch import nn
from torch.nn import functional as F

from tf2torch import nn as tf_nn


class Port(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.faults = fault.split("+")
        self.build()

    def pick(self, right, **wrong):
        return next((value for name, value in wrong.items() if name in self.faults), right)


class Cnn(Port):
    def build(self):
        pick = self.pick
        self.conv1 = pick(tf_nn.SameConv2d(3, 8, 3, 2), conv_padding=nn.Conv2d(3, 8, 3, 2, padding=1))
        self.bn1 = nn.BatchNorm2d(8, pick(1e-3, first_epsilon=1e-5), pick(0.01, momentum=0.99))
        self.conv2 = nn.Conv2d(8, 8, 3, padding=pick(1, no_padding=0), bias=False)
        self.bn2 = nn.BatchNorm2d(8, pick(1e-3, epsilon=1e-5), 0.01)
        self.conv3 = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.max_pool = pick(tf_nn.SameMaxPool2d(3, 2), max_pool=nn.MaxPool2d(3, 2, 1), valid_pool=nn.MaxPool2d(3, 2))
        self.lrn = pick(nn.LocalResponseNorm(5, pick(0.5, lrn=0.1), 0.75, 1.0), no_lrn=nn.Identity())
        self.mix = nn.Conv2d(8, 8, 1)
        self.avg_pool = pick(tf_nn.SameAvgPool2d(3, 1), avg_pool=nn.AvgPool2d(3, 1, 1))
        self.up = pick(tf_nn.SameConvTranspose2d(8, 6, 3, 2), transposed_padding=nn.ConvTranspose2d(8, 6, 3, 2, 1, 1))
        self.widen, self.conv4, self.conv5 = nn.Conv2d(6, 12, 1), nn.Conv2d(3, 4, 3), nn.Conv2d(4, 3, 1)
        self.shuffle = pick(tf_nn.DepthToSpace(2), pixel_shuffle=nn.PixelShuffle(2))
        self.fc1, self.fc2, self.head = nn.Linear(27, 10), nn.Linear(10, 10), nn.Linear(10, 5)

    def forward(self, x):
        pick = self.pick
        x = self.bn1(self.conv1(pick(x * 0.5 - 0.25, input_range=x, input_order=x.flip(1) * 0.5 - 0.25)))
        skip = self.max_pool(F.leaky_relu(x, pick(0.3, leaky_slope=0.01), inplace=True))
        x = self.bn2(self.conv2(skip))
        x = self.conv3(pick(F.relu, no_relu=torch.clone)(x))
        x += pick(skip, no_skip=0)
        x = self.up(self.avg_pool(self.mix(self.lrn(x.relu()))))
        x = pick((0.2 * x + 0.5).clamp(0, 1), hard_sigmoid=F.hardsigmoid(x))
        x = self.conv4(self.shuffle(self.widen(F.interpolate(x, 5, mode=pick("nearest-exact", nearest="nearest")))))
        x = self.conv5(F.interpolate(x, 3, mode="bilinear", align_corners=pick(False, align_corners=True)))
        x = F.dropout(self.fc1(x.flatten(1)).relu(), 0.5, training=pick(self.training, dropout=True))
        return pick(lambda y: y.softmax(-1), no_softmax=torch.clone)(self.head(self.fc2(x).tanh()))


class Rnn(Port):
    def build(self):
        pick, rows = self.pick, {"batch_first": True}
        self.embed = nn.Embedding(30, 6)
        self.first = nn.LSTM(6, 5, bidirectional=True, **rows)
        self.gru = nn.GRU(10, 6, batch_first=pick(True, batch_first=False))
        self.old_gru = pick(tf_nn.GRU(6, 6, reset_after=False, **rows), reset_after=nn.GRU(6, 6, **rows))
        self.hard = pick(
            tf_nn.LSTM(6, 6, recurrent_activation="keras2_hard_sigmoid", **rows), gates=nn.LSTM(6, 6, **rows)
        )
        self.last, self.head = nn.GRU(6, 4, bidirectional=True, **rows), nn.Linear(8, 3)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in (self.first, self.gru, self.old_gru, self.hard):
            x, _ = layer(x)
        x, final = self.last(x)
        return self.head(self.pick(torch.cat(list(final), -1), last_step=x[:, -1]))


class SeparateAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, keep):
        q, k, v = (layer(x).unflatten(-1, (2, 4)).transpose(1, 2) for layer in (self.q_proj, self.k_proj, self.v_proj))
        return self.out_proj(F.scaled_dot_product_attention(q, k, v, keep[:, None, None]).transpose(1, 2).flatten(2))


class Transformer(Port):
    def build(self):
        self.tokens, self.positions = nn.Embedding(30, 8), nn.Embedding(6, 8)
        self.attention0 = nn.MultiheadAttention(8, self.pick(2, heads=4), batch_first=True)
        self.attention1 = SeparateAttention()
        self.norm_a = nn.ModuleList(nn.LayerNorm(8, 1e-3) for _ in range(2))
        self.norm_b = nn.ModuleList([nn.LayerNorm(8, self.pick(1e-3, epsilon=1e-5)), nn.LayerNorm(8, 1e-3)])
        self.expand = nn.ModuleList(nn.Linear(8, 16) for _ in range(2))
        self.project = nn.ModuleList(nn.Linear(16, 8) for _ in range(2))
        self.pooler = nn.Linear(8, 8)

    def forward(self, attention_mask, input_ids):
        x, keep = self.tokens(input_ids) + self.positions(torch.arange(6).expand(2, -1)), attention_mask.bool()
        y = self.norm_a[0](x)
        x = self.attention0(y, y, y, key_padding_mask=~keep)[0] + self.pick(x, no_residual=0)
        y = F.gelu(self.expand[0](self.norm_b[0](x)), approximate=self.pick("none", tanh_gelu="tanh"))
        x = x + self.project[0](y)
        x = x + self.attention1(self.norm_a[1](x), keep)
        y = self.expand[1](self.norm_b[1](x))
        by_hand = 0.5 * y * (1 + torch.tanh(0.7978845608 * (y + 0.044715 * y**3)))
        x = x + self.project[1](self.pick(F.gelu(y), written_gelu=by_hand))
        return {"hidden": x, "pooled": self.pooler(x[:, 0]).tanh()}


class Tf1Lstm(Port):
    def build(self):
        self.lstm, self.head = nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 2, bias=False)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])
