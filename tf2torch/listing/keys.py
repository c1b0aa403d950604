"""A source's keys as a tree that is short enough to write a mapping from."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.text import count, size_text, some
from tf2torch.listing.key_tree import Line, render

__all__ = ["Line", "as_json", "as_lines", "matching"]


def matching(checkpoint: Checkpoint, glob: str | None) -> list[Tensor]:
    """The tensors whose path or name, or any run of its segments, fits the glob."""
    tensors = list(checkpoint.tensors.values())
    if glob is None:
        return tensors
    import fnmatch
    import re

    edge = checkpoint.separator
    regex = re.compile(fnmatch.translate(f"*{edge}{glob.strip(edge).removeprefix('**' + edge)}{edge}*"))
    return [t for t in tensors if any(regex.match(f"{edge}{name}{edge}") for name in (t.path, t.name))]


def as_json(checkpoint: Checkpoint, tensors: list[Tensor]) -> dict[str, Any]:
    from tf2torch.checkpoint.aliases import list_aliases

    aliases = list_aliases(checkpoint)
    return {
        "source": str(checkpoint.location),
        "format": checkpoint.kind,
        "tensors": [
            {
                "path": t.path,
                "shape": list(t.shape),
                "dtype": t.dtype.name,
                "role": t.role,
                "aliases": aliases[t],
            }
            for t in tensors
        ],
    }


def as_lines(
    checkpoint: Checkpoint, tensors: list[Tensor], *, depth: int | None, everything: bool, fold: bool
) -> list[Line]:
    weights = [tensor for tensor in tensors if tensor.role == "weight"]
    parameters = sum(tensor.size for tensor in weights if not tensor.owner)
    totals = f"{count(len(weights), 'weight')}, {count(parameters, 'parameter')}, {_size(weights)}"
    lines = [Line(0, str(checkpoint.location), "", f"{checkpoint.kind}: {totals}")]
    lines += render(tensors if everything else weights, checkpoint.separator, depth, fold)
    if not weights:
        lines.append(Line(0, "", "", "This source holds no weights." if not everything else ""))
    hidden: dict[str, list[Tensor]] = {}
    for tensor in [] if everything else tensors:
        if tensor.role != "weight":
            hidden.setdefault(tensor.role, []).append(tensor)
    if hidden:
        lines += [Line(0, "", "", ""), Line(0, "", "", "Not weights (--all lists them):")]
    for role, group in sorted(hidden.items()):
        slots = Counter(tensor.slot for tensor in group if tensor.slot)
        contents = [*(f"{n:,} × {slot}" for slot, n in slots.items()), *(t.path for t in group if not t.slot)]
        lines.append(Line(1, role, "", f"{count(len(group), 'tensor')}, {_size(group)}: {some(contents)}"))
    return lines


def _size(tensors: list[Tensor]) -> str:
    return size_text(sum(tensor.nbytes for tensor in tensors if tensor.role != "weight" or not tensor.owner))
