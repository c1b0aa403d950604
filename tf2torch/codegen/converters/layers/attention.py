"""Attention layers."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import Code, call, code, method, shortest
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer, Operand

_CALL = "return_attention_scores use_causal_mask"


def _all(masks: list[Code]) -> Code | None:
    return reduce(lambda a, b: code("a & b", a=a, b=b), masks) if masks else None


@layer(
    "MultiHeadAttention GroupQueryAttention",
    "num_heads key_dim value_dim output_shape attention_axes dropout use_bias sliding_window use_gate head_dim "
    "num_query_heads num_key_value_heads",
    arguments=f"value key query_mask value_mask key_mask attention_mask training {_CALL}",
)
def multi_head_attention(b: Builder, node: Layer) -> list[Value]:
    settings, given = node.attrs, node.kwargs
    places: dict[str, Any] = {"query": Operand(0), "value": given["value"], "key": given.get("key")}
    masks = {name: b.mask(f"{name}_mask", place) for name, place in places.items() if place is not None}
    query, key, value = (b.plain(b.real(places[name] or given["value"], 3)) for name in ("query", "key", "value"))
    for place in places.values() if node.is_keras3 else ():  # Keras 3 takes the masks off the tensors, for good
        if place is not None and isinstance(term := b.term(place), Value):
            b.terms[node.inputs[place.position]] = replace(term, mask=None)
    allowed = [
        code("mask[:, :, None]" if name == "query" else "mask[:, None]", mask=mask)
        for name, mask in masks.items()
        if mask is not None
    ]
    if isinstance(given.get("attention_mask"), Operand):
        allowed.append(b.cast(b.plain(given["attention_mask"]), "bool").code)
    axes = sorted(axis % query.rank for axis in settings.get("attention_axes") or range(1, query.rank - 1))
    if query.rank != 3 and (allowed or given.get("use_causal_mask")):
        raise Unsupported("there is no translation of masks in attention over images")
    wants_scores, rate = bool(given.get("return_attention_scores")), shortest(settings["dropout"])
    rate = 0 if given.get("training") is False else rate
    inputs = [_as_sequence(x, axes) for x in (query, key, value)]
    if module := None if allowed or query.rank != 3 else _stock(b, node, rate):
        keywords = {"average_attn_weights": False} if wants_scores else {"need_weights": False}
        called = call(module, *inputs, **keywords)
    else:
        is_explicit = bool(settings["dropout"]) or wants_scores
        module = _own(b, node, rate, zero_masked=node.is_keras3 and is_explicit and bool(allowed))
        called = call(module, *inputs, *([b.assign(mask, "attention_mask")] if (mask := _all(allowed)) else []))
    output, scores = b.unpack(called, "", "scores")
    return _outputs(b, node, query, key, axes, output, scores if wants_scores else None, masks["query"])


def _outputs(
    b: Builder,
    node: Layer,
    query: Value,
    key: Value,
    axes: list[int],
    output: Code,
    scores: Code | None,
    mask: Value | None,
) -> list[Value]:
    sizes, last = tuple(query.size(axis) for axis in axes), tuple(range(-len(axes) - 1, -1))
    if len(axes) > 1:
        output = method(output, "unflatten", -2, sizes)
        scores = scores and method(method(scores, "unflatten", -2, sizes), "unflatten", -1, tuple(map(key.size, axes)))
    if axes != [query.rank + axis for axis in last]:
        output = method(output, "movedim", last, tuple(axes))
    if len(shape := node.attrs.get("output_shape") or ()) > 1:
        output = method(output, "unflatten", -1, tuple(shape))
    return [replace(b.result(output), mask=mask), *([] if scores is None else [b.result(scores, index=1)])]


def _as_sequence(x: Value, axes: list[int]) -> Code:
    """With the axes of attention as one, just before the features."""
    last, moved = tuple(range(-len(axes) - 1, -1)), x.code
    if axes != [x.rank + axis for axis in last]:
        moved = method(x, "movedim", tuple(axes), last)
    return method(moved, "flatten", last[0], -2) if len(axes) > 1 else moved


def _stock(b: Builder, node: Layer, rate: float) -> Code | None:
    """None unless nn.MultiheadAttention computes the same."""
    special = node.kwargs.get("use_causal_mask") or node.attrs.get("sliding_window") or node.attrs.get("use_gate")
    if node.kind != "MultiHeadAttention" or special or b.is_general:
        return None
    try:
        fill = b.fill("attention")
    except Unsupported:
        return None
    fill = fill.without(fill.supplied)
    name, args, keywords = b.built("attention", fill, dropout=rate)
    return b.module(name, *args, fill=fill, **{key: v for key, v in keywords.items() if key != "dropout" or v}).code


def _own(b: Builder, node: Layer, rate: float, zero_masked: bool) -> Code:
    settings, fill = node.attrs, b.fill("group_query_attention")
    heads = settings.get("num_heads") or settings["num_query_heads"]
    size, width = settings.get("key_dim") or settings["head_dim"], fill.shapes["q_proj.weight"][1]
    chosen = {  # each with its default
        "key_features": (fill.shapes["k_proj.weight"][1], width),
        "value_features": (fill.shapes["v_proj.weight"][1], width),
        "out_features": (fill.shapes["o_proj.weight"][0], width),
        "value_size": (settings.get("value_dim", size), size),
        "key_heads": (settings.get("num_key_value_heads", heads), heads),
        "dropout": (rate, 0),
        "bias": (settings["use_bias"], True),
        "gated": (settings.get("use_gate", False), False),
        "causal": (bool(node.kwargs.get("use_causal_mask")), False),
        "window": (settings.get("sliding_window"), None),
        "zero_masked": (zero_masked, False),
    }
    keywords = {name: value for name, (value, default) in chosen.items() if value != default}
    return b.module("tf2torch.nn.HeadAttention", width, heads, size, fill=fill, **keywords).code


@layer("Attention AdditiveAttention", "use_scale score_mode dropout", arguments=f"mask training {_CALL}")
def attention(b: Builder, node: Layer) -> list[Value]:
    places = node.args[0] if node.args else [Operand(at) for at in range(len(node.inputs))]
    query, value, key = (b.plain(b.real(place)) for place in (*places, places[1])[:3])
    query_mask, value_mask = b.mask(operand=0), b.mask(operand=1)
    parts = {"query": query, "key": key} | {name: b.plain(b.weight(name)) for name in node.weights}
    pairs, scale = "query.unsqueeze(-2) + key.unsqueeze(-3)", "scale * " if "scale" in node.weights else ""
    if node.kind == "AdditiveAttention":
        formula = f"({scale}torch.tanh({pairs})).sum(-1)"
    elif node.attrs["score_mode"] == "concat":
        formula = f"concat_score_weight * torch.tanh({scale}({pairs})).sum(-1)"
    else:
        formula = f"{scale}(query @ key.mT)"
    scores = b.assign(code(formula, **parts), "scores")
    allowed = [] if value_mask is None else [method(value_mask, "unsqueeze", -2)]
    if node.kwargs.get("use_causal_mask"):
        allowed.append(code("torch.ones_like(scores, dtype=torch.bool).tril()", scores=scores))
    mask = b.assign(joined, "allowed") if (joined := _all(allowed)) else None
    formula = "scores.masked_fill(~mask, -1e9).softmax(-1)" if allowed else "scores.softmax(-1)"
    formula += " * mask" if allowed and node.is_keras3 else ""
    weights = b.assign(code(formula, scores=scores, mask=mask), "weights")
    if node.attrs["dropout"] and node.kwargs.get("training") is not False:
        weights = b.assign(call(b.module("nn.Dropout", shortest(node.attrs["dropout"])), weights), "weights")
    formula = "weights @ value" if query_mask is None else "weights @ value * mask[..., None]"
    output = replace(b.result(code(formula, weights=weights, value=value, mask=query_mask)), mask=query_mask)
    return [output, b.result(weights, index=1)] if node.kwargs.get("return_attention_scores") else [output]
