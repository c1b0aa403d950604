"""Read the graph out of a GraphDef, a MetaGraphDef or a SavedModel, binary or text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tf2torch.common.errors import SourceError
from tf2torch.readers import protos, tensor_proto
from tf2torch.readers.graph_def.graph import (
    CALL_ATTRIBUTES,
    CALL_OPS,
    CONSTANT_OPS,
    MAX_NODES,
    Graph,
    GraphNode,
    check_node_count,
)
from tf2torch.readers.graph_def.sniffing import binary_message, text_message
from tf2torch.readers.guards import check_expansion, explain_impostor
from tf2torch.readers.wire import DELIMITED, Span, in_memory, map_file

_HEAD_SIZE = 1 << 20  # room for a long licence header
_UPDATE_OPS = {kind + op for kind in ("", "Resource") for op in ("ApplyAdam", "ApplyMomentum", "SparseApplyMomentum")}
_OPS_WITH_ATTRIBUTES = CONSTANT_OPS | CALL_OPS | _UPDATE_OPS | {"MatMul", "_FusedMatMul"}
_MAX_META_GRAPHS = 64
_NODE_IN_TEXT = re.compile(rb"node(?:_def)?[\s:]*[{<]")
_SMALLEST_NODE = 8  # bytes, with a name and an op of one letter each


def read_graphs(path: Path, message: str | None = None) -> list[Graph]:
    """One graph, or one for each set of tags in a SavedModel. `message` is told from the file if not given."""
    file = map_file(path)
    if impostor := explain_impostor(path):
        raise SourceError(impostor)
    head = file.data[:_HEAD_SIZE]
    try:
        if spelled := text_message(head):
            message, file = spelled, _from_text(file.copy(), spelled)
        message = message or binary_message(head) or "GraphDef"
        holders = list(islice(file.every(2), _MAX_META_GRAPHS + 1)) if message == "SavedModel" else [file]
        if len(holders) > _MAX_META_GRAPHS:
            raise SourceError(f"it holds more than {_MAX_META_GRAPHS} graphs")
        spans = [holder if message == "GraphDef" else holder.only(2) for holder in holders]
        graphs = [_graph(span) for span in spans if span]
        if not any(graph.nodes for graph in graphs):
            raise SourceError("it holds no nodes")
    except SourceError as error:
        raise SourceError(f"{path} cannot be read as a TensorFlow graph: {error}. Fetch or export it again.") from None
    values = [node.value for graph in graphs for node in graph.nodes if node.value]
    check_expansion(str(path), file.size, sum(tensor_proto.memory_size(v.shape, v.dtype) for v in values))
    return graphs


def _from_text(data: bytes, message: str) -> Span:
    from google.protobuf import text_format

    check_node_count(sum(1 for _ in islice(_NODE_IN_TEXT.finditer(data), MAX_NODES + 1)))
    parsed = protos.message_class(message)()
    try:
        text_format.Parse(data.decode("utf-8-sig"), parsed, allow_unknown_field=True)
    except RecursionError:
        raise SourceError("it is nested too deeply") from None
    except (text_format.Error, ValueError, TypeError, OverflowError) as error:
        if not data.rstrip().endswith((b"}", b">")) or data.count(b"{") > data.count(b"}"):
            raise SourceError("it is cut off (truncated)") from None
        place = re.match(r"\d+", str(error))
        raise SourceError(f"line {place[0]} is malformed" if place else "its text is malformed") from None
    return in_memory(parsed.SerializeToString())


def _graph(span: Span) -> Graph:
    if span.size > _SMALLEST_NODE * MAX_NODES:
        check_node_count(sum(1 for _ in islice(_node_spans(span), MAX_NODES + 1)))
    graph = Graph()
    for number, kind, value in span.fields():
        if (number, kind) == (1, DELIMITED):
            graph.add(_node(value, ""))
        elif (number, kind) == (2, DELIMITED):
            for function in value.every(1):
                signature = protos.parse("Signature", (function.only(1) or in_memory(b"")).copy())
                name = protos.text(signature.name)
                graph.arguments[name] = [protos.text(argument.name) for argument in signature.input_arg]
                for node in function.every(3):
                    graph.add(_node(node, name))
    return graph


def _node_spans(graph: Span) -> Iterator[Span]:
    for number, kind, value in graph.fields():
        if (number, kind) == (1, DELIMITED):
            yield value
        elif (number, kind) == (2, DELIMITED):
            for function in value.every(1):
                yield from function.every(3)


def _node(span: Span, function: str) -> GraphNode:
    node, attributes = GraphNode("", "", [], function), []
    for number, kind, value in span.fields():
        if kind != DELIMITED:
            continue
        if number == 1:
            node.name = protos.text(value.copy())
        elif number == 2:
            node.op = protos.text(value.copy())
        elif number == 3:
            node.inputs.append(protos.text(value.copy()))
        elif number == 5:
            attributes.append(value)
    if not node.name or not node.op:
        raise SourceError("a node has no name or no op")
    if node.op in _OPS_WITH_ATTRIBUTES:
        try:
            for attribute in attributes:
                _take_attribute(node, attribute)
        except SourceError as error:
            raise SourceError(f"at {node.name}, {error}") from None
    if node.op in CONSTANT_OPS and not node.value:
        raise SourceError(f"the constant {node.name} has no value")
    return node


def _take_attribute(node: GraphNode, attribute: Span) -> None:
    key = protos.text((attribute.only(1) or in_memory(b"")).copy())
    if key == "value" and node.op in CONSTANT_OPS and (proto := attribute.only(2, 8)):
        node.value = tensor_proto.describe(proto)
    elif key == "transpose_b":
        node.transposes_weights = protos.parse("Attr", attribute.copy()).value.b
    elif key == "use_nesterov":
        node.uses_nesterov = protos.parse("Attr", attribute.copy()).value.b
    elif key in CALL_ATTRIBUTES and (name := attribute.only(2, 10, 1)):
        node.calls[key] = protos.text(name.copy())
