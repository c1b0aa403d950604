"""An op graph as JSON. A weight is named by its path, and a large constant is left to the caller to store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import DTYPES, DType
from tf2torch.graph.core import Callee, Dims, Function, Graph, Node, PartialShape, TensorType

Json = dict[str, Any]


def to_json(graph: Graph, store: Callable[[Tensor], Any]) -> Json:
    """`store` gives what stands for a constant's values."""

    def tensor(value: Tensor, **more: Any) -> Json:
        return {"path": value.path, "shape": value.shape, "dtype": value.dtype.name, **more}

    def attribute(value: Any) -> Any:
        if isinstance(value, DType):
            return {"dtype": value.name}
        if isinstance(value, Dims):
            return {"dims": value.sizes}
        if isinstance(value, Callee):
            return {"function": value.name, "attrs": {name: attribute(inner) for name, inner in value.attrs.items()}}
        if isinstance(value, Tensor):
            return tensor(value, values=store(value))
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        return list(map(attribute, value)) if isinstance(value, list) else value

    def node(held: Node) -> Json:
        fields: Json = {"name": held.name, "kind": held.kind, "inputs": held.inputs, "controls": held.controls}
        fields |= {"types": held.types, "attrs": {name: attribute(value) for name, value in held.attrs.items()}}
        if held.weight:
            fields["weight"] = tensor(held.weight, name=held.weight.name)
        elif held.value and held.value.dtype.kind != "opaque":
            fields["value"] = attribute(held.value)
        return {name: value for name, value in fields.items() if value}

    def body(held: Graph) -> Json:
        return {"nodes": list(map(node, held.nodes.values())), "inputs": held.inputs, "outputs": held.outputs}

    functions = {
        name: body(f) | {"results": list(map(str, f.result_types)), "effects": f.effects, "stateful": f.is_stateful}
        for name, f in graph.called_functions(graph.nodes.values()).items()
    }
    return body(graph) | {"functions": functions, "version": graph.version}


def from_json(document: Json, load: Callable[[str, tuple[int, ...], DType, Any], Tensor]) -> Graph:
    """`load` makes a tensor of its path, shape and dtype, and of what `store` gave, which is None for a weight."""

    def tensor(stored: Json) -> Tensor:
        made = load(
            str(stored["path"]), tuple(map(int, stored["shape"])), DTYPES[stored["dtype"]], stored.get("values")
        )
        made.name = str(stored.get("name", ""))
        return made

    def attribute(stored: Any) -> Any:
        if not isinstance(stored, dict):
            return list(map(attribute, stored)) if isinstance(stored, list) else stored
        if "values" in stored:
            return tensor(stored)
        if "function" in stored:
            return Callee(str(stored["function"]), {name: attribute(inner) for name, inner in stored["attrs"].items()})
        if "dims" in stored:
            return Dims(_shape(stored["dims"]))
        return DTYPES[stored["dtype"]] if "dtype" in stored else bytes.fromhex(stored["bytes"])

    def fill(graph: Graph, stored: Json) -> None:
        for fields in stored["nodes"]:
            node = graph.put(Node(str(fields["name"]), str(fields["kind"]), origin=str(fields["name"])))
            node.inputs, node.controls = (list(map(str, fields.get(side, ()))) for side in ("inputs", "controls"))
            node.attrs = {name: attribute(value) for name, value in fields.get("attrs", {}).items()}
            node.types = [TensorType(str(dtype), _shape(shape)) for dtype, shape in fields.get("types", ())]
            node.weight = tensor(fields["weight"]) if "weight" in fields else None
            node.value = tensor(fields["value"]) if "value" in fields else node.weight
        graph.inputs, graph.outputs = ({k: str(v) for k, v in stored[side].items()} for side in ("inputs", "outputs"))

    functions = {}
    for name, stored in document["functions"].items():
        functions[name] = Function(effects=list(map(str, stored["effects"])), is_stateful=bool(stored["stateful"]))
        functions[name].result_types = [DTYPES[dtype] for dtype in stored["results"]]
        fill(functions[name], stored)
    graph = Graph(functions=functions, version=int(document["version"]))
    fill(graph, document)
    return graph


def _shape(sizes: list[Any] | None) -> PartialShape | None:
    return None if sizes is None else tuple(None if size is None else int(size) for size in sizes)
