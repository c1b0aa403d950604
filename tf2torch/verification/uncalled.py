"""Check modules that the model never calls, because it uses their weights by hand, as in `F.linear(x, fc.weight)`.

Such a module cannot be patched. But if it is right, TensorFlow's output for it is among the values of the torch run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from tf2torch.frontends.torch.recorder import Recorder
from tf2torch.replay.measure import arrangements, relative_error
from tf2torch.replay.patched_run import PatchedRun, Patcher, run_patched
from tf2torch.replay.units import MappedModule

_CANDIDATES = 8


class Sighting(NamedTuple):
    """The errors with which a module's input and output appeared in the torch run. Infinite if they did not."""

    input: float
    output: float


def look_for(units: list[MappedModule], run: PatchedRun, patcher: Patcher) -> dict[MappedModule, Sighting]:
    """Run the model again. Modules whose weights it does not use are left out."""
    subject, flow = run.subject, run.subject.flow
    search = _Search(subject.alike)
    for unit in units:
        uses = unit.uses if unit.folded is None else [unit.folded, unit.uses[-1]]
        for use in uses:
            search.add((unit, "input"), map(flow.value, use.spans[0].inputs[:1]))
            search.add((unit, "output"), unit.expected_values(use, flow))
    recorder = Recorder(subject.model, search.see)
    run_patched(subject, run.feed, patcher, recorder)

    graph = recorder.graph
    operands = (graph.producer(value) for node in graph.nodes.values() for value in node.inputs)
    used = {node.weight.path.rpartition(".")[0] for node in operands if node.weight}
    return {
        unit: Sighting(*(search.errors.get((unit, side), math.inf) for side in ("input", "output")))
        for unit in units
        if unit.name in used
    }


_Key = tuple[MappedModule, str]


class _Search:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._wanted: dict[int, list[tuple[_Key, float, Tensor]]] = {}  # by size
        self._seen: set[str] = set()
        self.errors: dict[_Key, float] = {}

    def add(self, key: _Key, values: Iterable[Tensor]) -> None:
        for value in islice(values, _CANDIDATES):
            if value.numel() > 1 and (norm := _norm(value)):
                self._wanted.setdefault(value.numel(), []).append((key, norm, value))

    def see(self, name: str, tensor: Tensor) -> None:
        if name in self._seen or tensor.is_nested or tensor.numel() not in self._wanted:
            return
        self._seen.add(name)
        own_norm = _norm(tensor)
        for key, norm, value in self._wanted[tensor.numel()]:
            if key in self.errors or not math.isclose(own_norm, norm, rel_tol=self._limit):
                continue
            options = arrangements(value, tensor.shape, key[0].channels_first)
            error = min((relative_error(tensor, option) for option in options), default=math.inf)
            if error <= self._limit:
                self.errors[key] = error


def _norm(value: Tensor) -> float:
    return float(torch.linalg.vector_norm(value if value.is_complex() else value.double()))
