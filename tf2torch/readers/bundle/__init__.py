"""TensorFlow checkpoints: `PREFIX.index` with `PREFIX.data-00000-of-0000N`."""

from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import SourceError
from tf2torch.readers.bundle.graph_roles import assign_roles_by_graph
from tf2torch.readers.bundle.index import read_index
from tf2torch.readers.bundle.keras_models import reconcile_names
from tf2torch.readers.bundle.object_graph import GRAPH_KEY, read_object_graph
from tf2torch.readers.bundle.optimizers import read_optimizers
from tf2torch.readers.name_roles import assign_roles_by_name

_VARIABLE_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def open_bundle(index: Path) -> Checkpoint:
    tensors, shards = read_index(index)
    keys = {tensor.path for tensor in tensors}
    for tensor in tensors:
        cut = tensor.path.removesuffix(_VARIABLE_VALUE)
        if cut not in keys:
            tensor.key, tensor.path = tensor.path, cut

    graph, damage = None, shards.damage()
    record = next((tensor for tensor in tensors if tensor.path == GRAPH_KEY), None)
    if record:
        try:
            graph = read_object_graph(record, tensors)
        except SourceError as error:
            damage = damage or [f"The object graph cannot be read: {error}"]
    notes: list[str] = []
    if graph:
        notes += assign_roles_by_graph(graph, tensors)
        notes += reconcile_names(graph.nodes, tensors)
    else:
        notes += assign_roles_by_name(tensors)

    prefix = str(index).removesuffix(".index")
    checkpoint = Checkpoint(
        Path(prefix),
        SourceKind.TF2_CHECKPOINT if record else SourceKind.TF1_CHECKPOINT,
        tensors,
        files=[index, *shards.paths(), Path(prefix + ".meta"), index.with_name("checkpoint")],
        graph=graph.root if graph else None,
        notes=notes,
        damage=damage,
        optimizers=read_optimizers(graph, tensors) if graph else None,
    )
    if any(tensor.path.endswith("-keys") for tensor in tensors):
        from tf2torch.readers.graph_def.preprocessing import add_stored_tables

        add_stored_tables(checkpoint)
    return checkpoint
