"""Refuse a graph that cannot run here, or that would do more than compute."""

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.graph.op_table import KEEPS_STATE_INSIDE, REACHES_OUT, TABLE, TABLE_KEYS
from tf2torch.importers.tensorflow.graph_def import op_definition
from tf2torch.importers.tensorflow.program import Program


def check_ops(program: Program, allow_code: bool) -> None:
    ops = {node.kind for node in program.every_node() if node.kind not in program.functions}
    if program.runner:  # its own ops only compute
        ops = program.runner.tensorflow_ops
    if unknown := sorted(op for op in ops if op_definition(op) is None):
        raise Tf2TorchError(
            f"The model uses the custom op {some(unknown)}, which this TensorFlow lacks. Pass --tf-model SPEC with "
            "code that builds the model, or import the op's library and call tf2torch.record from Python."
        )
    if any(node.kind in TABLE and TABLE_KEYS not in node.attrs for node in program.every_node()):
        raise Tf2TorchError(
            "The model looks its input up in a vocabulary table whose entries cannot be read. Pass --signature with "
            "one that takes ids, or --tf-model SPEC with the part of the model that follows the lookup."
        )
    if not allow_code and not program.trusted and (risky := sorted(filter(reaches_out, ops))):
        raise Tf2TorchError(
            f"The model holds the op {some(risky)}, which can run code or reach files or the network. "
            "Pass --allow-code if you trust the file."
        )


def reaches_out(op: str) -> bool:
    definition = op_definition(op)
    has_state = definition is not None and definition.is_stateful
    return op in REACHES_OUT or (has_state and op not in KEEPS_STATE_INSIDE)
