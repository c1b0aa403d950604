"""The two sides of a replay: a torch model, and a trace that was recorded with the source's weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.errors import SourceError
from tf2torch.frontends.trace import Trace, fingerprint
from tf2torch.replay.flow import Flow
from tf2torch.replay.measure import MARGIN
from tf2torch.replay.units import MappedModule, locate


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    flow: Flow
    epsilon: float  # of the coarser of the two frameworks' float types
    units: Sequence[MappedModule] = ()
    unpatched: frozenset[str] = frozenset()  # the names of units that are left to run as they are
    fixed_floor: float | None = None  # stands for every layer's noise floor, which costs several runs to measure
    unturned: frozenset[str] = frozenset()  # the names of units whose axes must be in the usual order

    @property
    def alike(self) -> float:
        """An error that rounding does not reach, even where it piles up over unpatched layers."""
        return max(1e-4, 2 * MARGIN * self.epsilon)

    def for_trace(self, trace: Trace) -> Subject:
        """The same model and mapping, against another recorded call of the source."""
        flow = Flow(trace, self.flow.paths, self.flow.device)
        return replace(self, flow=flow, units=[locate(unit, flow) for unit in self.units], unpatched=frozenset())


@contextmanager
def running(model: nn.Module, checkpoint: Checkpoint, trace: Trace) -> Iterator[Subject]:
    """Both models, ready to be run against each other, with no layer paired yet."""
    parameter = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(()))
    flow = Flow(trace, _link_trace(trace, checkpoint.uncomputed or checkpoint), parameter.device)
    with torch.no_grad(), _exact_arithmetic(), torch.random.fork_rng(devices=[]):
        yield Subject(model, flow, _epsilon(parameter.dtype, trace))


@contextmanager
def _exact_arithmetic() -> Iterator[None]:
    """TF32 rounds a thousand times more than float32, and attention's fast path skips the layers inside it."""
    backends = torch.backends
    before = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.mha.get_fastpath_enabled()
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = False
    backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = before[:2]
        backends.mha.set_fastpath_enabled(before[2])


def _epsilon(own: torch.dtype, trace: Trace) -> float:
    recorded = {getattr(torch, dtype.name) for dtype in trace.dtypes.values() if dtype.kind == "float"}
    return max(torch.finfo(dtype).eps for dtype in (own, torch.float32, *recorded))


def _link_trace(trace: Trace, checkpoint: Checkpoint) -> dict[str, str]:
    """The source's path for each weight of the trace, which may come from another container of the same model."""
    paths, by_value = {}, dict[str, list[Tensor]]()
    for path, weight in trace.weights.items():
        named = (checkpoint.find(path), weight.name and checkpoint.find(weight.name))
        found = next((t for t in named if isinstance(t, Tensor) and fingerprint(t) == weight.fingerprint), None)
        if found is None:
            if not by_value:
                for tensor in (t for t in checkpoint.tensors.values() if t.role == "weight" and t.dtype.itemsize):
                    by_value.setdefault(fingerprint(tensor), []).append(tensor)
            equal = by_value.get(weight.fingerprint, [])
            ending = weight.name.split("/")[-2:]
            equal = equal if len(equal) == 1 else [t for t in equal if (t.name or t.path).split("/")[-2:] == ending]
            if len(equal) != 1:
                raise SourceError(
                    f"{trace.path} was recorded with other weights: {checkpoint.location} has no single tensor equal "
                    f"to its {path}. Record it again from this source."
                )
            found = equal[0]
        paths[path] = found.owner if found.role == "other" and found.owner else found.path
    return paths
