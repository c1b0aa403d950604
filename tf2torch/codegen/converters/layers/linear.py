"""Dense layers and embeddings."""

from __future__ import annotations

import re
from dataclasses import replace
from math import prod

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.layers.activations import activate
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import Code, call, code, method
from tf2torch.codegen.values import Unmoved, Value
from tf2torch.graph import Layer, TensorType


def features_last(b: Builder) -> Value:
    """The layer's input. Only its last axis has to be in place."""
    x = b.real()
    return b.plain(x) if x.permuted and x.order[-1] != x.rank - 1 else x


@layer("Dense", "units activation use_bias kernel_layout", keeps_mask=True)
def dense(b: Builder, node: Layer) -> Value:
    x, kernel, options = features_last(b), b.weight("kernel"), {}
    is_flipped = node.attrs.get("kernel_layout") == "OI"
    bias = {"bias": b.weight("bias")} if "bias" in node.weights else {}
    if kernel.tensor in b.holders:  # such as a table of embeddings that also gives the logits
        weight = b.arranged(kernel, (0, 1) if is_flipped or kernel.tensor.layout else (1, 0))
        product = call("F.linear", x, weight, *map(b.value, bias.values()))
        return activate(b, b.result(product, x.permuted), node.attrs["activation"])
    if is_flipped:
        parts = {
            name: (one, tuple(range(len(one.shape))), one.shape) for name, one in {"weight": kernel, **bias}.items()
        }
        fill = b.fill_from(**parts)
    else:
        if isinstance(x.shortcut, Unmoved) and not b.is_general:
            options, x = {"flatten": [x.shortcut.channels]}, x.shortcut.value
        fill = b.fill("dense", options)
    name, args, kwargs = b.built("dense", fill)
    like = TensorType(x.dtype, x.shape and (*x.shape[:-1], args[1]))
    result = b.result(call(b.module(name, *args, fill=fill, **kwargs), x), x.permuted, like)
    return activate(b, result, node.attrs["activation"])


@layer("TernaryDense", "units threshold activation use_bias", keeps_mask=True)
def ternary_dense(b: Builder, node: Layer) -> Value:
    kernel = call("tf2torch.nn.ternary", b.plain(b.weight("kernel")), node.attrs["threshold"])
    bias = b.plain(b.weight("bias")) if node.attrs["use_bias"] else None
    result = code("x @ kernel + bias" if bias else "x @ kernel", x=b.plain(b.real()), kernel=kernel, bias=bias)
    return activate(b, b.result(result), node.attrs["activation"])


@layer("EinsumDense", "equation output_shape activation bias_axes use_bias", keeps_mask=True)
def einsum_dense(b: Builder, node: Layer) -> Value:
    x, kernel, equation = b.plain(b.real()), b.weight("kernel"), node.attrs["equation"].replace(" ", "")
    if not (found := re.fullmatch(r"([a-zA-Z.]+),([a-zA-Z]+)->([a-zA-Z.]+)", equation)):
        raise Unsupported(f"there is no translation of the equation {equation!r:.40}")
    given, own, wanted = found.groups()
    inputs, outputs = ("".join(axis for axis in side if axis in own) for side in (given, wanted))
    is_linear = inputs and outputs and given.removesuffix(inputs) + outputs == wanted and given.endswith(inputs)
    bias, sizes = node.weights.get("bias"), [kernel.shape[own.index(axis)] for axis in outputs]
    if is_linear and not set(inputs) & set(outputs) and (bias is None or prod(bias.shape) == prod(sizes)):
        fill = b.fill("einsum_dense", {"equation": equation})
        name, args, kwargs = b.built("einsum_dense", fill)
        flat = method(x, "flatten", -len(inputs)) if len(inputs) > 1 else x
        result = call(b.module(name, *args, fill=fill, **kwargs), flat)
        result = method(result, "unflatten", -1, tuple(sizes)) if len(outputs) > 1 else result
    else:
        result = call("torch.einsum", equation, x, b.plain(kernel))
        result = code("x + bias", x=result, bias=b.plain(b.weight("bias"))) if bias else result
    return activate(b, b.result(result), node.attrs["activation"])


@layer("Embedding", "input_dim output_dim mask_zero")
def embedding(b: Builder, node: Layer) -> Value:
    ids, table = b.cast(b.plain(), "int64"), b.weight("embeddings")
    if any(member.kind == "parameter" for member in b.copies.get(table.tensor, ())):
        looked_up = call("F.embedding", ids, b.plain(table))
    else:
        looked_up = call(_table(b), ids)
    result = b.result(looked_up, like=TensorType("float32", ids.shape and (*ids.shape, table.shape[1])))
    if not node.attrs.get("mask_zero"):
        return result
    return replace(result, mask=b.let(code("ids != 0", ids=ids), TensorType("bool", ids.shape), hint="mask"))


def _table(b: Builder) -> Code:
    table = b.weight("embeddings")
    module = b.module("nn.Embedding", *table.shape, fill=b.fill("embedding", tensors={"embeddings": table.tensor}))
    b.holders.setdefault(table.tensor, Value(code("m.weight", m=module), table.dtype, table.shape))
    return module.code


@layer(
    "ReversibleEmbedding",
    "input_dim output_dim mask_zero tie_weights logit_soft_cap",
    only={"reverse_dtype": None},
    arguments="reverse",
)
def reversible_embedding(b: Builder, node: Layer) -> Value:
    if not node.kwargs.get("reverse"):
        return embedding(b, node)
    if node.attrs["tie_weights"]:
        logits = code("F.linear(x, table.weight)", x=b.plain(), table=_table(b))
    else:
        logits = code("x @ kernel", x=b.plain(), kernel=b.plain(b.weight("reverse_embeddings")))
    cap = node.attrs["logit_soft_cap"]
    return b.result(logits if cap is None else code("cap * torch.tanh(x / cap)", x=logits, cap=cap))


@layer("Highway", "activation use_bias")
def highway(b: Builder, node: Layer) -> Value:
    x, parts = b.plain(b.real()), {}
    for part, suffix in (("transform", ""), ("gate", "_carry")):
        names = {"kernel": f"W{suffix}", **({"bias": f"b{suffix}"} if node.attrs["use_bias"] else {})}
        fill = b.fill("dense", tensors={name: b.weight(own).tensor for name, own in names.items()})
        name, args, kwargs = b.built("dense", fill)
        parts[part] = call(b.module(name, *args, fill=fill, part=part, **kwargs), x)
    changed = activate(b, b.let(parts["transform"], x), node.attrs["activation"])
    return b.result(code("torch.lerp(x, changed, torch.sigmoid(gate))", x=x, changed=changed, gate=parts["gate"]))


@layer("MaxoutDense", "units nb_feature use_bias")
def maxout(b: Builder, node: Layer) -> Value:
    pieces = code("torch.einsum('ni,kio->nko', x, kernel)", x=b.plain(b.real()), kernel=b.plain(b.weight("W")))
    if node.attrs["use_bias"]:
        pieces = code("x + bias", x=pieces, bias=b.plain(b.weight("b")))
    return b.result(method(pieces, "amax", 1))
