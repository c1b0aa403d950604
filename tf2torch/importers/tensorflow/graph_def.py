"""Between our op graph and TensorFlow's GraphDef, with the help of TensorFlow's op registry."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import DType
from tf2torch.common.errors import SourceError
from tf2torch.graph import Callee, Dims, Function, Graph, Library, Node, PartialShape, TensorType, index_of, node_name
from tf2torch.graph.op_table import BACK_EDGE, BODIES, CONSTANT, MERGE, TABLE_KEYS, TABLE_VALUES, VARIABLE, WHILE
from tf2torch.importers.tensorflow.program import Program, RunFailure
from tf2torch.importers.tensorflow.runtime import short_message, tensorflow
from tf2torch.readers import protos
from tf2torch.readers.graph_def.parsing import attribute_value, parse_graph, reading_graph, stored_graphs
from tf2torch.readers.wire import Span

_LAST_WITHOUT_PARTIAL_SHAPES = 21  # up to this version, a placeholder with a free dimension declared no axes


def read_meta_graph(path: Path, message: str | None = None) -> tuple[Any, Program]:
    """The MetaGraphDef, which is empty for a plain graph, and its graph. Of a SavedModel's, the one for serving."""
    v1 = tensorflow().compat.v1
    from google.protobuf.message import DecodeError

    saved_model = import_module("tensorflow.core.protobuf.saved_model_pb2").SavedModel
    classes = {"SavedModel": saved_model, "MetaGraphDef": v1.MetaGraphDef, "GraphDef": v1.GraphDef}
    with reading_graph(path) as file:
        stored = stored_graphs(file, message, classes.__getitem__)
        try:
            found = [(v1.MetaGraphDef.FromString(holder.copy()), graph) for holder, graph in stored]
            meta_graph, graph = min(found, key=lambda pair: _distance_from_serving(pair[0]))
        except (DecodeError, ValueError):
            raise SourceError("it is cut off or corrupt") from None
        return meta_graph, from_graph_def(graph)


def _distance_from_serving(meta_graph: Any) -> tuple[bool, int]:
    tags = meta_graph.meta_info_def.tags
    return "serve" not in tags, len(tags)


def from_graph_def(stored: Span) -> Program:
    graph = parse_graph(stored)
    keeps_shapes = all(_is_as_exported(node, graph.version) for node in graph.nodes.values())
    functions = Library({name: partial(_numbered, graph, name, keeps_shapes) for name in graph.functions})
    for node in graph.nodes.values():
        _complete(node, keeps_shapes)
        if not all(tensor.partition(":")[2].isdecimal() for tensor in node.inputs):
            raise SourceError(f"an input of {node.name} is malformed")
    return Program(graph.nodes, functions=functions, version=graph.version)


def _stated_shapes(node: Node) -> tuple[PartialShape | None, ...]:
    stated = node.attrs.get("_output_shapes")
    if isinstance(stated, list) and all(isinstance(shape, Dims) for shape in stated):
        return tuple(shape.sizes for shape in stated)
    return ()


def _is_as_exported(node: Node, version: int) -> bool:
    """People replace or loosen the inputs of a graph, and the shapes that it records are then out of date."""
    if node.kind != "Placeholder":
        return True
    declared = getattr(node.attrs.get("shape"), "sizes", None)
    if declared == () and version <= _LAST_WITHOUT_PARTIAL_SHAPES:
        return bool(_stated_shapes(node))
    return _stated_shapes(node) == (declared,)


def _complete(node: Node, keeps_shapes: bool) -> None:
    """Add the defaults that exports strip, and drop the hints on placement."""
    if keeps_shapes:
        node.stated_shapes = _stated_shapes(node)
    node.attrs = _defaults(node.kind) | {name: value for name, value in node.attrs.items() if not name.startswith("_")}


