"""A transformer block with fused grouped-query attention, in TensorFlow and in torch."""

import numpy as np

VOCABULARY, WIDTH, HEADS, KV_HEADS, SIZE, INNER = 11, 6, 4, 2, 3, 10
MAPPING = """
rules:
  - {from: table, to: embed, layer: embedding}
  - {from: [q, k, v], to: qkv, layer: dense, ops: [{concat: 0}]}
  - {from: "{name:out|down}", to: "{name}", layer: dense}
  - {from: [gate, up], to: gate_up, layer: dense, ops: [{concat: 0}]}
  - {from: norm, to: norm, layer: layer_norm}
tensor_parallel:
  embed.weight: {axis: 1}
  qkv: {split: column, heads: [4, 2, 2]}
  out: {split: row, heads: 4}
  gate_up: {split: column, parts: 2}
  down: row
"""
APART = """
rules:
  - {from: table, to: embed, layer: embedding}
  - {from: "{name:q|k|v|out|gate|up|down}", to: "{name}", layer: dense}
  - {from: norm, to: norm, layer: layer_norm}
"""
DENSE = {
    "q": (WIDTH, HEADS * SIZE),
    "k": (WIDTH, KV_HEADS * SIZE),
    "v": (WIDTH, KV_HEADS * SIZE),
    "out": (HEADS * SIZE, WIDTH),
    "gate": (WIDTH, INNER),
    "up": (WIDTH, INNER),
    "down": (INNER, WIDTH),
}


def save_original(prefix, rng):
    """Returns token ids, and TensorFlow's output for them."""
    import tensorflow as tf

    from tests.support import random_tensors, save_named

    shapes = {"table": (VOCABULARY, WIDTH), "norm/gamma": (WIDTH,), "norm/beta": (WIDTH,)}
    for name, shape in DENSE.items():
        shapes |= {f"{name}/kernel": shape, f"{name}/bias": shape[1:]}
    weights = {name: value / 2 for name, value in random_tensors(rng, shapes).items()}
    save_named(prefix, weights)

    def dense(name, x):
        return tf.matmul(x, weights[f"{name}/kernel"]) + weights[f"{name}/bias"]

    ids = rng.integers(0, VOCABULARY, 7)
    x = tf.gather(weights["table"], ids)
    q, k, v = (tf.reshape(dense(name, x), (len(ids), -1, SIZE)) for name in "qkv")
    k, v = (tf.repeat(part, HEADS // KV_HEADS, axis=1) for part in (k, v))
    scores = tf.nn.softmax(tf.einsum("qhd,khd->hqk", q, k) / np.sqrt(SIZE))
    x += dense("out", tf.reshape(tf.einsum("hqk,khd->qhd", scores, v), (len(ids), -1)))
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    x = tf.nn.batch_normalization(x, mean, variance, weights["norm/beta"], weights["norm/gamma"], 1e-5)
    return ids, dense("down", tf.nn.silu(dense("gate", x)) * dense("up", x)).numpy()


def attend(q, k, v):
    """On however many heads it is given."""
    from torch.nn import functional

    q, k, v = (part.unflatten(1, (-1, SIZE)).transpose(0, 1) for part in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(0, 1).flatten(1)
