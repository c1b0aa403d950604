"""Torch ports of the recurrent and attention originals, each with its true mapping."""

import torch
from torch import nn
from torch.nn import functional as F


class BiRnn(nn.Module):
    TRUTH = """
rules:
  - {from: embed, to: embed, layer: embedding}
  - {from: "bilstm{i}", to: lstm, layer: lstm, with: {index: "{i}"}}
  - {from: "bigru{i}", to: gru, layer: gru, with: {index: "{i}"}}
  - {from: head, to: head, layer: dense}
"""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 8)
        self.lstm, self.gru = (kind(8, 4, 2, batch_first=True, bidirectional=True) for kind in (nn.LSTM, nn.GRU))
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        _, final = self.gru(self.lstm(self.embed(ids))[0])
        return self.head(torch.cat([final[-2], final[-1]], -1))


class _EncoderBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(8, 1e-3), nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm2, self.mlp = nn.LayerNorm(8, 1e-3), nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        y = self.norm1(x)
        x = x + self.attn(y, y, y, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    TRUTH = """
rules:
  - {from: "{name:patch|head}", to: "{name}", layer: dense}
  - {from: positions/table, to: position, ops: [{rearrange: "t c -> 1 t c"}]}
  - {from: "block{i}_norm{n}", to: "blocks.{i}.norm{n}", layer: layer_norm}
  - {from: "block{i}_attention", to: "blocks.{i}.attn", layer: attention}
  - {from: "block{i}_expand", to: "blocks.{i}.mlp.0", layer: dense}
  - {from: "block{i}_project", to: "blocks.{i}.mlp.2", layer: dense}
  - {from: norm, to: norm, layer: layer_norm}
"""

    def __init__(self):
        super().__init__()
        self.patch, self.position = nn.Linear(5, 8), nn.Parameter(torch.zeros(1, 6, 8))
        self.blocks = nn.Sequential(*(_EncoderBlock() for _ in range(3)))
        self.norm, self.head = nn.LayerNorm(8, 1e-3), nn.Linear(8, 3)

    def forward(self, patches):
        return self.head(self.norm(self.blocks(self.patch(patches) + self.position)).mean(1))


def _attend(q, k, v, **options):
    q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


class _LinearAttention(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(8, inner) for _ in range(3))
        self.out_proj = nn.Linear(inner, 8)

    def forward(self, x, memory):
        v, k, q = self.v_proj(memory), self.k_proj(memory), self.q_proj(x)  # not in the order that Keras runs them
        return self.out_proj(_attend(q, k, v))


class CrossAttention(nn.Module):
    TRUTH = """
rules:
  - {from: "{name:own|cross}{i}", to: "{name}.{i}", layer: attention, with: {separate: true}}
  - {from: "{name:norm_a|norm_b}{i}", to: "{name}.{i}", layer: layer_norm}
  - {from: head, to: head, layer: dense}
"""

    def __init__(self):
        super().__init__()
        self.own, self.cross = (nn.ModuleList(_LinearAttention(inner) for _ in range(2)) for inner in (8, 6))
        self.norm_a, self.norm_b = (nn.ModuleList(nn.LayerNorm(8, 1e-3) for _ in range(2)) for _ in range(2))
        self.head = nn.Linear(8, 3)

    def forward(self, target, memory):
        x = target
        for n in range(2):
            x = self.norm_a[n](x + self.own[n](x, x))
            x = self.norm_b[n](x + self.cross[n](x, memory))
        return self.head(x)


class _DecoderBlock(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.ln1, self.fused = nn.LayerNorm(8, 1e-3), fused
        if fused:
            self.qkv = nn.Linear(8, 24)
        else:
            self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.out, self.ln2 = nn.Linear(8, 8), nn.LayerNorm(8, 1e-3)
        self.fc, self.proj = nn.Linear(8, 24), nn.Linear(24, 8)

    def forward(self, x):
        y = self.ln1(x)
        if self.fused:
            q, k, v = self.qkv(y).chunk(3, -1)
        else:
            k, v, q = self.k(y), self.v(y), self.q(y)
        x = x + self.out(_attend(q, k, v, is_causal=True))
        return x + self.proj(F.gelu(self.fc(self.ln2(x))))


class Gpt(nn.Module):
    _COMMON = """
rules:
  - {from: "{name:wte|wpe}", to: "{name}", layer: embedding}
  - {from: "h{i}_ln{n}", to: "h.{i}.ln{n}", layer: layer_norm}
  - {from: "h{i}_{name:out|fc|proj}", to: "h.{i}.{name}", layer: dense}
  - {from: ln_f, to: ln_f, layer: layer_norm}
  - {from: lm_head, to: lm_head, layer: dense}
"""
    JOINING = _COMMON + '  - {from: ["h{i}_q", "h{i}_k", "h{i}_v"], to: "h.{i}.qkv", layer: dense, ops: [{concat: 0}]}'
    SPLITTING = (
        _COMMON + '  - {from: "h{i}_qkv", to: ["h.{i}.q", "h.{i}.k", "h.{i}.v"], layer: dense, ops: [{split: 0}]}'
    )

    def __init__(self, fused):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(30, 8), nn.Embedding(10, 8)
        self.h = nn.ModuleList(_DecoderBlock(fused) for _ in range(3))
        self.ln_f, self.lm_head = nn.LayerNorm(8, 1e-3), nn.Linear(8, 30, bias=False)

    def forward(self, ids):
        if ids.max() >= self.wte.num_embeddings:  # a branch on a value, which torch.fx cannot trace
            raise ValueError("Unknown token.")
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))
