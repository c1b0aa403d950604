"""What a graph holds of its preprocessing: lookup tables, bin edges, IDF weights and tf.Transform's statistics."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint.preprocessing import as_vocabulary
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable, some
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.core import check_node_count
from tf2torch.graph.op_table import BODIES, CALL, CONSTANT, FILLS_TABLE, KEEPS_VALUES, READS_TABLE, TABLE, Ops
from tf2torch.readers import protos
from tf2torch.readers.graph_def.parsing import reading_graph, stored_graphs
from tf2torch.readers.storage import learned, opened

_MAPPERS = r"scale_to_(z_score|gaussian|0_1)|scale_by_min_max|apply_buckets"  # tf.Transform's scopes
_IN_MAPPER = re.compile(rf"(^|/)({_MAPPERS})\w*/")
_OWN_SCOPE = re.compile(
    r"(String|Unicode)Split|UnicodeDecode|\w*_Lookup(_\d+)?|apply_vocab\w*|apply_buckets|assign_buckets\w*|transform(_\d+)?|\w*Call(_\d+)?"
)
_KEEPS_NUMBERS = Ops(KEEPS_VALUES, "Reshape ExpandDims Squeeze")
_ON_TEXT = Ops("StringLower StringSplit StaticRegexReplace UnicodeDecode")
_OF_INTEREST = Ops(_ON_TEXT, FILLS_TABLE, READS_TABLE, r"\w*Bucketize\w* Mul")
_STORED_KEYS = re.compile(r"(.*?)(/\.ATTRIBUTES/table)?-keys")
_WHOLE_LINE, _LINE_NUMBER = -2, -1
_MAX_DEPTH = 100
_ASSET_FILES, _COLLECTIONS, _ANY_LIST = 6, 4, 5  # fields of a MetaGraphDef, and of a collection

Entries = tuple[Array, Array]  # a table's keys and values


class _Use(NamedTuple):
    node: Node
    scope: str  # with the calls around it
    operands: list[Node | None]  # the nodes behind its inputs, through calls and identities


@dataclass
class _Walk:
    graph: Graph
    uses: list[_Use] = field(default_factory=list)
    visited: int = 0
    returned: dict[str, Node | None] = field(default_factory=dict)  # by each of the graph's own calls

    def visit(self, body: Graph, arguments: Mapping[str, Node | None], scope: str, depth: int = 0) -> list[Node | None]:
        """Returns the nodes behind the body's results."""
        self.visited += len(body.nodes)
        check_node_count(self.visited)
        if depth > _MAX_DEPTH:
            raise SourceError("its functions call themselves")
        results: dict[str, list[Node | None]] = {}
        first_values = {
            node_name(n.inputs[0]): n.inputs[-1] for n in body.nodes.values() if n.kind == "AssignVariableOp"
        }

        def source(tensor: str) -> Node | None:
            for _ in range(_MAX_DEPTH):
                name = node_name(tensor)
                if name in arguments or (node := body.nodes.get(name)) is None:
                    return arguments.get(name)
                if name in results:
                    index = tensor.rpartition(":")[2]
                    return next(iter(results[name][int(index) if index.isdecimal() else 0 :]), None)
                if node.kind == "VarHandleOp" and str(node.attrs.get("dtype")) == "string" and name in first_values:
                    tensor = first_values[name]  # an asset's path
                elif node.kind in _KEEPS_NUMBERS and node.kind != "PlaceholderWithDefault" and node.inputs:
                    tensor = node.inputs[0]
                else:
                    return node
            return None

        for node in body.nodes.values():
            here = scope + node.name[: node.name.rfind("/") + 1]
            callees = [(node.kind, 0)] if node.kind in self.graph.functions else []
            if node.kind in CALL or node.kind.endswith(("If", "While", "Case")):
                named = ((replace(node, attrs={name: node.attrs[name]}), name) for name in BODIES if name in node.attrs)
                callees = [(callee, BODIES[name]) for holder, name in named for callee in holder.callees()]
            for callee, skipped in callees:
                if function := self.graph.functions.get(callee):
                    given = dict(zip(function.inputs, map(source, node.inputs[skipped:]), strict=False))
                    results[node.name] = self.visit(function, given, here, depth + 1)
            if node.kind in _OF_INTEREST or _IN_MAPPER.search(here):
                self.uses.append(_Use(node, here, list(map(source, node.inputs))))
        if not depth:
            self.returned = {name: nodes[0] for name, nodes in results.items() if nodes}
        return list(map(source, body.outputs.values()))


