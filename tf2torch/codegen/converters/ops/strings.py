"""Ops on strings, and lookup tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.preprocessing import Vocabulary, as_vocabulary
from tf2torch.codegen.builder import Builder, torch_dtype
from tf2torch.codegen.converters.ops.slicing import slice_key
from tf2torch.codegen.converters.regexes import python_pattern, python_replacement
from tf2torch.codegen.converters.text import array_of, features, fixed
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.syntax import Code, call, code, method, subscript
from tf2torch.codegen.values import Constant, Sizes, Term, Value
from tf2torch.codegen.weights import Fill, by_recipe, learned_twin
from tf2torch.graph import Node
from tf2torch.graph.op_table import TABLE_KEYS, TABLE_VALUES
from tf2torch.recipes.preprocessing import packed


def _helper(b: Builder, name: str, *arguments: Any) -> Value:
    return b.result(call(f"tf2torch.nn.{name}", *arguments))


def several(b: Builder, expression: Code, *hints: str) -> list[Value]:
    """The node's outputs, from a tuple."""
    return [b.result(part, index=at) for at, part in enumerate(b.unpack(expression, *hints))]


@op("StringLower", only={"encoding": ""})
def lower(b: Builder, node: Node) -> Value:
    return _helper(b, "lower", features(b))


@op("StringStrip")
def strip(b: Builder, node: Node) -> Value:
    return _helper(b, "strip", features(b))


@op("StaticRegexReplace RegexReplace", "pattern rewrite", only={"replace_global": True})
def regex_replace(b: Builder, node: Node) -> Value:
    is_static = node.kind.startswith("Static")
    pattern, rewrite = (node.attrs["pattern"], node.attrs["rewrite"]) if is_static else (fixed(b, 1), fixed(b, 2))
    return _helper(b, "regex_replace", features(b), python_pattern(pattern), python_replacement(rewrite))


@op("StringJoin", "separator")
def join(b: Builder, node: Node) -> Value:
    return _helper(b, "join_strings", [features(b, at) for at in range(len(node.inputs))], node.attrs["separator"])


@op("AsString", only={"precision": -1, "scientific": False, "shortest": False, "width": -1, "fill": ""})
def as_string(b: Builder, node: Node) -> Term:
    if b.term(0).dtype == "string":
        return b.term(0)
    if "int" not in b.term(0).dtype:
        raise Unsupported("it spells numbers that are not integers")
    return _helper(b, "integers_as_strings", b.plain())


@op("StringSplitV2", "maxsplit")
def split(b: Builder, node: Node) -> Sequence[Term]:
    separator, most = fixed(b, 1), node.attrs["maxsplit"]
    given = [separator, most] if most > 0 else [separator] if separator else []
    return several(b, call("tf2torch.nn.split_strings", features(b), *given), "places", "tokens", "shape")


_UNICODE = {"errors": "replace", "replacement_char": 0xFFFD, "replace_control_characters": False}


@op("UnicodeDecode", only={"input_encoding": "UTF-8", **_UNICODE})
def decode(b: Builder, node: Node) -> Sequence[Term]:
    return several(b, call("tf2torch.nn.decode_utf8", features(b)), "splits", "points")


@op("UnicodeEncode", only={"output_encoding": "UTF-8", **_UNICODE})
def encode(b: Builder, node: Node) -> Value:
    return _helper(b, "encode_utf8", b.plain(0), b.plain(1))


@op(
    "StringNGrams",
    "separator ngram_widths left_pad right_pad",
    only={"pad_width": 0, "preserve_short_sequences": False},
)
def ngrams(b: Builder, node: Node) -> Sequence[Term]:
    given = array_of(b), b.plain(1), node.attrs["ngram_widths"], node.attrs["separator"]
    return several(b, call("tf2torch.nn.string_ngrams", *given), "ngrams", "splits")


@op("StringToHashBucketFast StringToHashBucketStrong", "num_buckets key")
def hash_buckets(b: Builder, node: Node) -> Value:
    salt = [node.attrs["key"]] if "key" in node.attrs else []
    return _helper(b, "hash_buckets", features(b), node.attrs["num_buckets"], *salt)


@op("SparseCross", "num_buckets hash_key sparse_types dense_types out_type internal_type", only={"hashed_output": True})
def cross(b: Builder, node: Node) -> Sequence[Term]:
    if node.attrs["sparse_types"] or any((b.term(at).shape or ())[1:] != (1,) for at in range(len(node.inputs))):
        raise Unsupported("it crosses features that may have several values in a row")
    given = [features(b, at) for at in range(len(node.inputs))]
    buckets = node.attrs["num_buckets"] or (1 << 63) - 1
    crossed = b.assign(call("tf2torch.nn.hash_crossed", given, buckets, node.attrs["hash_key"]), "crossed")
    return [
        b.result(code("torch.ones_like(x).nonzero()", x=crossed)),
        b.result(method(crossed, "flatten"), index=1),
        Sizes.of(Value(crossed, "int64", (None, 1)).sizes, "int64"),
    ]


# Ops that numbers have too.


