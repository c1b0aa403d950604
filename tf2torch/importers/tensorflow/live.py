"""Trace a tf-keras, Keras 3 or tf.Module model that exists in this process."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.dtypes import DTYPES
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.user_code import find_object, users_code
from tf2torch.importers.tensorflow.cudnn import on_the_cpu
from tf2torch.importers.tensorflow.graph_def import from_graph_def
from tf2torch.importers.tensorflow.linking import is_keras, link_variables
from tf2torch.importers.tensorflow.program import Input, Model, Program, RunFailure
from tf2torch.importers.tensorflow.runtime import keras_package, short_message, tensorflow
from tf2torch.importers.tensorflow.saved_models import output_name
from tf2torch.importers.tensorflow.tables import fill_live_table
from tf2torch.readers.keras_metadata import DROPOUTS
from tf2torch.readers.wire import in_memory


def build(given: Any, arguments: Any) -> Any:
    model, label = given, "tf_model"
    if isinstance(given, str):
        model, label = find_object(given), given
    if callable(model) and not _is_model(model) and not hasattr(model, "state_dict"):
        positional, named = ((), arguments) if isinstance(arguments, Mapping) else (arguments or (), {})
        with users_code(f"Calling {label}", " Give its arguments with --tf-model-args JSON."):
            model = model(*positional, **named)
    elif arguments is not None:
        raise Tf2TorchError(f"{label} is not a class or a function, so --tf-model-args has no use.")
    if not _is_model(model) or not callable(model):
        raise Tf2TorchError(f"{label} gives a {type(model).__name__}, not a Keras model or a callable tf.Module.")
    if is_keras(model) and not isinstance(model, tensorflow().Module):
        keras_package("keras")  # says so if it runs on another backend
    return model


def _is_model(value: Any) -> bool:
    return isinstance(value, tensorflow().__internal__.tracking.Trackable) or is_keras(value)


def open_live(checkpoint: Checkpoint, model: Any, *, inputs_are_named: bool = False, trusted: bool = True) -> Model:
    structure = _declared_inputs(model)
    declared: list[Input] | None = None
    if structure is not None:
        declared = []
        for at, (route, spec) in enumerate(_flattened(structure)):
            name = route[-1] if route and isinstance(route[-1], str) else (spec.name or "").partition(":")[0]
            if not name or any(name == other.name for other in declared):
                name = f"input_{at}"
            shape = tensorflow().TensorShape(spec.shape)
            declared.append(
                Input(
                    name, tensorflow().as_dtype(spec.dtype).name, None if shape.rank is None else tuple(shape.as_list())
                )
            )
    return Model(declared, partial(_trace, checkpoint, model, structure, inputs_are_named, trusted))


def _declared_inputs(model: Any) -> Any:
    """Nested things that have a name, a shape and a dtype."""
    if not is_keras(model):
        return getattr(model.__call__, "input_signature", None)
    for attribute in ("_inputs_struct", "_nested_inputs", "inputs"):
        if (structure := getattr(model, attribute, None)) is not None:
            is_single = attribute == "inputs" and len(structure) == 1
            return structure[0] if is_single else structure
    return None


def _flattened(structure: Any, route: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """With dicts in their own order, where `tf.nest` would sort them."""
    if isinstance(structure, Mapping):
        children = list(structure.items())
    elif isinstance(structure, list | tuple):
        children = list(zip(getattr(structure, "_fields", range(len(structure))), structure, strict=True))
    else:
        return [] if structure is None else [(route, structure)]
    return [leaf for key, child in children for leaf in _flattened(child, (*route, key))]


def _packed(structure: Any, values: list[Any]) -> Any:
    if isinstance(structure, Mapping):
        return {key: _packed(child, values) for key, child in structure.items()}
    if isinstance(structure, list | tuple):
        children = [_packed(child, values) for child in structure]
        return children if isinstance(structure, list) else tuple(children)
    return None if structure is None else values.pop(0)


def _call(model: Any, structure: Any, inputs_are_named: bool, values: dict[str, Any]) -> Any:
    method = model.call if is_keras(model) else model.__call__
    parameters = inspect.signature(getattr(method, "python_function", method)).parameters
    flags = {"training": False} if is_keras(model) or "training" in parameters else {}
    tensors = list(values.values())
    if structure is not None:
        packed = _packed(structure, tensors)
        return model(packed, **flags) if is_keras(model) else model(*packed)
    names = [name for name in parameters if name not in ("self", "training")]
    if inputs_are_named and names and names[0] in values and values.keys() <= set(names):
        return model(values[names[0]], **{name: v for name, v in values.items() if name != names[0]}, **flags)
    if inputs_are_named and (len(values) > 1 or next(iter(values)).startswith("input_")):
        return model(values, **flags)
    required = [p for p in map(parameters.__getitem__, names) if p.default is p.empty and p.kind <= p.VAR_POSITIONAL]
    return model(*tensors, **flags) if len(tensors) == 1 or len(required) > 1 else model(tensors, **flags)


def _trace(
    checkpoint: Checkpoint, model: Any, structure: Any, inputs_are_named: bool, trusted: bool, inputs: list[Input]
) -> Program:
    tf = tensorflow()
    routes: list[tuple[Any, ...]] = []

    def forward(*tensors: Any) -> list[Any]:
        values = {described.name: tensor for described, tensor in zip(inputs, tensors, strict=True)}
        results = _flattened(_call(model, structure, inputs_are_named, values))
        routes[:] = [route for route, _ in results]
        return [tf.convert_to_tensor(result) for _, result in results]

    layers = list(model._flatten_layers()) if is_keras(model) else []
    with on_the_cpu(layers), _marking_dropout(layers) as dropouts:
        program, variables = trace_function(forward, inputs)
    program.trusted, program.dropouts = trusted, dropouts
    names = [output_name(route) for route in routes]
    own = getattr(model, "output_names", None) or []
    if len(set(own)) == len(names) and not any(isinstance(key, str) for route in routes for key in route):
        names = list(own)
    program.outputs = dict(zip(names, program.outputs.values(), strict=True))
    link_variables(program, checkpoint, model, variables)
    return program


@contextmanager
def _marking_dropout(layers: list[Any]) -> Iterator[dict[str, tuple[str, dict[str, Any]]]]:
    """Dropout leaves no op at inference, but a port needs its place. Yields each layer's class and config by op."""
    marks: dict[str, tuple[str, dict[str, Any]]] = {}

    def call(layer: Any, inputs: Any, training: Any = False) -> Any:
        if training is not False and training is not None:
            return type(layer).call(layer, inputs, training=training)
        marked = tensorflow().identity(inputs)
        if tensorflow().is_symbolic_tensor(marked):
            marks[marked.op.name] = type(layer).__name__, layer.get_config()
        return marked

    plain = [one for one in layers if type(one).__name__ in DROPOUTS and "keras" in type(one).__module__]
    own = {layer: vars(layer).get("call") for layer in plain if layer.rate}
    for layer in own:
        vars(layer)["call"] = partial(call, layer)
    try:
        yield marks
    finally:
        for layer, earlier in own.items():
            del vars(layer)["call"]
            vars(layer).update({"call": earlier} if earlier else {})


