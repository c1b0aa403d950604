"""Torch ports of `originals`, each right unless it is given the name of a fault."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import tf2torch  # noqa: F401 (advice names it)
from tf2torch import nn as tf_nn


class Port(nn.Module):
    def __init__(self, fault="", edit=""):
        """`edit` is code taken from a report's advice. It stands where the fault would, and may use `given`."""
        super().__init__()
        self.faults, self.edit = fault.split("+"), edit
        self.build()

    def pick(self, right, given=None, **wrong):
        for name, value in wrong.items():
            if name in self.faults:
                return eval(self.edit, {**globals(), "self": self, **(given or {})}) if self.edit else value
        return right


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
        x = self.bn1(self.conv1(pick(x * 0.5 - 0.25, {"x": x}, input_range=x, input_order=x.flip(1) * 0.5 - 0.25)))
        skip = self.max_pool(F.leaky_relu(x, pick(0.3, leaky_slope=0.01), inplace=True))
        x = self.bn2(self.conv2(skip))
        x = self.conv3(pick(F.relu, no_relu=torch.clone)(x))
        x += pick(skip, {"skip": skip}, no_skip=0)
        x = self.up(self.avg_pool(self.mix(self.lrn(x.relu()))))
        x = pick((0.2 * x + 0.5).clamp(0, 1), {"x": x}, hard_sigmoid=F.hardsigmoid(x))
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


class WrittenNorm(nn.Module):
    """A norm with the formula that a report gives."""

    def __init__(self, formula, moments):
        super().__init__()
        self.weight, self.formula, self.moments = nn.Parameter(torch.ones(8)), formula, moments

    def forward(self, x):
        var, mean = eval(self.moments, {"torch": torch, "x": x})
        return eval(self.formula, {"x": x, "var": var, "mean": mean, "weight": self.weight})


class Audio(Port):
    def build(self):
        pick = self.pick
        self.conv1 = nn.Conv1d(9, 6, 3, dilation=pick(2, dilation=1))
        self.conv2 = nn.Conv1d(6, 8, 4, pick(2, stride=1))
        self.groups, self.pool = nn.GroupNorm(pick(2, groups=4), 8, 1e-3), pick(nn.MaxPool1d(2), pool=nn.AvgPool1d(2))
        self.score = nn.Linear(2, 2)
        self.mix, self.query, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.norm, self.ages = pick(nn.LayerNorm(8, 1e-3, bias=False), rms=nn.RMSNorm(8, 1e-3)), nn.Embedding(4, 2)

    def forward(self, wave, age):
        pick = self.pick
        x = pick(wave.clamp(-0.5, 0.75), {"x": wave}, no_clip=wave, clip_limit=wave.clamp(-0.5, 0.5))
        window, options = torch.hann_window(12), {"return_complex": True}
        right = torch.stft(F.pad(x, (0, 4)), 16, 8, window=F.pad(window, (0, 4)), center=False, **options)
        centred = torch.stft(x, 16, 8, 12, window, center=False, **options)
        x = F.leaky_relu(self.conv1(pick(right, {"x": x}, stft=centred).abs()), pick(0.25, slope=0.01))
        x = self.conv2(F.pad(x, pick((1, 2), pad=(2, 1))))
        x = self.norm(self.mix(self.pool(self.groups(x)).permute(pick((0, 2, 1), permute=(0, 1, 2)))))
        mask = pick(torch.ones(4, 4).bool().tril(), no_mask=None)
        if "written" in self.faults:
            scores = self.query(x) @ x.mT * pick(0.25, scale=0.5)
            x = scores.masked_fill(~mask, -1e9).softmax(pick(-1, softmax_axis=1)) @ x
        else:
            x = F.scaled_dot_product_attention(self.query(x), x, x, mask, scale=pick(0.25, scale=None))
        right, wrong = (torch.bucketize(age, torch.tensor([-0.5, edge, 0.5]), right=True) for edge in (0.25, -0.25))
        ages = pick(torch.amax, global_pool=torch.mean)(self.ages(pick(right, {"x": age}, edges=wrong)), 1)
        ages = pick(lambda x: x * pick(1.5, factor=2), no_factor=lambda x: x)(ages)
        return {"sound": self.head(x), "person": self.score(ages)}


class Masked(Port):
    def build(self):
        self.embed, self.bag, self.head = nn.Embedding(30, 4), nn.Linear(4, 2), nn.Linear(5, 2)
        self.lstm = self.pick(
            tf_nn.LSTM(4, 5, batch_first=True, activation="relu"), tanh=nn.LSTM(4, 5, batch_first=True)
        )

    def forward(self, ids):
        mask = ids != 0
        # Packing needs the real steps first.
        order, lengths = (~mask).long().argsort(dim=1, stable=True), mask.sum(1)
        x, mask = self.embed(ids), mask[..., None]
        mean = self.pick((x * mask).sum(1) / mask.sum(1), {"x": x, "mask": mask}, plain_mean=x.mean(1))
        x = x.take_along_dim(order[..., None], 1)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        _, (final, _) = self.lstm(self.pick(packed, {"x": x, "lengths": lengths}, unpacked=self.embed(ids)))
        return {"mean": self.bag(mean), "last": self.head(final[0])}


class Stateful(Port):
    def build(self):
        self.gru, self.head, self.state = nn.GRU(2, 4, batch_first=True), nn.Linear(4, 1), None

    def forward(self, x):
        x, self.state = self.gru(x, self.pick(self.state, {"state": self.state}, forgets=None))
        return self.head(x)


class Tf1Lstm(Port):
    def build(self):
        self.lstm, self.head = nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 2, bias=False)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])