@op("strings.Equal strings.NotEqual", "incompatible_shape_error")
def equal(b: Builder, node: Node) -> Value:
    same = call("tf2torch.nn.strings_equal", features(b, 0), features(b, 1))
    return b.result(same if node.kind == "Equal" else code("~same", same=same))


@op("strings.Shape", "out_type")
def shape(b: Builder, node: Node) -> Term:
    term = b.term(0)
    return Sizes.of(replace(term, code=array_of(b)).sizes if isinstance(term, Value) else term.shape)


@op("strings.Squeeze", "squeeze_dims")
def squeeze(b: Builder, node: Node) -> Value:
    axes = tuple(node.attrs.get("squeeze_dims") or ())
    return b.result(method(array_of(b), "squeeze", *([axes] if len(axes) > 1 else axes)))


@op("strings.ExpandDims")
def expand_dims(b: Builder, node: Node) -> Value:
    return b.result(call("np.expand_dims", array_of(b), fixed(b, 1)))


@op("strings.Reshape strings.Tile")
def reshape(b: Builder, node: Node) -> Value:
    return b.result(call(f"np.{node.kind.lower()}", array_of(b), tuple(b.sizes(1))))


@op("strings.StridedSlice", "Index begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask")
def strided_slice(b: Builder, node: Node) -> Value:
    return b.result(subscript(array_of(b), *slice_key(b, node)))


@op("strings.ConcatV2 strings.Pack", "axis")
def concat(b: Builder, node: Node) -> Value:
    is_pack = node.kind == "Pack"
    parts = [array_of(b, at) for at in range(len(node.inputs) - (not is_pack))]
    axis = node.attrs.get("axis", 0) if is_pack else fixed(b, len(parts))
    return b.result(call("np.stack" if is_pack else "np.concatenate", parts, axis))


@op("strings.GatherV2", only={"batch_dims": 0})
def gather(b: Builder, node: Node) -> Value:
    return b.result(code("np.take(x, ids.cpu().numpy(), axis)", x=array_of(b), ids=b.plain(1), axis=fixed(b, 2)))


@op("strings.GatherNd", only={"bad_indices_policy": ""})
def gather_nd(b: Builder, node: Node) -> Value:
    return b.result(code("x[tuple(ids.movedim(-1, 0).cpu().numpy())]", x=array_of(b), ids=b.plain(1)))


@op("strings.SelectV2")
def select(b: Builder, node: Node) -> Value:
    return b.result(code("np.where(test.cpu().numpy(), a, b)", test=b.plain(0), a=array_of(b, 1), b=array_of(b, 2)))


# Tables.


@dataclass(frozen=True, eq=False)
class _Table(Constant):
    """The handle of a table. `tensor` has its keys."""

    values: Tensor | None = None


@op("HashTable HashTableV2 MutableHashTableV2 MutableDenseHashTableV2", "*")
def table(b: Builder, node: Node) -> Term:
    if TABLE_KEYS not in node.attrs:
        raise Unsupported("its entries cannot be read")
    return _Table(node.attrs[TABLE_KEYS], values=node.attrs[TABLE_VALUES])


@op("LookupTableSize LookupTableSizeV2")
def table_size(b: Builder, node: Node) -> Term:
    return Sizes.of((b.term(0).shape or ())[0], "int64") if isinstance(b.term(0), _Table) else b.term(0)


@op("LookupTableFind LookupTableFindV2")
def find(b: Builder, node: Node) -> Term:
    handle = b.term(0)
    if not isinstance(handle, _Table) or handle.values is None:
        raise Unsupported("its table is not known")
    found = as_vocabulary(handle.tensor.read(), handle.values.read())
    settings: dict[str, Any] = {} if found.tokens.dtype == object else {"keys": code("int")}
    if found.values is None:
        settings |= {"first_index": found.first_index} | ({"invert": True} if found.invert else {})
    else:
        settings["values"] = (
            code("torch.uint8") if found.values.dtype == object else torch_dtype(found.values.dtype.name)
        )
    name, fill = _vocabulary(b, found)
    b.node = replace(node, origin=name or node.origin)
    module = b.module("tf2torch.nn.LookupTable", fill=fill, **settings)
    return b.result(call(module, features(b, 1), default=fixed(b, 2)))


def _vocabulary(b: Builder, found: Vocabulary) -> tuple[str, Fill]:
    """The layer's name and rules. A table that only the user's code holds is written into the mapping."""
    arrays = {"vocabulary": found.tokens} | ({} if found.values is None else {"values": found.values})
    twins = {name: learned_twin(b.checkpoint, array, b.node.name) for name, array in arrays.items()}
    held = {name: tensor for name, tensor in twins.items() if tensor}
    if len(held) == len(arrays):
        scope = held["vocabulary"].path.rpartition("/")[0]
        return scope, replace(by_recipe(b.checkpoint, held, "vocabulary", {}), tensors=())
    constants = (
        (name, {"value": values.tolist(), "shape": [values.size], "dtype": values.dtype.name})
        for name, values in zip(arrays, map(packed, arrays.values()), strict=True)
    )
    return "", Fill([{"to": name, "constant": constant} for name, constant in constants])
