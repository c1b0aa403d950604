"""Compare two sources: keys, shapes, dtypes and values.

examples:
  tf2torch diff ours.safetensors published.pth
  tf2torch diff model.h5 saved_model/ --json
  tf2torch diff float32/ float16/ --tolerance 1e-3
"""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any

from tf2torch.cli import options
from tf2torch.cli.terminal import warn
from tf2torch.common.errors import CheckError
from tf2torch.common.text import count, group_paths, printable

if TYPE_CHECKING:
    from tf2torch.listing.diff import Comparison

_SHOWN = 20
_HEADINGS = {
    "only_a": "Only in A",
    "only_b": "Only in B",
    "shape": "Shapes differ",
    "dtype": "Dtypes differ",
    "values": "Values differ",
    "unreadable": "Cannot be compared",
    "close": "Within the tolerance",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "ab":
        options.takes_path(parser.add_argument(name, metavar=name.upper(), help="a source"))
    parser.add_argument("--tolerance", type=float, metavar="E", help="accept floats within this relative L2 error")
    parser.add_argument("--all", action="store_true", help="also compare optimizer and training state")
    parser.add_argument("--json", action="store_true", help="every tensor's result")


def run(arguments: argparse.Namespace) -> int:
    import json

    from tf2torch.listing.diff import compare
    from tf2torch.readers import open_source

    with open_source(arguments.a) as a, open_source(arguments.b) as b:
        for note in (*a.notes, *b.notes):
            warn(note)
        results = compare(a, b, everything=arguments.all, tolerance=arguments.tolerance)
    if not results:
        raise CheckError("Neither source holds weights, so nothing was compared. Try --all.")
    ok = all(result.agrees for result in results)
    if arguments.json:
        print(json.dumps({"ok": ok, "a": a.location, "b": b.location, "tensors": [_as_json(r) for r in results]}))
        return 0 if ok else 1

    wrong = sum(not result.agrees for result in results)
    total = count(len(results), "tensor")
    lines = [
        f"Same: {total} agree." if ok else f"Different: {wrong:,} of {total}.",
        f"A  {a.location}",
        f"B  {b.location}",
    ]
    for status, heading in _HEADINGS.items():
        if group := [result for result in results if result.status == status]:
            separator = (b if status == "only_b" else a).separator
            lines += ["", f"{heading} ({len(group):,}):", *(f"  {line}" for line in _describe(group, separator))]
    if not arguments.all and any(t.role != "weight" for side in (a, b) for t in side.tensors.values()):
        lines += ["", "Only weights were compared; --all adds optimizer and training state."]
    print("\n".join(map(printable, lines)))
    return 0 if ok else 1


def _describe(group: list[Comparison], separator: str) -> list[str]:
    if group[0].status.startswith("only"):
        return group_paths([result.path for result in group], separator, _SHOWN)
    lines = []
    for result in sorted(group, key=lambda result: -(result.relative_error or 0))[:_SHOWN]:
        assert result.a and result.b
        parts = [result.path if result.path == result.b.path else f"{result.path} = {result.b.path}"]
        for left, right in ((result.a.shape, result.b.shape), (result.a.dtype, result.b.dtype)):
            parts += [f"{left} against {right}"] if left != right else []
        if result.differing:
            parts.append(f"{result.differing:,} of {count(result.a.size, 'value')}")
        if result.max_error is not None:
            parts.append(f"max error {result.max_error:.3g}, relative {result.relative_error:.3g}")
        lines.append("  ".join(parts))
    if len(group) > _SHOWN:
        lines.append(f"and {len(group) - _SHOWN:,} more (--json lists them all)")
    return lines


def _as_json(result: Comparison) -> dict[str, Any]:
    sides = {
        name: tensor and {"path": tensor.path, "shape": tensor.shape, "dtype": tensor.dtype.name}
        for name, tensor in (("a", result.a), ("b", result.b))
    }
    errors = {"max_error": result.max_error, "relative_error": result.relative_error}
    finite = {name: error if error is not None and math.isfinite(error) else None for name, error in errors.items()}
    return {"path": result.path, "status": result.status, **sides, "differing": result.differing, **finite}
