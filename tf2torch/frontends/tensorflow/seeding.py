"""Make up inputs that the model accepts and that exercise it."""

import re

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.graph import Node, node_name
from tf2torch.graph.op_table import GATHER, REARRANGES
from tf2torch.importers.tensorflow.program import Input, Program
from tf2torch.importers.tensorflow.runtime import tensorflow

_BATCH = 2
_SIDES_AND_LENGTHS = ((32, 12), (128, 12), (224, 12), (32, 128), (128, 128), (224, 128))
_TINY_TABLE = 4  # segment ids, where 0 is no padding
_INDEX_ARITHMETIC = {"Add", "AddV2", "Select", "SelectV2", "Maximum", "Minimum", "Mul"}


def shapes_to_try(signature: list[Input] | None) -> list[list[Input]]:
    if signature is None:
        raise Tf2TorchError(
            "The model does not say what input it takes. Pass --input-shape, such as 1,64,64,3, or --input FILE."
        )
    if unranked := [wanted.name for wanted in signature if wanted.shape is None]:
        raise Tf2TorchError(
            f"The model does not give the shape of its input {unranked[0]}. Pass --input-shape, once for each of "
            f"{', '.join(wanted.name for wanted in signature)}; or --input FILE."
        )
    tries = (tuple(_filled(wanted, *sizes) for wanted in signature) for sizes in _SIDES_AND_LENGTHS)
    return [list(inputs) for inputs in dict.fromkeys(tries)]


def _filled(wanted: Input, side: int, length: int) -> Input:
    shape = wanted.shape or ()
    free = [_BATCH, *[side if len(shape) >= 4 else length] * len(shape)]
    return wanted._replace(shape=tuple(free[axis] if size is None else size for axis, size in enumerate(shape)))


def seeded_arrays(program: Program, inputs: list[Input], seed: int) -> list[Array]:
    rng, arrays = np.random.default_rng(seed), []
    for wanted in inputs:
        dtype, shape = tensorflow().as_dtype(wanted.dtype), tuple(size or 0 for size in wanted.shape or ())
        rows = _rows_reached(program, program.inputs[wanted.name], dtype.is_integer)
        values: Array
        if dtype.is_bool and not shape:
            values = np.zeros(shape)
            program.notes.append(f"The flag {wanted.name} was set to False.")
        elif dtype.is_bool or (rows is None and re.search(r"mask(?!ed)", wanted.name.lower())):
            values = _mask(shape)
        elif rows:
            rows = min(rows, dtype.max + 1) if dtype.is_integer else rows
            values = rng.integers(0 if rows <= _TINY_TABLE else 1, rows, shape)
            if any(node.kind == "NotEqual" for node, _ in program.consumers()[node_name(program.inputs[wanted.name])]):
                values = values * _mask(shape)  # the model treats id 0 as padding, so give it some
        elif dtype.name == "uint8":
            values = rng.integers(0, 256, shape)
        elif dtype.is_integer:
            values = rng.integers(1, 3, shape)
            program.notes.append(f"The integer input {wanted.name} was filled with 1 and 2. Pass --input for others.")
        else:
            values = rng.normal(size=shape)
        arrays.append(np.asarray(values).astype(dtype.as_numpy_dtype))
    return arrays


def _mask(shape: tuple[int, ...]) -> Array:
    mask = np.ones(shape)
    if len(shape) >= 2 and shape[-1] > 1:
        mask[-1, ..., -max(1, shape[-1] // 4) :] = 0
    return mask


def _rows_reached(program: Program, tensor: str, is_integer: bool) -> int | None:
    """The size of the smallest table that this input indexes. Keras takes ids as floats, too."""
    consumers, sizes = program.consumers(), []
    pending, seen = [(node_name(tensor), is_integer)], set()
    while pending:
        name, is_integer = pending.pop()
        for node, position in consumers[name]:
            if (node.kind in GATHER and position == 1) or (node.kind == "OneHot" and position == 0):
                sizes.append(_rows(program, node))
            elif node not in seen and (node.kind in REARRANGES or (is_integer and node.kind in _INDEX_ARITHMETIC)):
                seen.add(node)
                pending.append((node.name, node.attrs["DstT"].kind == "int" if node.kind == "Cast" else is_integer))
    return min(filter(None, sizes), default=None)


def _rows(program: Program, lookup: Node) -> int | None:
    def scalar(tensor: str) -> int | None:
        value = program.constant(tensor)
        return None if value is None else int(value.item())

    if lookup.kind == "OneHot":
        return scalar(lookup.inputs[1])
    table = program.source_of(lookup.inputs[0]).value
    axis = scalar(lookup.inputs[2]) if lookup.kind == "GatherV2" else 0
    return table.shape[axis] if table and table.shape and axis is not None else None