def _numbered(graph: Graph, name: str, keeps_shapes: bool) -> Function:
    """A function names the outputs of its nodes, where a graph numbers them."""
    function = graph.functions[name]
    for node in function.nodes.values():
        _complete(node, keeps_shapes)

    def number(tensor: str) -> str:
        source, _, output = tensor.partition(":")
        if source in function.inputs:
            return tensor
        node = function.nodes.get(source)
        spellings = _output_names(graph, node) if node else []
        if output in spellings:
            return f"{source}:{spellings.index(output)}"
        if node and not spellings and output.rpartition(":")[2].isdecimal():  # a custom op, which cannot be run
            return f"{source}:{index_of(output)}"
        raise SourceError(f"The function {name} is malformed at {tensor}. Export the model again.")

    for node in function.nodes.values():
        node.inputs = list(map(number, node.inputs))
    function.outputs = {result: number(tensor) for result, tensor in function.outputs.items()}
    return function


def _output_names(graph: Graph, node: Node) -> list[str]:
    """How a function spells each of the node's outputs, as in `output:2`."""
    if node.kind in graph.functions:
        return [f"{name}:0" for name in graph.functions[node.kind].outputs]
    names = []
    for result in getattr(op_definition(node.kind), "output_arg", ()):
        if result.type_list_attr:
            size = len(node.attrs.get(result.type_list_attr, ()))
        else:
            size = node.attrs.get(result.number_attr, 1)
        names += [f"{result.name}:{at}" for at in range(size)]
    return names


@cache
def op_definition(kind: str) -> Any:
    """None for an op that this TensorFlow lacks."""
    tensorflow()
    return import_module("tensorflow.python.framework.op_def_registry").get(kind)


@cache
def _defaults(kind: str) -> dict[str, Any]:
    declared = (entry for entry in getattr(op_definition(kind), "attr", ()) if entry.HasField("default_value"))
    return {e.name: attribute_value(protos.parse("AttrValue", e.default_value.SerializeToString())) for e in declared}


def to_graph_def(graph: Graph, nodes: Iterable[Node]) -> Any:
    """These nodes and the functions that they run. The values of variables are not in it."""
    graph_def, nodes = tensorflow().compat.v1.GraphDef(), list(nodes)
    graph_def.versions.producer = graph.version
    for node in nodes:
        _write_node(graph_def.node.add(), node, node.inputs)
    for name, function in graph.called_functions(nodes).items():
        _write_function(graph_def.library.function.add(), graph, name, function)
    return graph_def


def _write_function(stored: Any, graph: Graph, name: str, function: Function) -> None:
    def spelled(tensor: str) -> str:
        source = node_name(tensor)
        if source in function.inputs:
            return source
        return f"{source}:{_output_names(graph, function.nodes[source])[index_of(tensor)]}"

    signature = stored.signature
    signature.name, signature.is_stateful = name, function.is_stateful
    for argument in function.inputs:
        signature.input_arg.add(name=argument, type=protos.code_of(function.nodes[argument].attrs["dtype"]))
    for (result, tensor), dtype in zip(function.outputs.items(), function.result_types, strict=True):
        signature.output_arg.add(name=result, type=protos.code_of(dtype))
        stored.ret[result] = spelled(tensor)
    for effect in function.effects:
        signature.control_output.append(effect)
        stored.control_ret[effect] = effect
    for node in function.nodes.values():
        if node.name not in function.inputs:
            _write_node(stored.node_def.add(), node, list(map(spelled, node.inputs)))


def _write_node(stored: Any, node: Node, inputs: list[str]) -> None:
    stored.name, stored.op = node.name, node.kind
    stored.input.extend([*inputs, *(f"^{name}" for name in node.controls)])
    attrs = dict(node.attrs)
    if node.kind in CONSTANT:
        attrs.setdefault("value", node.value)
    elif node.kind in VARIABLE or TABLE_KEYS in attrs:  # those of one name would share their value
        attrs = {name: value for name, value in attrs.items() if name not in (TABLE_KEYS, TABLE_VALUES)}
        attrs |= {"shared_name": node.name, "container": ""}
    for name, value in attrs.items():
        _write_attribute(stored.attr[name], value)


