"""Refuse a graph that cannot run here, or that would do more than compute."""

import re

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.importers.tensorflow.program import Program, op_definition

# An op with state may reach outside the process, unless it is one of these.
_HARMLESS_STATE = re.compile(
    r"Var(HandleOp|IsInitializedOp|iable(V2|Shape)?)|ReadVariableOp|Assign\w*|Resource(Gather|Scatter)\w*"
    r"|Random(Uniform(Int)?|StandardNormal|Shuffle|Gamma|Poisson(V2)?)|\w*TruncatedNormal|Multinomial|Rng\w+"
    r"|TensorArray\w*|Stack(Push|Pop|Close)?(V2)?|While|If|Case|StatefulPartitionedCall|Assert|Print|CudnnRNN\w*"
)
_REACHES_OUT = re.compile(
    r"PyFunc|File|Dataset|Reader|^Save|^Restore|Checkpoint|^Debug|^ImmutableConst|^Abort|Rpc|Remote|Send|Recv"
    r"|^LoadAndRemap|^GenerateVocab|CandidateSampler|^XlaCallModule"
)
_LOOKUP_TABLE = re.compile(r"HashTable|LookupTable")


def check_ops(program: Program, allow_code: bool) -> None:
    functions = program.called_functions(program.nodes.values())
    ops = {node.op for node in program.nodes.values()}
    ops |= {node.op for function in functions.values() for node in function.node_def}
    ops -= functions.keys()
    if unknown := sorted(op for op in ops if op_definition(op) is None):
        raise Tf2TorchError(
            f"The model uses the custom op {some(unknown)}, which this TensorFlow lacks. Pass --tf-model SPEC with "
            "code that builds the model, or import the op's library and call tf2torch.record from Python."
        )
    if any(map(_LOOKUP_TABLE.search, ops)):
        raise Tf2TorchError(
            "The model looks its input up in a vocabulary table, which cannot be recorded. Pass --signature with one "
            "that takes ids, or --tf-model SPEC with the part of the model that follows the lookup."
        )
    if not allow_code and not program.trusted and (risky := sorted(filter(reaches_out, ops))):
        raise Tf2TorchError(
            f"The model holds the op {some(risky)}, which can run code or reach files or the network. "
            "Pass --allow-code if you trust the file."
        )


def reaches_out(op: str) -> bool:
    definition = op_definition(op)
    has_state = definition is not None and definition.is_stateful
    return bool(_REACHES_OUT.search(op)) or (has_state and not _HARMLESS_STATE.fullmatch(op))