def _walked(graph: Graph) -> _Walk:
    (walk := _Walk(graph)).visit(graph, {}, "")
    return walk


def may_preprocess(data: bytes) -> bool:
    """Whether a graph's bytes have any sign of it. This is far quicker than reading every node."""
    return any(sign in data for sign in (b"HashTable", b"Bucketize", b"scale_to_", b"scale_by_", b"apply_buckets"))


def asset_files(graph_file: Path) -> dict[str, Path]:
    """The files in a SavedModel's `assets/`, by the node that stands for each one's path."""
    files = {}
    with reading_graph(graph_file) as file:
        for meta_graph, _ in stored_graphs(file, "SavedModel"):
            entries = list(meta_graph.every(_ASSET_FILES))
            for collection in meta_graph.every(_COLLECTIONS):
                key, held = collection.only(1), collection.only(2, _ANY_LIST)
                if key and held and key.copy() == b"saved_model_assets":
                    entries += filter(None, (packed.only(2) for packed in held.every(1)))
            for entry in entries:
                if (tensor := entry.only(1, 1)) and (name := entry.only(2)):
                    path = graph_file.with_name("assets") / Path(protos.text(name.copy())).name
                    files[node_name(protos.text(tensor.copy()))] = path
    return files


def table_entries(graph: Graph, assets: Mapping[str, Path]) -> dict[str, Entries]:
    """For each table whose initialiser takes constants or an asset, by the node that gives its handle."""
    walk = _walked(graph)
    tables = _entries(walk.uses, assets)
    return {name: tables[node] for name, node in (graph.nodes | walk.returned).items() if node in tables}


def _entries(uses: list[_Use], assets: Mapping[str, Path]) -> dict[Node, Entries]:
    tables = {}
    for node, _, operands in uses:
        if node.kind not in FILLS_TABLE or len(operands) < 2 or (table := operands[0]) is None:
            continue
        given = [_constant(operand) for operand in operands[1:]]
        try:
            if "TextFile" in node.kind:
                if operands[1] and (file := assets.get(operands[1].name)):
                    tables[table] = _from_text_file(file, node, table)
            elif (keys := given[0]) and (values := given[1]) and keys.shape == values.shape:
                tables[table] = keys.read().reshape(-1), values.read().reshape(-1)
        except (ArithmeticError, LookupError, TypeError, ValueError, SourceError):
            continue  # it is reported as a table that cannot be read
    return tables


def _constant(node: Node | None) -> Tensor | None:
    return node.value if node and node.kind in CONSTANT else None


def _from_text_file(path: Path, initialiser: Node, table: Node) -> Entries:
    import numpy as np

    if not path.is_file():
        raise ValueError
    with opened(path) as file:
        lines = file.readall().replace(b"\r", b"").removesuffix(b"\n").split(b"\n")
    attrs = initialiser.attrs
    if (size := attrs.get("vocab_size", -1)) > len(lines):
        raise ValueError
    lines = lines[:size] if size > 0 else lines

    def column(side: str) -> Array:
        index, dtype = attrs[f"{side}_index"], table.attrs[f"{side}_dtype"]
        if index == _LINE_NUMBER:
            return np.arange(len(lines)) + int(attrs.get("offset", 0))
        delimiter = str(attrs.get("delimiter", "\t")).encode()
        items = lines if index == _WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
        parse = {"int": int, "float": float}.get(dtype.kind, bytes)
        return np.array(list(map(parse, items)), dtype.numpy)

    return column("key"), column("value")


def stored_entries(checkpoint: Checkpoint, keys: Tensor | None) -> Entries | None:
    """Those of a mutable table, which a checkpoint holds beside the variables."""
    values = checkpoint.tensors.get(f"{keys.path.removesuffix('keys')}values") if keys else None
    if keys is None or values is None or len(keys.shape) != 1 or keys.shape != values.shape:
        return None
    return keys.read(), values.read()


