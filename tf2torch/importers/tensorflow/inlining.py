"""Copy a graph or a function into a Program, with every plain call replaced by its body."""

from collections.abc import Iterable
from typing import Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.importers.tensorflow.program import MERGES, SWITCHES, Node, Program, node_name, op_definition, tensor_name
from tf2torch.readers.graph_def.graph import MAX_NODES

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_MAX_CALL_DEPTH = 100


def program_with_library(graph_def: Any) -> Program:
    functions = {function.signature.name: function for function in graph_def.library.function}
    return Program(functions=functions, producer=graph_def.versions.producer)


def program_of(graph_def: Any) -> Program:
    program = program_with_library(graph_def)
    for stored in graph_def.node:
        inputs = [tensor_name(name) for name in stored.input if not name.startswith("^")]
        controls = [name[1:] for name in stored.input if name.startswith("^")]
        program.nodes[stored.name] = Node(stored.name, stored.op, inputs, _attrs(stored), controls, stored.name)
    return program


def add_call(program: Program, function: str, arguments: list[str]) -> str:
    """Returns the name of the calling node."""
    node = program.add("call", function)
    node.inputs = arguments
    return node.name


def inline_calls(program: Program) -> dict[str, str]:
    """Returns what became of each call's outputs."""
    aliases: dict[str, str] = {}
    calls = _calls_among(program, program.nodes.values())
    for _ in range(_MAX_CALL_DEPTH):
        calls = _calls_among(program, [node for call in calls for node in _inline(program, call, aliases)])
    if calls:
        raise Tf2TorchError(f"The function of {calls[0].name} calls itself, which cannot be recorded.")
    program.redirect(aliases)
    _drop_controls(program)
    return aliases


def _callee(node: Node) -> str:
    return str(node.attrs["f"].func.name) if node.op in _CALLS and "f" in node.attrs else node.op


def _calls_among(program: Program, nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if _callee(node) in program.functions]


def _inline(program: Program, call: Node, aliases: dict[str, str]) -> list[Node]:
    function = program.functions[_callee(call)]
    signature, scope = function.signature, call.name[: call.name.rfind("/") + 1]
    if len(program.nodes) > MAX_NODES or len(signature.input_arg) != len(call.inputs):
        raise Tf2TorchError(f"The call of {signature.name} is malformed or too large. Export the model again.")
    arguments = {argument.name: tensor for argument, tensor in zip(signature.input_arg, call.inputs, strict=True)}
    body: dict[str, Node] = {}
    for stored in function.node_def:
        body[stored.name] = node = program.add(scope + stored.name, stored.op)
        node.attrs, node.origin = _attrs(stored), f"{signature.name}/{stored.name}"

    def resolve(reference: str) -> str:
        if reference in arguments:
            return arguments[reference]
        try:
            name, output, index = reference.split(":")
            return f"{body[name].name}:{_first_index(program, body[name], output) + int(index)}"
        except (KeyError, ValueError):
            raise Tf2TorchError(f"{signature.name} is malformed at {reference}. Export the model again.") from None

    for stored in function.node_def:
        node = body[stored.name]
        node.inputs = [resolve(name) for name in stored.input if not name.startswith("^")]
        node.controls = [body[name[1:]].name for name in stored.input if name.startswith("^") and name[1:] in body]
        node.controls += call.controls
    for index, output in enumerate(signature.output_arg):
        aliases[f"{call.name}:{index}"] = resolve(function.ret[output.name])
    call.op, call.inputs, call.attrs = "NoOp", [], {}  # keeps its name taken
    return list(body.values())


def _first_index(program: Program, node: Node, output: str) -> int:
    """Function bodies name outputs, where graphs number them."""
    definition = program.functions[node.op].signature if node.op in program.functions else op_definition(node.op)
    index = 0
    for argument in definition.output_arg if definition else ():
        if argument.name == output:
            break
        if argument.type_list_attr:
            index += len(node.attrs[argument.type_list_attr].list.type)
        else:
            index += node.attrs[argument.number_attr].i if argument.number_attr else 1
    return index


def _attrs(stored: Any) -> dict[str, Any]:
    """With the defaults that exports strip, and without hints on placement and shapes."""
    definition = op_definition(stored.op)
    declared = definition.attr if definition else ()
    defaults = {entry.name: entry.default_value for entry in declared if entry.HasField("default_value")}
    return defaults | {name: value for name, value in stored.attr.items() if not name.startswith("_")}


def _drop_controls(program: Program) -> None:
    """Only those stay that tie a node to its branch or loop in TF1's control flow."""

    def op_of(name: str) -> str:
        return program.nodes[name].op if name in program.nodes else ""

    def is_pivot(name: str) -> bool:
        sources = [op_of(node_name(tensor)) for tensor in program.nodes[name].inputs] if op_of(name) else []
        if op_of(name) in MERGES:
            return any(op.endswith("NextIteration") for op in sources)
        return op_of(name) == "Identity" and not SWITCHES.isdisjoint(sources)

    for node in program.nodes.values():
        node.reads_after_write = node.op == "ReadVariableOp" and any(
            op_of(name).startswith("Assign") and program.nodes[name].inputs[:1] == node.inputs for name in node.controls
        )
        node.controls = [name for name in node.controls if is_pivot(name)]