def _write_attribute(stored: Any, value: Any) -> None:
    if isinstance(value, bytes):
        stored.MergeFromString(value)
    elif isinstance(value, list):
        stored.list.SetInParent()
        for field, item in map(_encoded, value):
            getattr(stored.list, field).append(item)
    else:
        field, item = _encoded(value)
        stored.MergeFrom(type(stored)(**{field: item}))


def _encoded(value: Any) -> tuple[str, Any]:
    """The field of an AttrValue that holds it, and what goes there."""
    tf = tensorflow()
    if isinstance(value, DType):
        return "type", protos.code_of(value)
    if isinstance(value, Dims):
        return "shape", tf.TensorShape(value.sizes).as_proto()
    if isinstance(value, Callee):
        callee = tf.compat.v1.NameAttrList(name=value.name)
        for name, inner in value.attrs.items():
            _write_attribute(callee.attr[name], inner)
        return "func", callee
    if isinstance(value, Tensor):
        proto = import_module("tensorflow.core.framework.tensor_pb2").TensorProto(
            dtype=protos.code_of(value.dtype), tensor_shape=tf.TensorShape(value.shape).as_proto()
        )
        if value.dtype.kind == "string":
            proto.string_val.extend(value.read().flat)
        else:
            proto.tensor_content = value.read().tobytes()
        return "tensor", proto
    if isinstance(value, str):
        return "s", value.encode("utf-8", "surrogateescape")
    return {bool: "b", int: "i", float: "f"}[type(value)], value


def to_tensorflow(graph: Graph, nodes: list[Node]) -> Any:
    """A tf.Graph of these nodes. Each node is given the types that TensorFlow infers for its outputs."""
    tf = tensorflow()
    imported = tf.Graph()
    try:
        with imported.as_default():
            tf.graph_util.import_graph_def(to_graph_def(graph, nodes), name="")
    except (ValueError, tf.errors.OpError) as error:
        raise RunFailure(f"TensorFlow {tf.__version__} rejects the graph: {short_message(error)}") from None
    for node in nodes:
        node.types = [_type(tensor) for tensor in imported.get_operation_by_name(node.name).outputs]
        if node.kind == "VarHandleOp":
            node.types = [TensorType("resource", node.attrs["shape"].sizes)]
    return imported


def _type(tensor: Any) -> TensorType:
    shape = tensor.shape
    return TensorType(tensor.dtype.base_dtype.name, None if shape.rank is None else tuple(shape.as_list()))


def infer_types(graph: Graph) -> None:
    """Give every tensor its dtype and shape, also inside loops and branches. Custom ops leave them unknown after."""
    unknown = [node.name for node in graph.nodes.values() if not _is_known(graph, node)]
    consumers, blocked = graph.consumers(), set(unknown)
    for name in unknown:
        fresh = {node.name for node, _ in consumers[name]} - blocked
        blocked |= fresh
        unknown += fresh
    nodes = [node for node in graph.nodes.values() if node.name not in blocked]
    steady = [node for node in nodes if _is_loop_variable(graph, node)]
    for (
        attempt
    ) in count():  # a variable of a TF1 loop is taken to keep its shape, until the loop's body shows otherwise
        _complete_shapes(graph, nodes, to_tensorflow(graph, nodes), set(steady))
        confirmed = [merge for merge in steady if _keeps_shape(graph, merge)]
        if confirmed == steady:
            break
        steady = [] if attempt else confirmed
    for node in nodes:
        for attribute in BODIES.keys() & node.attrs.keys():
            operands = [graph.type_of(tensor) for tensor in node.inputs[BODIES[attribute] :]]
            if node.kind in WHILE:  # a loop's variables may change their shapes
                operands = [
                    ours if ours.dtype == "resource" else kept for ours, kept in zip(operands, node.types, strict=True)
                ]
            for name in replace(node, attrs={attribute: node.attrs[attribute]}).callees():
                _infer_body(graph, graph.functions[name], operands)


