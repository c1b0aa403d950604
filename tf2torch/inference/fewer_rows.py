"""Candidates for a head or a table that has fewer rows in torch. Only the user can say which rows to leave behind."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from tf2torch.inference.candidates import candidates_of
from tf2torch.inference.layers import Link, Part
from tf2torch.inference.layout_context import LayoutContext
from tf2torch.inference.proposal import FlatRule
from tf2torch.recipes import Misfit


def with_rows_selected(target: Part, source: Part) -> list[list[FlatRule]]:
    """The rules without the source's first rows, and those without its last. Empty unless all else fits."""
    layer, rows, stored = target.target_layer, target.rows, source.rows
    is_hidden = bool(target.after) and not isinstance(layer.module, nn.Embedding)
    if is_hidden or layer.cuts or source.layer.cuts or not 0 < rows < stored:
        return []
    if any(shape[:1] != (rows,) for shape in layer.shapes.values()):
        return []
    shapes = {name: (stored, *shape[1:]) for name, shape in layer.shapes.items()}
    whole = Part(replace(layer, shapes=shapes, shape=(stored, *layer.shape[1:]), rows=stored))
    try:
        rules = candidates_of(Link(((whole, source),)), LayoutContext())[0].rules
    except Misfit:
        return []
    ends = ({"start": stored - rows}, {"stop": rows})
    return [[_selecting(rule, end, rows) for rule in rules] for end in ends]


def _selecting(rule: FlatRule, end: dict[str, int], rows: int) -> FlatRule:
    if isinstance(constant := rule.get("constant"), dict):
        return {**rule, "constant": {**constant, "shape": [rows]}}
    select, ops = {"select": {"axis": 0, **end}}, rule.get("ops", [])
    if isinstance(ops, list):
        return {**rule, "ops": [*ops, select]}
    return {**rule, "ops": {name: [*ops.get(name, []), select] for name in ("weight", "bias")}}