def add_learned(checkpoint: Checkpoint, graph: Graph, assets: Mapping[str, Path]) -> set[Path]:
    """List all of it with the role `preprocessing`, and note what cannot be read. Returns the assets that it read."""
    uses, listing = _walked(graph).uses, _Listing(checkpoint)
    tables, scopes = _entries(uses, assets), dict[Node, str]()
    for node, scope, operands in sorted(uses, key=lambda use: "Size" in use.node.kind):
        if node.kind in READS_TABLE and operands and operands[0]:
            scopes.setdefault(operands[0], scope)
    on_text, names = {_layer_scope(use.scope) for use in uses if use.node.kind in _ON_TEXT}, {}
    for table, entries in tables.items():
        # tf-keras' TextVectorization calls a lookup layer of its own.
        outer = re.sub(r"(?<=/)string_lookup(_\d+)?/$", "", own := _layer_scope(scopes.get(table, "")))
        names[own] = listing.add_table(_layer_name(outer if outer in on_text else own) or table.name, entries)
    for node, scope, operands in uses:
        constants = [operand for operand in operands if operand and _is_float(_constant(operand))]
        if "Bucketize" in node.kind and isinstance(edges := node.attrs.get("boundaries"), list):
            listing.add(_layer_name(scope) or node.name, {"bin_boundaries": edges}, "float32")
        elif node.kind == "Mul" and not _IN_MAPPER.search(scope):
            layer = names.get(scope) if scope else None
            for value in (constant.value for constant in constants if layer):
                if value and len(value.shape) == 1 and f"{layer}/idf_weights" not in checkpoint.tensors:
                    listing.add(str(layer), {"idf_weights": value.read()}, "float32")
        elif "Bucketize" in node.kind or (_IN_MAPPER.search(scope) and "Table" not in node.kind):
            for constant in constants:
                if not _IN_MAPPER.search(constant.origin):  # those inside are part of the formula
                    listing.mark(constant)
    # A mutable table has no initialiser.
    if unread := [t.name for t in scopes if t not in tables and t.kind in TABLE and "Mutable" not in t.kind]:
        checkpoint.notes.append(
            f"The entries of the lookup table {printable(some(unread))} cannot be read, and are left behind. "
            "If they come from a file, it must be in the SavedModel's assets/."
        )
    filled = (
        use.operands[1]
        for use in uses
        if "TextFile" in use.node.kind and use.operands[:1] and use.operands[0] in tables
    )
    return {assets[path.name] for path in filled if path and path.name in assets}


def add_stored_tables(checkpoint: Checkpoint) -> None:
    """Keras leaves the tables in which it counted tokens there too, but empty."""
    for keys in [tensor for tensor in checkpoint.tensors.values() if tensor.path.endswith("-keys") and tensor.size]:
        found = _STORED_KEYS.fullmatch(keys.path)
        if found and (values := checkpoint.tensors.get(f"{keys.path.removesuffix('keys')}values")):
            try:
                entries = stored_entries(checkpoint, keys)
            except SourceError:
                entries = None  # reading it again reports the damage
            if entries and found[2]:
                _Listing(checkpoint).add_table(found[1], entries)
            else:
                for tensor in (tensor for tensor in (keys, values) if tensor.role == "other"):
                    tensor.role = "preprocessing"


def _is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype.kind == "float"


def _layer_scope(scope: str) -> str:
    segments = scope.split("/")[:-1]
    while segments and _OWN_SCOPE.fullmatch(segments[-1]):
        segments.pop()
    return "".join(f"{segment}/" for segment in segments)


def _layer_name(scope: str) -> str:
    return _layer_scope(scope)[:-1].rpartition("/")[2]


class _Listing:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors

    def add_table(self, name: str, entries: Entries) -> str:
        found = as_vocabulary(*entries)
        held = {"vocabulary": found.tokens} | ({} if found.values is None else {"values": found.values})
        return self.add(name, held, "", {"first_index": found.first_index})

    def add(
        self, name: str, held: Mapping[str, object], dtype: str, settings: Mapping[str, object] | None = None
    ) -> str:
        """Returns its scope. A layer is in the graph once for each signature, and is listed only once."""
        for number in range(len(self._tensors) + 1):
            scope = f"{name}_{number}" if number else name
            new = [learned(f"{scope}/{part}", values, dtype, settings) for part, values in held.items()]
            old = [self._tensors.get(tensor.path) for tensor in new]
            if not any(old):
                self._tensors.update({tensor.path: tensor for tensor in new})
                break
            if all(a and a.settings == b.settings and _same(a, b) for a, b in zip(old, new, strict=True)):
                break
        return scope

    def mark(self, constant: Node) -> None:
        assert constant.value
        listed = self._tensors.get(constant.origin) or self._tensors.get(path := f"graph/{constant.origin}")
        if listed is None:
            self._tensors[path] = learned(path, constant.value.read(), "")
        elif listed.role == "other":
            listed.role = "preprocessing"


def _same(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype) and bool((first.read() == second.read()).all())
