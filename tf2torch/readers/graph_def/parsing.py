"""Read the op graph out of a GraphDef, a MetaGraphDef or a SavedModel, binary or text.

Functions and attributes are decoded when they are first used, since most of them never are. Inside a function,
a tensor is still spelled `node:output:index`: only TensorFlow's op registry can number it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from tf2torch.common.errors import SourceError
from tf2torch.graph import Callee, Dims, Function, Graph, Library, Node, TensorType, tensor_name
from tf2torch.graph.core import MAX_NODES, check_node_count
from tf2torch.graph.op_table import CONSTANT
from tf2torch.readers import protos, tensor_proto
from tf2torch.readers.graph_def.sniffing import binary_message, text_message
from tf2torch.readers.guards import check_expansion, explain_impostor
from tf2torch.readers.wire import DELIMITED, Span, in_memory, map_file

_HEAD_SIZE = 1 << 20  # room for a long licence header
_MAX_META_GRAPHS = 64
_NODE_IN_TEXT = re.compile(rb"node(?:_def)?[\s:]*[{<]")
_SMALLEST_NODE = 8  # bytes, with a name and an op of one letter each
_SMALL_ATTRIBUTE = 256  # bytes
_EMPTY = in_memory(b"")


def read_graphs(path: Path, message: str | None = None) -> list[Graph]:
    """One graph, or one for each set of tags in a SavedModel, with all of its functions checked."""
    with reading_graph(path) as file:
        graphs = [parse_graph(graph) for _, graph in stored_graphs(file, message)]
        nodes = [node for graph in graphs for node in all_nodes(graph)]
        if not nodes:
            raise SourceError("it holds no nodes")
    values = (node.value for node in nodes if node.value)
    check_expansion(str(path), file.size, sum(tensor_proto.memory_size(v.shape, v.dtype) for v in values))
    return graphs


def all_nodes(graph: Graph) -> list[Node]:
    """Also those of functions that nothing calls."""
    return [node for body in (graph, *graph.functions.values()) for node in body.nodes.values()]


@contextmanager
def reading_graph(path: Path) -> Iterator[Span]:
    file = map_file(path)
    if impostor := explain_impostor(path):
        raise SourceError(impostor)
    try:
        yield file
    except SourceError as error:
        raise SourceError(f"{path} cannot be read as a TensorFlow graph: {error}. Fetch or export it again.") from None


def stored_graphs(
    file: Span, message: str | None, message_class: Callable[[str], Any] = protos.message_class
) -> list[tuple[Span, Span]]:
    """Each MetaGraphDef, which a plain graph lacks, and its GraphDef. `message` is told from the file if not given."""
    head = file.data[:_HEAD_SIZE]
    if spelled := text_message(head):
        message, file = spelled, _from_text(file.copy(), message_class(spelled)())
    message = message or binary_message(head) or "GraphDef"
    if message == "GraphDef":
        return [(_EMPTY, file)]
    holders = list(islice(file.every(2), _MAX_META_GRAPHS + 1)) if message == "SavedModel" else [file]
    if len(holders) > _MAX_META_GRAPHS:
        raise SourceError(f"it holds more than {_MAX_META_GRAPHS} graphs")
    return [(holder, graph) for holder in holders if (graph := holder.only(2))]


def _from_text(data: bytes, parsed: Any) -> Span:
    from google.protobuf import text_format

    check_node_count(sum(1 for _ in islice(_NODE_IN_TEXT.finditer(data), MAX_NODES + 1)))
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


def parse_graph(span: Span) -> Graph:
    if span.size > _SMALLEST_NODE * MAX_NODES:
        check_node_count(sum(1 for _ in islice(_node_spans(span), MAX_NODES + 1)))
    graph, functions = Graph(), {}
    for number, kind, value in span.fields():
        if (number, kind) == (1, DELIMITED):
            graph.put(_node(value, ""))
        elif (number, kind) == (2, DELIMITED):
            for function in value.every(1):
                signature = protos.parse("Signature", next(function.every(1), _EMPTY).copy())
                functions[protos.text(signature.name)] = partial(_function, signature, function)
        elif (number, kind) == (4, DELIMITED):
            graph.version = protos.parse("Versions", value.copy()).producer
    graph.functions = Library(functions)
    return graph


def _node_spans(graph: Span) -> Iterator[Span]:
    for number, kind, value in graph.fields():
        if (number, kind) == (1, DELIMITED):
            yield value
        elif (number, kind) == (2, DELIMITED):
            for function in value.every(1):
                yield from function.every(3)


def _function(signature: Any, span: Span) -> Function:
    function, returned = Function(is_stateful=signature.is_stateful), {}
    for argument in signature.input_arg:
        name, dtype = protos.text(argument.name), protos.dtype_of(argument.type)
        function.put(Node(name, "Placeholder", attrs={"dtype": dtype}, types=[TensorType(dtype.name)]))
        function.inputs[name] = f"{name}:0"
    prefix = f"{protos.text(signature.name)}/"
    for number, kind, value in span.fields():
        if (number, kind) == (3, DELIMITED):
            function.put(_node(value, prefix))
        elif (number, kind) == (4, DELIMITED):
            pair = protos.parse("Pair", value.copy())
            returned[pair.key] = tensor_name(protos.text(pair.value))
        elif (number, kind) == (6, DELIMITED):
            function.effects.append(protos.text(protos.parse("Pair", value.copy()).value))
    for result in signature.output_arg:
        function.outputs[protos.text(result.name)] = returned.get(result.name, "")
        function.result_types.append(protos.dtype_of(result.type))
    return function


def _node(span: Span, prefix: str) -> Node:
    node, attributes = Node("", ""), []
    for number, kind, value in span.fields():
        if kind != DELIMITED:
            continue
        if number == 1:
            node.name = protos.text(value.copy())
        elif number == 2:
            node.kind = protos.text(value.copy())
        elif number == 3 and (source := protos.text(value.copy())).startswith("^"):
            node.controls.append(source[1:])
        elif number == 3:
            node.inputs.append(tensor_name(source))
        elif number == 5:
            attributes.append(value)
    if not node.name or not node.kind:
        raise SourceError("a node has no name or no op")
    node.origin, node.attrs = prefix + node.name, _Attributes(attributes)
    if node.kind in CONSTANT:
        try:
            node.attrs = dict(node.attrs)
        except SourceError as error:
            raise SourceError(f"at {node.name}, {error}") from None
        if not isinstance(constant := node.attrs.get("value"), tensor_proto.StoredValue):
            raise SourceError(f"the constant {node.name} has no value")
        node.value, constant.path = constant, node.name
        del node.attrs["value"]
        if constant.dtype.kind == "opaque":  # it is no array, so only its bytes can rebuild it
            node.attrs["value"] = next(
                stored.copy() for entry in attributes if entry.only(2, 8) for stored in entry.every(2)
            )
    return node


class _Attributes(Mapping[str, Any]):
    def __init__(self, stored: list[Span]) -> None:
        self._stored = stored

    @cached_property
    def _decoded(self) -> dict[str, Any]:
        return dict(map(_attribute, self._stored))

    def __getitem__(self, name: str) -> Any:
        return self._decoded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded)

    def __len__(self) -> int:
        return len(self._decoded)


def _attribute(entry: Span) -> tuple[str, Any]:
    if entry.size <= _SMALL_ATTRIBUTE and (small := _small_attribute(entry.copy())):
        return small
    name = protos.text((entry.only(1) or _EMPTY).copy())
    if tensor := entry.only(2, 8):
        return name, tensor_proto.describe(tensor)
    return name, attribute_value(protos.parse("Attr", entry.copy()).value)


@lru_cache(maxsize=4096)
def _small_attribute(data: bytes) -> tuple[str, Any] | None:
    """Most attributes recur, as `T: float` does. A tensor is left in its file."""
    entry = protos.parse("Attr", data)
    return None if entry.value.HasField("tensor") else (protos.text(entry.key), attribute_value(entry.value))


def attribute_value(message: Any) -> Any:
    """An AttrValue, as the op graph holds it."""
    fields = message.ListFields()
    if len(fields) == 1 and (kind := fields[0][0].name) in _DECODERS:
        return _DECODERS[kind](fields[0][1])
    if message.HasField("list") and not message.list.tensor:
        return [_DECODERS[field.name](item) for field, items in message.list.ListFields() for item in items]
    return bytes(message.SerializeToString())


def _callee(message: Any) -> Callee:
    return Callee(protos.text(message.name), {protos.text(e.key): attribute_value(e.value) for e in message.attr})


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": lambda data: data.decode("utf-8", "surrogateescape"),
    "i": int,
    "f": float,
    "b": bool,
    "type": protos.dtype_of,
    "shape": lambda shape: Dims(protos.partial_shape(shape)),
    "func": _callee,
}
