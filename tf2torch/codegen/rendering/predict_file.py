"""The text of predict.py."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tf2torch.codegen.rendering.formatting import formatted
from tf2torch.codegen.syntax import Code, as_code, code, method, source, subscript
from tf2torch.codegen.translation import Translation
from tf2torch.codegen.values import Value, held_as
from tf2torch.importers.tensorflow.program import Grid

_PREFIX = "serving_default_"  # a graph's inputs may be named as tensors or as in the signature
_TEMPLATE = '''"""A stand-in for the TensorFlow model: NumPy arrays in and out, with TensorFlow's names and layouts."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch

from model import load

model = cache(load)


@torch.no_grad()
def predict(inputs: Mapping[str, np.ndarray]{or_alone}) -> dict[str, np.ndarray]:
{body}
'''


def predict_file(translation: Translation, arguments: Mapping[str, str]) -> str:
    inputs, outputs, lines = translation.inputs, translation.outputs, []
    if len(inputs) == 1:
        lines += ["if not isinstance(inputs, Mapping):", f"    inputs = {{{next(iter(inputs))!r}: inputs}}"]
    aliases = {alias: name for alias, name in translation.aliases.items() if alias not in inputs}
    if any(alias.removeprefix(_PREFIX).removesuffix(":0") != name for alias, name in aliases.items()):
        lines.append(f"by_tensor = {source(code('aliases', aliases=aliases))}")
        lines.append("inputs = {by_tensor.get(name, name): x for name, x in inputs.items()}")
    elif not translation.is_from_config and not any(name.endswith(":0") or name.startswith(_PREFIX) for name in inputs):
        lines.append(f"inputs = {{name.removeprefix({_PREFIX!r}).removesuffix(':0'): x for name, x in inputs.items()}}")
    for name, value in inputs.items():
        lines.append(f"{arguments[name]} = {source(_to_torch(name, value))}")
        if name in translation.quantized_inputs:
            (_, scale, zero), x = translation.quantized_inputs[name], arguments[name]
            lines.append(f"if np.asarray(inputs[{name!r}]).dtype.kind in 'iu':  # quantised, as TFLite takes it")
            lines.append(f"    {x} = ({x} {'-' if zero >= 0 else '+'} {abs(zero)}) * {scale!r}")
    lines.append(f"outputs = model()({', '.join(arguments.values())})")
    returned = code("outputs")
    arrays = {
        name: _to_numpy(subscript(returned, name) if len(outputs) > 1 else returned, value)
        for name, value in outputs.items()
    }
    if translation.quantized_inputs and translation.quantized_outputs:
        integers = arrays | {
            name: _quantized(arrays[name], grid) for name, grid in translation.quantized_outputs.items()
        }
        lines.append(f"if np.asarray(inputs[{next(iter(translation.quantized_inputs))!r}]).dtype.kind in 'iu':")
        lines.append(f"    return {source(as_code(integers))}")
    lines.append(f"return {source(as_code(arrays))}")
    body = "\n".join(f"    {line}" for line in lines)
    return formatted(_TEMPLATE.format(or_alone=" | np.ndarray" if len(inputs) == 1 else "", body=body))


def _quantized(array: Code, grid: Grid) -> Code:
    formula = f"(np.rint(x / scale) {'+' if grid.zero_point >= 0 else '-'} zero).clip(least, most).astype(dtype)"
    limits, zero = np.iinfo(grid.dtype), abs(grid.zero_point)
    return code(formula, x=array, scale=grid.scale, zero=zero, least=limits.min, most=limits.max, dtype=grid.dtype)


def _to_torch(name: str, value: Value) -> Code:
    if value.dtype == "string":
        return code("np.array(inputs[name], object)", name=name)
    tensor = code("torch.from_numpy(np.array(inputs[name], dtype))", name=name, dtype=held_as(value.dtype))
    if value.shape == (None, 1):  # Keras takes a vector here too
        return method(tensor, "reshape", -1, 1)
    return method(tensor, "permute", *value.order) if value.permuted else tensor


def _to_numpy(tensor: Code, value: Value) -> Code:
    if value.dtype == "string":
        return tensor
    if value.permuted:
        tensor = method(tensor, "permute", *map(value.order.index, range(value.rank)))
    array = method(tensor, "numpy")
    return method(array, "astype", value.dtype) if value.dtype not in (held_as(value.dtype), "bfloat16", "") else array
