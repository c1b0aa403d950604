"""Parse graph files with TensorFlow's own message classes."""

from importlib import import_module
from pathlib import Path
from typing import Any

from tf2torch.common.errors import SourceError
from tf2torch.importers.tensorflow.runtime import tensorflow
from tf2torch.readers.graph_def.sniffing import binary_message, text_message

_HEAD_SIZE = 1 << 20


def read_meta_graph(path: Path, message: str | None = None) -> Any:
    """A plain graph is wrapped in one. Of a SavedModel's, it is the one for serving."""
    v1 = tensorflow().compat.v1
    from google.protobuf import text_format
    from google.protobuf.message import DecodeError

    saved_model = import_module("tensorflow.core.protobuf.saved_model_pb2").SavedModel
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SourceError(f"Cannot read the graph {path.name}: {error.strerror}. Copy the whole model.") from None
    spelled = text_message(data[:_HEAD_SIZE])
    message = message or spelled or binary_message(data[:_HEAD_SIZE]) or "GraphDef"
    parsed = {"SavedModel": saved_model, "GraphDef": v1.GraphDef}.get(message, v1.MetaGraphDef)()
    try:
        if spelled:
            text_format.Parse(data.decode("utf-8-sig"), parsed, allow_unknown_field=True)
        else:
            parsed.ParseFromString(data)
        if message == "SavedModel":
            return min(parsed.meta_graphs, key=_distance_from_serving)
    except (DecodeError, text_format.Error, ValueError):
        raise SourceError(f"The graph {path.name} is cut off or corrupt. Fetch or export it again.") from None
    return v1.MetaGraphDef(graph_def=parsed) if message == "GraphDef" else parsed


def _distance_from_serving(meta_graph: Any) -> tuple[bool, int]:
    tags = meta_graph.meta_info_def.tags
    return "serve" not in tags, len(tags)
