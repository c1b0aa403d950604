"""The page that lists what `port` translates. Write it with `python -m tf2torch.codegen.coverage`."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping

from tf2torch.codegen.converters import register_all
from tf2torch.codegen.registry import CUSTOM, LAYERS, OPS, Converter

_INTRODUCTION = """# What `port` translates

This page is generated from the converters. Each refuses a setting that it does not know, and those under "Only with"
at any other value. TFLite's ops count as the TensorFlow ops of the same meaning.
"""


def page() -> str:
    register_all()
    layers = {kind: converter for kind, converter in LAYERS.items() if kind != CUSTOM}
    sections = {"Keras layers, and functions used as layers": layers, "TensorFlow ops": OPS}
    return "\n".join([_INTRODUCTION, *(f"## {title}\n\n{_table(table)}" for title, table in sections.items())])


def _table(converters: Mapping[str, Converter]) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for kind, converter in converters.items():
        family = converter.convert.__module__.rpartition(".")[2].replace("_", " ").capitalize()
        limits = ", ".join(f"`{name}={value!r}`" for name, value in converter.only.items())
        rows.setdefault((family, limits), []).append(re.sub(r"strings\.(.*)", r"\1 of strings", kind))
    lines = [
        f"| {family} | {', '.join(sorted(kinds))} | {limits} |" for (family, limits), kinds in sorted(rows.items())
    ]
    return "\n".join(["| Family | Translated | Only with |", "|---|---|---|", *lines, ""])


if __name__ == "__main__":
    sys.stdout.write(page())
