"""The values for inference of a graph's training flags and dropout probabilities."""

import re
from functools import partial
from typing import Any

import numpy as np

from tf2torch.common.dtypes import DTYPES
from tf2torch.graph import Node, node_name
from tf2torch.graph.control_flow import constant_truth, take_branches
from tf2torch.graph.op_table import BATCH_NORM, CARRIES, RANDOM
from tf2torch.importers.tensorflow.program import Input, Program

_FLOATS = ("float16", "float32", "float64")


def inference_value(program: Program, tensor: str, described: Input) -> Any:
    """None for an ordinary input, and where its default serves.

    What the graph does with it counts first, then its default, and last its name.
    """
    if described.shape:
        return None
    name, has_default = described.name.lower(), program.producer(tensor).kind == "PlaceholderWithDefault"
    if described.dtype == "bool":
        if re.search("train|phase", name) and not re.search("(no|not|non)_?train", name):
            return np.False_
        if (value := _flag_with_less_training(program, tensor)) is not None:
            return np.bool_(value)
        return None if has_default else np.bool_(bool(re.search("test|infer|eval|determin|train", name)))
    if described.dtype not in _FLOATS:
        return None
    if (keeps := _is_keep_probability(program, tensor)) is not None:
        return np.dtype(described.dtype).type(keeps)
    if not has_default and re.search("keep|drop", name):
        return np.dtype(described.dtype).type("keep" in name)
    return None


def _flag_with_less_training(program: Program, flag: str) -> bool | None:
    def training_ops(value: bool) -> int:
        trial = program.copy()
        trial.redirect({flag: trial.add_array("flag", np.asarray(value), DTYPES["bool"])})
        take_branches(trial, partial(constant_truth, trial))
        return sum(map(_is_for_training, trial.nodes.values()))

    when_false, when_true = training_ops(False), training_ops(True)
    return None if when_false == when_true else when_true < when_false


def _is_for_training(node: Node) -> bool:
    return node.kind in RANDOM or (node.kind in BATCH_NORM and bool(node.attrs.get("is_training")))


def _is_keep_probability(program: Program, tensor: str) -> bool | None:
    """Dropout divides by the share that it keeps, and compares with noise. None if this feeds no dropout."""
    consumers = program.consumers()
    noise = {name for name, node in program.nodes.items() if node.kind in RANDOM}
    for _ in range(2):  # old versions scale and shift the noise to the range that it already has
        noise |= {node.name for name in noise for node, _ in consumers[name] if node.kind in ("Mul", "Add", "AddV2")}
    pending, seen = [(node_name(tensor), True)], set()
    divides, meets_noise = set(), False
    for name, is_same in pending:
        for node, position in consumers[name]:
            meets_noise |= any(node_name(operand) in noise for operand in node.inputs)
            if (node.kind in ("RealDiv", "Div") and position == 1) or node.kind in ("Inv", "Reciprocal"):
                divides.add(is_same)
            elif node not in seen and node.kind in CARRIES and position == 0:
                pending.append((node.name, is_same))
            elif node not in seen and node.kind == "Sub" and position == 1 and _is_one(program, node.inputs[0]):
                pending.append((node.name, not is_same))
            seen.add(node)
    return divides.pop() if meets_noise and len(divides) == 1 else None


def _is_one(program: Program, tensor: str) -> bool:
    value = program.constant(tensor)
    return value is not None and value.size == 1 and value.item() == 1
