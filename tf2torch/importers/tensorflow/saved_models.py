"""TF2 SavedModels, read from their protos: `tf.saved_model.load` takes far longer than the run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint import Node as Place
from tf2torch.checkpoint.aliases import escaped
from tf2torch.common.errors import SourceError, Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import natural_key
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.op_table import CALL, VARIABLE
from tf2torch.importers.tensorflow.examples import start_behind_parser
from tf2torch.importers.tensorflow.graph_def import read_meta_graph
from tf2torch.importers.tensorflow.graph_files import open_meta_graph
from tf2torch.importers.tensorflow.input_tensors import before_first_weights, describe_tensors, require_used
from tf2torch.importers.tensorflow.linking import STATE_NOTE, layer_settings, original_of
from tf2torch.importers.tensorflow.program import Input, Model, Program, choose_signature, link
from tf2torch.importers.tensorflow.tables import fill_table, stored_tables
from tf2torch.readers.graph_def.preprocessing import Entries, stored_entries
from tf2torch.readers.keras.config import as_dict
from tf2torch.readers.keras_metadata import layer_records, parse_record
from tf2torch.readers.protos import dtype_of, partial_shape

Route = tuple[str | int, ...]


def open_saved_model(checkpoint: Checkpoint, options: RecordingOptions) -> Model:
    text = checkpoint.local / "saved_model.pbtxt"
    binary = text.with_suffix(".pb")
    meta_graph, program = read_meta_graph(text if text.is_file() and not binary.is_file() else binary, "SavedModel")
    if not meta_graph.object_graph_def.nodes:
        return open_meta_graph(checkpoint, meta_graph, program, options)
    try:
        return _Export(checkpoint, meta_graph, program).model(options)
    except LookupError as error:
        raise SourceError(f"{checkpoint.location} refers to a part that it lacks ({error}). Export it again.") from None


class _Export:
    def __init__(self, checkpoint: Checkpoint, meta_graph: Any, stored: Graph) -> None:
        self._checkpoint, self._stored = checkpoint, stored
        self._objects = meta_graph.object_graph_def.nodes
        self._functions = meta_graph.object_graph_def.concrete_functions
        self._tensors = self._tensors_by_object()
        self._configs = self._keras_configs()

    def model(self, options: RecordingOptions) -> Model:
        program = Program(functions=self._stored.functions, version=self._stored.version)
        function = self._entry_point(options.signature)
        inputs = self._inputs(function)
        arguments = [program.feed(described) for described in inputs]
        captures = {number: self._capture(program, number) for number in self._functions[function].bound_inputs}
        arguments += [captures[number] for number in self._functions[function].bound_inputs]
        call = program.add(Node("call", function, arguments)).name
        results = _tensor_specs(self._functions[function].output_signature)
        named = {output_name(route): f"{call}:{at}" for at, (route, _) in enumerate(results)}
        program.outputs = {name: named[name] for name in self._in_keras_order(list(named), "output_layers")}
        program.flatten()
        if options.output_tensors:
            program.choose_outputs(options.output_tensors)
        by_name = {described.name: described for described in inputs}
        inputs = [by_name[name] for name in self._input_order(list(by_name))]
        if chosen := describe_tensors(program, options.fed_tensors):
            program.redirect({tensor: program.feed(described) for tensor, described in chosen.items()})
        if (features := start_behind_parser(program)) or chosen:
            needed = {node.name for node in program.upstream(program.outputs.values())}
            program.inputs = {name: tensor for name, tensor in program.inputs.items() if node_name(tensor) in needed}
            require_used(program, chosen)
            every = {described.name: described for described in (*inputs, *chosen.values(), *features)}
            inputs = [described for name, described in every.items() if name in program.inputs]
        program.prune()
        self._link(program, {n: node_name(t) for n, t in captures.items() if node_name(t) in program.nodes})
        program.link_constants(self._checkpoint)
        return Model(inputs, lambda _: program, before_first_weights(program))

    def _children(self, number: int | None) -> dict[str, int]:
        return {} if number is None else {child.local_name: child.node_id for child in self._objects[number].children}

    def _concrete(self, number: int | None) -> list[str]:
        if number is None:
            return []
        bare = self._objects[number].bare_concrete_function.concrete_function_name
        return [bare] if bare else list(self._objects[number].function.concrete_functions)

    def _entry_point(self, signature: str | None) -> str:
        root = self._children(0)
        signatures = self._children(root.get("signatures"))
        methods = {name: n for name, n in root.items() if self._concrete(n) and name not in signatures}
        if signature is None and not signatures and "__call__" in methods:
            signature = "__call__"
        offered = signatures if signatures and signature is None else methods | signatures
        if (chosen := choose_signature(offered, signature)) is None:
            raise Tf2TorchError(
                f"{self._checkpoint.location} was saved without a signature or a traced function, so it holds no "
                "model to run. Pass --tf-model SPEC with code that builds the model."
            )

        def true_flags(function: str) -> int:  # `training` is one, under whatever name
            return sum(leaf.bool_value for _, leaf in _leaves(self._functions[function].canonicalized_input_signature))

        return min(self._concrete(offered[chosen]), key=true_flags)

    def _inputs(self, function: str) -> list[Input]:
        inputs: list[Input] = []
        for route, spec in _tensor_specs(self._functions[function].canonicalized_input_signature):
            name = route[-1] if isinstance(route[-1], str) else spec.name
            if not name or any(name == other.name for other in inputs):
                name = f"input_{len(inputs)}"
            inputs.append(Input(name, dtype_of(spec.dtype).name, partial_shape(spec.shape)))
        return inputs

    def _input_order(self, names: list[str]) -> list[str]:
        """A signature sorts its inputs. The functions beside it still have the model's order."""
        root = self._children(0)
        for method in ("_default_save_signature", "serve", "__call__"):
            for function in self._concrete(root.get(method)):
                leaves = _leaves(self._functions[function].canonicalized_input_signature)
                own = [leaf.tensor_spec_value.name for _, leaf in leaves if leaf.HasField("tensor_spec_value")]
                if sorted(own) == sorted(names):
                    return own
        return self._in_keras_order(names, "input_layers")

    def _in_keras_order(self, names: list[str], side: str) -> list[str]:
        listed = self._configs.get(0, {}).get(side)
        layers = [entry[0] for entry in listed if isinstance(entry, list) and entry] if isinstance(listed, list) else []
        return layers if sorted(layers, key=str) == sorted(names) else sorted(names, key=natural_key)

    def _capture(self, program: Program, number: int) -> str:
        captured = self._objects[number]
        kind = captured.WhichOneof("kind")
        if kind == "variable":
            stored = self._tensors.get(number)
            shape = stored.shape if stored else tuple(max(dim.size, 0) for dim in captured.variable.shape.dim)
            name, dtype = captured.variable.name or "variable", dtype_of(captured.variable.dtype)
            return program.add_state(name, dtype, shape).name + ":0"
        if kind == "constant":
            return program.add(replace(self._stored.nodes[captured.constant.operation], controls=[])).name + ":0"
        table = program.add_table()
        fill_table(table, self._table_entries.get(number))
        return f"{table.name}:0"

    @cached_property
    def _table_entries(self) -> dict[int, Entries | None]:
        """By object. The graph's own calls show which of its nodes stands for each object that they capture."""
        by_node, found = stored_tables(self._checkpoint, self._stored), dict[int, Entries | None]()
        for call in self._stored.nodes.values():
            if call.kind in CALL and (name := call.attrs["f"].name) in self._functions:
                captures = zip(reversed(self._functions[name].bound_inputs), reversed(call.inputs), strict=False)
                found |= {n: by_node[node_name(tensor)] for n, tensor in captures if node_name(tensor) in by_node}
        for number, place in self._places.items():
            if keys := place.find([".ATTRIBUTES", "table-keys"]):
                found[number] = stored_entries(self._checkpoint, keys.tensor)
        return found

    def _link(self, program: Program, nodes: dict[int, str]) -> None:
        states: set[int] = set()
        owners: dict[int, dict[str, Any]] = {}
        for number in range(len(self._objects)):
            children = self._children(number)
            states.update(self._descendants(children.get("states")))
            if settings := layer_settings(self._configs.get(number, {}).get):
                owners |= dict.fromkeys(children.values(), settings)
        for number, name in nodes.items():
            if program.nodes[name].kind not in VARIABLE:
                continue
            if number in states:
                program.notes.append(STATE_NOTE)
            elif tensor := self._tensors.get(number):
                link(program.nodes[name], tensor)
                program.layer_settings[tensor.path] = owners.get(number, {})
            else:
                raise SourceError(f"{self._checkpoint.location} holds no value for {name}. Export the model again.")

    def _descendants(self, number: int | None) -> list[int]:
        """The variables in nested lists."""
        found = list(self._children(number).values())
        for child in found:
            if self._objects[child].user_object.identifier.startswith("trackable_"):
                found += [inner for inner in self._children(child).values() if inner not in found]
        return found

    @cached_property
    def _places(self) -> dict[int, Place]:
        """Where the checkpoint has each object."""
        nodes, pending = {0: next(self._checkpoint.namespaces())}, [0]
        for number in pending:
            for name, child in self._children(number).items():
                if child not in nodes and (node := nodes[number].children.get(escaped(name))):
                    nodes[child] = node
                    pending.append(child)
        return nodes

    def _tensors_by_object(self) -> dict[int, Tensor]:
        return {n: original_of(self._checkpoint, place.tensor) for n, place in self._places.items() if place.tensor}

    def _keras_configs(self) -> dict[int | None, dict[str, Any]]:
        records: dict[int | None, Any] = {n: parse_record(o.user_object.metadata) for n, o in enumerate(self._objects)}
        for route, record in layer_records(self._checkpoint.local).items():
            number: int | None = 0
            for name in route:
                number = self._children(number).get(name)
            records[number] = record
        return {number: as_dict(record.get("config")) for number, record in records.items()}


