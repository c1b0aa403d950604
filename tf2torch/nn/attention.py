"""Keras' attention, where nn.MultiheadAttention cannot hold it."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class HeadAttention(nn.Module):
    """MultiHeadAttention and GroupQueryAttention, over the last axis but one.

    `mask` is true where a query may attend to a key. A query that may attend to none spreads evenly over all keys,
    or with `zero_masked` gets nothing.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        head_size: int,
        *,
        key_features: int | None = None,
        value_features: int | None = None,
        out_features: int | None = None,
        value_size: int | None = None,
        key_heads: int | None = None,
        dropout: float = 0,
        bias: bool = True,
        gated: bool = False,
        causal: bool = False,
        window: int | None = None,
        zero_masked: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.heads, self.key_heads, value_size = heads, key_heads or heads, value_size or head_size
        self.dropout, self.causal, self.window, self.zero_masked = dropout, causal, window, zero_masked
        self.q_proj = nn.Linear(features, heads * head_size, bias)
        self.k_proj = nn.Linear(key_features or features, self.key_heads * head_size, bias)
        self.v_proj = nn.Linear(value_features or features, self.key_heads * value_size, bias)
        self.gate_proj = nn.Linear(features, heads * value_size, bias) if gated else None
        self.o_proj = nn.Linear(heads * value_size, out_features or features, bias)
        self.to(dtype)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and each head's attention weights."""
        q = self._by_head(self.q_proj(query), self.heads)
        k, v = self._by_head(self.k_proj(key), self.key_heads), self._by_head(self.v_proj(value), self.key_heads)
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        allowed = self._allowed(scores, mask)
        weights = (scores if allowed is None else scores.masked_fill(~allowed, -1e9)).softmax(-1)
        if allowed is not None and self.zero_masked:
            weights = weights * allowed
        mixed = (functional.dropout(weights, self.dropout, self.training) @ v).transpose(-3, -2).flatten(-2)
        return self.o_proj(mixed if self.gate_proj is None else mixed * self.gate_proj(query).sigmoid()), weights

    def _by_head(self, x: Tensor, heads: int) -> Tensor:
        split = torch.unflatten(x, -1, (heads, -1)).transpose(-3, -2)
        return split if heads == self.heads else split.repeat_interleave(self.heads // heads, -3)

    def _allowed(self, scores: Tensor, mask: Tensor | None) -> Tensor | None:
        while mask is not None and mask.ndim < scores.ndim:
            mask = mask.unsqueeze(-3)
        if not self.causal and self.window is None:
            return mask
        near = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        if self.window is not None:
            near = near.tril(self.window - 1).triu(1 - self.window)
        near = near.tril() if self.causal else near
        return near if mask is None else near & mask