def trace_function(forward: Callable[..., list[Any]], inputs: list[Input]) -> tuple[Program, dict[str, Any]]:
    """The program, whose outputs are numbered, and TensorFlow's variables by the nodes that still need their values."""
    tf = tensorflow()
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Keras warns of its own inner layers' masks
            specs = [tf.TensorSpec(described.shape, described.dtype) for described in inputs]
            graph = tf.function(forward).get_concrete_function(*specs).graph
    except Exception as error:
        raise RunFailure(f"Calling the model failed: {short_message(error)}") from error

    program = from_graph_def(in_memory(graph.as_graph_def().SerializeToString()))
    program.traced = graph
    program.outputs = {str(at): tensor.name for at, tensor in enumerate(graph.outputs)}
    aliases = {tensor.name: program.feed(fed) for tensor, fed in zip(graph.inputs, inputs, strict=False)}
    by_handle, variables = {id(variable.handle): variable for variable in graph.variables}, {}
    tables = {}
    for outer, inner in graph.captures:
        if (variable := by_handle.get(id(outer))) is not None:
            dtype = DTYPES[variable.dtype.base_dtype.name]
            node = program.add_state(variable.name.partition(":")[0], dtype, tuple(variable.shape))
            aliases[inner.name], variables[node.name] = f"{node.name}:0", variable
        elif outer.dtype == tf.resource:
            tables[table := program.add_table()] = outer
            aliases[inner.name] = f"{table.name}:0"
        else:
            aliases[inner.name] = program.add_array("captured", np.asarray(outer), DTYPES[outer.dtype.name])
    program.redirect(aliases)
    program.flatten()
    program.prune()
    for table, handle in tables.items():
        fill_live_table(program, table, handle)
    return program, {name: variable for name, variable in variables.items() if name in program.nodes}