def output_name(route: Route) -> str:
    text = "/".join(map(str, route))
    return text if route and isinstance(route[0], str) else f"output_{text}" if route else "output"


def _leaves(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """In the order of `tf.nest.flatten`."""
    kind = value.WhichOneof("kind")
    children: list[tuple[str | int, Any]]
    if kind in ("list_value", "tuple_value"):
        children = list(enumerate(getattr(value, kind).values))
    elif kind == "dict_value":
        children = [(key, value.dict_value.fields[key]) for key in sorted(value.dict_value.fields)]
    elif kind == "named_tuple_value":
        children = [(pair.key, pair.value) for pair in value.named_tuple_value.values]
    else:
        yield route, value
        return
    for key, child in children:
        yield from _leaves(child, (*route, key))


def _tensor_specs(structure: Any) -> list[tuple[Route, Any]]:
    leaves = list(_leaves(structure))
    if any(leaf.HasField("type_spec_value") for _, leaf in leaves):
        raise Tf2TorchError(
            "The model takes or gives ragged or sparse tensors, which cannot be recorded. "
            "Pass --signature with one that uses dense arrays, or --tf-model SPEC."
        )
    return [(route, leaf.tensor_spec_value) for route, leaf in leaves if leaf.HasField("tensor_spec_value")]
