"""Give each lookup table its entries, as the attributes `_keys` and `_values`, so that the graph holds all of it."""

from __future__ import annotations

from typing import Any

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.op_table import BODIES, PASSES_THROUGH, TABLE, TABLE_KEYS, TABLE_VALUES
from tf2torch.importers.tensorflow.runtime import tensorflow
from tf2torch.readers.graph_def.preprocessing import Entries, asset_files, table_entries
from tf2torch.readers.storage import learned


def stored_tables(checkpoint: Checkpoint, graph: Graph) -> dict[str, Entries]:
    """By the nodes that give their handles. The graph must still have its initialisers."""
    file = checkpoint.local / "saved_model.pb"
    has_assets = checkpoint.source_kind is SourceKind.SAVED_MODEL and file.is_file()
    return table_entries(graph, asset_files(file) if has_assets else {})


def fill_table(table: Node, entries: Entries | None) -> None:
    """A table without entries is refused if the outputs depend on it."""
    if entries is not None:
        keys, values = (learned(table.name, array, "") for array in entries)
        table.attrs = {"key_dtype": keys.dtype, "value_dtype": values.dtype, TABLE_KEYS: keys, TABLE_VALUES: values}
        table.kind = "HashTableV2" if table.kind.endswith("V2") or "Anonymous" in table.kind else "HashTable"


def fill_stored_tables(checkpoint: Checkpoint, graph: Graph) -> None:
    if tables := [node for node in graph.nodes.values() if node.kind in TABLE]:
        entries = stored_tables(checkpoint, graph)
        for table in tables:
            fill_table(table, entries.get(table.name))


def fill_live_table(graph: Graph, table: Node, handle: Any) -> None:
    """TensorFlow ends the process if it is asked for entries of another type, so those of a lookup are taken."""
    tf = tensorflow()
    if (lookup := _first_lookup(graph, graph, table.name)) is None:
        return
    dtypes = {"Tkeys": tf.as_dtype(lookup.attrs["Tin"].name), "Tvalues": tf.as_dtype(lookup.attrs["Tout"].name)}
    try:
        keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, **dtypes)
    except tf.errors.OpError:  # it was never initialised
        return
    if keys.shape.rank == values.shape.rank == 1:
        fill_table(table, (keys.numpy(), values.numpy()))


def _first_lookup(graph: Graph, body: Graph, name: str) -> Node | None:
    for node, position in body.consumers().get(name, ()):
        if node.kind == "LookupTableFindV2":
            return node
        places: list[tuple[Graph, str]] = [(body, node.name)] if node.kind in PASSES_THROUGH else []
        skipped = max((count for attribute, count in BODIES.items() if attribute in node.attrs), default=0)
        for function in map(graph.functions.__getitem__, node.callees()):
            places.append((function, node_name(list(function.inputs.values())[position - skipped])))
        if found := next(filter(None, (_first_lookup(graph, *place) for place in places)), None):
            return found
    return None
