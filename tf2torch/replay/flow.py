"""Questions about a trace's dataflow: where a set of weights acts, and what lies just before and after."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice

import torch
from torch import Tensor

from tf2torch.frontends.trace import Trace
from tf2torch.graph.dataflow import DataOp
from tf2torch.graph.op_table import Ops
from tf2torch.replay.measure import relative_error
from tf2torch.replay.texts import as_tensor

_CANDIDATES = 24
_MAX_SPANS = 256
_SUMS = Ops("Mean Sum MEAN SUM")
_MAX_SUMMING_ERROR = 1e-3  # beyond this it is no rounding, and the op's axes were misread


@dataclass(eq=False)
class Span:
    """One use of a layer. TensorFlow has no layers here, only ops, so its exact bounds are settled by values."""

    ops: list[DataOp] = field(default_factory=list)  # from the first that takes one of its weights
    inputs: list[str] = field(default_factory=list)  # values, nearest first
    outputs: list[str] = field(default_factory=list)


class Flow:
    def __init__(self, trace: Trace, paths: Mapping[str, str], device: torch.device) -> None:
        """`paths` translates the trace's weights to the source's."""
        self.trace, self.shapes, self.paths = trace, dict(trace.shapes), paths
        self.weights = {op: frozenset(paths[weight] for weight in op.weights) for op in trace.ops}
        self.position = {op: number for number, op in enumerate(trace.ops)}
        self.producer = {value: op for op in trace.ops for value in op.outputs}
        self.consumers: dict[str, list[DataOp]] = {}
        self.users: dict[str, list[DataOp]] = {}
        for op in trace.ops:
            for value in dict.fromkeys(op.inputs):
                self.consumers.setdefault(value, []).append(op)
            for path in self.weights[op]:
                self.users.setdefault(path, []).append(op)
        self.device = device
        self._stacks: dict[str, tuple[str, ...]] = {}
        self.value = lru_cache(maxsize=4)(self._read)  # never changed in place
        self._summing_errors: dict[DataOp, float] = {}

    def _read(self, name: str) -> Tensor:
        if name in self._stacks:
            return torch.stack([self._read(step) for step in self._stacks[name]], dim=1)
        value = as_tensor(self.trace.read(name)).to(self.device)
        return value if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool else value.long()

    @cached_property
    def masks(self) -> list[Tensor]:
        """The recorded values that may say which steps are real, each of shape (batch, time)."""
        fed, masks = set(self.trace.graph.inputs.values()), []
        for name, dtype in self.trace.dtypes.items():
            if (dtype.kind == "bool" or name in fed) and sum(size > 1 for size in self.shapes[name][1:]) == 1:
                mask = self._read(name).flatten(1) != 0
                if mask.any() and not mask.all():
                    masks.append(mask)
        return masks

    def summing_error(self, ops: Iterable[DataOp]) -> float:
        """The most that TensorFlow's own sums among these ops are off. Unlike torch, it adds long rows one by one."""
        sums = [op for op in ops if op.kind in _SUMS]
        for op in sums:
            if op not in self._summing_errors:
                self._summing_errors[op] = self._measure_sum(op)
        return max((self._summing_errors[op] for op in sums), default=0.0)

    def _measure_sum(self, op: DataOp) -> float:
        if len(op.inputs) != 1 or not op.constants or not self.shapes.keys() >= {op.inputs[0], *op.outputs[:1]}:
            return 0.0
        terms, result = self.value(op.inputs[0]), self.value(op.outputs[0])
        if not terms.is_floating_point() or not terms.ndim:
            return 0.0
        axes = sorted({int(axis) % terms.ndim for axis in op.constants[0]})
        exact = (terms.mean if op.kind.lower() == "mean" else terms.sum)(axes, dtype=torch.float64)
        error = relative_error(result.flatten(), exact.flatten())
        return error if error <= _MAX_SUMMING_ERROR else 0.0

    def spans(self, paths: Collection[str]) -> list[Span]:
        """A span ends where its value first depends on all of the weights. A shared layer has several."""
        wanted = frozenset(path for path in paths if path in self.users)
        pending = sorted({self.position[op] for path in wanted for op in self.users[path]})
        queued, ops = set(pending), self.trace.ops
        partial: dict[DataOp, tuple[frozenset[str], set[DataOp]]] = {}
        spans: list[Span] = []
        while pending and len(spans) < _MAX_SPANS:
            op = ops[heapq.heappop(pending)]
            if self.weights[op] and self.weights[op].isdisjoint(wanted):
                continue  # another layer
            before = [partial[source] for value in op.inputs if (source := self.producer.get(value)) in partial]
            covered = (self.weights[op] & wanted).union(*(held for held, _ in before))
            members = {op}.union(*(earlier for _, earlier in before))
            if covered == wanted:
                spans.append(self._span(sorted(members, key=self.position.__getitem__)))
                continue
            partial[op] = covered, members
            for following in {self.position[user] for value in op.outputs for user in self.consumers.get(value, [])}:
                if following not in queued:
                    queued.add(following)
                    heapq.heappush(pending, following)
        return spans

    def folded(self, spans: list[Span]) -> Span:
        """The uses of a layer as one, along a time axis. Keras 3's TimeDistributed has a use for each step."""
        inputs, outputs = ([getattr(span, side) for span in spans] for side in ("inputs", "outputs"))
        return Span(spans[0].ops, list(self._stacked(inputs)), list(self._stacked(outputs)))

    def _stacked(self, candidates: list[list[str]]) -> Iterator[str]:
        for steps in zip(*candidates, strict=False):
            first, shape = steps[0], self.shapes[steps[0]]
            if len(set(steps)) == 1:
                yield first
            elif shape and all(self.shapes[step] == shape for step in steps):
                name = f"{first} to {steps[-1]}"
                self._stacks[name], self.shapes[name] = steps, (shape[0], len(steps), *shape[1:])
                if first in self.producer:
                    self.producer[name] = self.producer[first]
                yield name

    def _span(self, ops: list[DataOp]) -> Span:
        inside = {value for op in ops for value in op.outputs}
        entering = [value for op in ops for value in op.inputs if value not in inside]
        return Span(ops, self._stored(self.upstream(entering)), self._stored(self.downstream(ops[-1].outputs)))

    def _stored(self, values: Iterable[str]) -> list[str]:
        return list(islice((value for value in values if value in self.shapes), _CANDIDATES))

    def upstream(self, values: Iterable[str]) -> Iterator[str]:
        """These values and those before them, back to the previous layers' outputs."""
        pending = deque(seen := dict.fromkeys(values))
        while pending:
            yield (value := pending.popleft())
            op = self.producer.get(value)
            fresh = [earlier for earlier in op.inputs if earlier not in seen] if op and not op.weights else []
            seen.update(dict.fromkeys(fresh))
            pending.extend(dict.fromkeys(fresh))

    def downstream(self, values: Iterable[str], through: Collection[str] = ()) -> Iterator[str]:
        """These values and those after them, up to the next ops that take weights other than `through`."""
        pending = deque(seen := dict.fromkeys(values))
        while pending:
            yield (value := pending.popleft())
            users = (op for op in self.consumers.get(value, []) if all(path in through for path in self.weights[op]))
            fresh = [later for op in users for later in op.outputs if later not in seen]
            seen.update(dict.fromkeys(fresh))
            pending.extend(fresh)

    def reached_from(self, paths: Collection[str], through: Collection[str]) -> tuple[set[str], set[str]]:
        """The values that these weights lead to, and the weights that are met on the way or end it."""
        users = [op for path in paths for op in self.users.get(path, [])]
        reached = set(self.downstream([value for op in users for value in op.outputs], through))
        later = [op for value in reached for op in self.consumers.get(value, [])]
        return reached, {path for op in (*users, *later) for path in self.weights[op]}

    def ops_before(self, values: Iterable[str]) -> list[DataOp]:
        """The ops without weights that lead to these values, nearest first."""
        ops = (self.producer.get(value) for value in islice(self.upstream(values), 4 * _CANDIDATES))
        return list(dict.fromkeys(op for op in ops if op and not op.weights))

    def weights_before(self, values: Iterable[str]) -> list[frozenset[str]]:
        ops = (self.producer.get(value) for value in islice(self.upstream(values), 4 * _CANDIDATES))
        return [self.weights[op] for op in ops if op and op.weights]