def _is_loop_variable(graph: Graph, node: Node) -> bool:
    return node.kind in MERGE and len(node.inputs) == 2 and graph.producer(node.inputs[1]).kind in BACK_EDGE


def _keeps_shape(graph: Graph, merge: Node) -> bool:
    first, later = merge.types[0].shape, graph.type_of(merge.inputs[-1]).shape
    if first is None or merge.types[0].dtype == "resource":
        return True
    return (
        later is not None
        and len(later) == len(first)
        and all(a in (None, b) for a, b in zip(first, later, strict=True))
    )


def _complete_shapes(graph: Graph, nodes: list[Node], imported: Any, steady: set[Node]) -> None:
    """Add the sizes that TensorFlow knew when it built the graph, but cannot infer from the file.

    They come from the shape arithmetic and from the shapes that the file records. TensorFlow carries them onward.
    """
    from tf2torch.graph.patterns.values import Values

    values, improved = Values(graph), set()
    for node in graph.upstream(node.name for node in nodes):
        follows_improved = any(node_name(tensor) in improved for tensor in node.inputs)
        if follows_improved:
            improved.add(node.name)
        if any(shape is None or None in shape for _, shape in node.types):
            operation, before = imported.get_operation_by_name(node.name), node.types
            if node in steady:
                enter = graph.producer(node.inputs[0])
                _refine(node, operation, [graph.type_of(tensor).shape for tensor in enter.inputs[:1]] + [()])
            elif follows_improved and not _is_loop_variable(graph, node):
                _refine(node, operation, _inferred_again(operation))
            _refine(node, operation, node.stated_shapes)
            values.learn_sizes(node)
            _refine(node, operation, [values.type_of(tensor).shape for tensor in node.outputs])
            if node.types != before:
                improved.add(node.name)


def _inferred_again(operation: Any) -> list[PartialShape | None]:
    """TensorFlow infers an op's shapes only when the op is made, so this makes it a second time."""
    try:
        twin = operation.graph.create_op(operation.type, list(operation.inputs), attrs=dict(operation.node_def.attr))
    except (ValueError, TypeError):
        return []
    return [_type(tensor).shape for tensor in twin.outputs]


def _refine(node: Node, operation: Any, shapes: Sequence[PartialShape | None]) -> None:
    if len(shapes) != len(node.types):
        return
    node.types = list(node.types)
    for index, (tensor, shape) in enumerate(zip(operation.outputs, shapes, strict=True)):
        is_news = shape not in (None, node.types[index].shape) and node.types[index].dtype != "resource"
        if is_news and tensor.shape.is_compatible_with(shape):
            tensor.set_shape(shape)
            node.types[index] = _type(tensor)


def _is_known(graph: Graph, node: Node) -> bool:
    inner = (other for body in graph.called_functions([node]).values() for other in body.nodes.values())
    return all(other.kind in graph.functions or op_definition(other.kind) for other in (node, *inner))


def _infer_body(graph: Graph, function: Function, operands: list[TensorType]) -> None:
    body = Graph(function.copy().nodes, functions=graph.functions, version=graph.version)
    consumers = body.consumers()
    for name, operand in zip(function.inputs, operands, strict=False):
        argument = body.nodes[name]
        argument.attrs = {**argument.attrs, "shape": Dims(operand.shape)}
        reads = [node.attrs["dtype"] for node, _ in consumers[name] if "dtype" in node.attrs]
        if operand.dtype == "resource" and reads:  # only a variable's own op tells TensorFlow its shape
            argument.kind, argument.attrs = "VarHandleOp", {**argument.attrs, "dtype": reads[0]}
    infer_types(body)
    for name, node in body.nodes.items():
        function.nodes[name].types = node.types
