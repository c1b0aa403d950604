"""Try a set of rules: load them into the torch model, run it on recorded values, and measure each layer.

Each layer's output is replaced by TensorFlow's, so one run tries a candidate at every open place at once.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

from torch import nn

from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint import Tensor as Stored
from tf2torch.frontends.torch.filling import fill
from tf2torch.frontends.torch.state import state_of
from tf2torch.inference.layers import Pairs
from tf2torch.inference.proposal import FlatRule, flat_document
from tf2torch.mapping import make_plan
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan.expr import Expr
from tf2torch.replay.call import Call
from tf2torch.replay.feeding import first_run
from tf2torch.replay.measure import relative_error
from tf2torch.replay.patched_run import Feed, PatchedRun, Subject
from tf2torch.replay.units import MappedModule, find_units
from tf2torch.verification.outputs import pair_outputs
from tf2torch.verification.report import Finding

_NOISE = 200  # epsilons: above any layer's rounding, and far below a swap's error
WORST = 2.0

Errors = Mapping[Hashable, float]  # by ("output" or "input", a part of the source), and by the model's outputs


class Evaluator:
    def __init__(self, subject: Subject, checkpoint: Checkpoint, ignored: Collection[Stored]) -> None:
        self._subject, self._checkpoint, self._ignored = subject, checkpoint, ignored
        self._keys = state_of(subject.model).keys()
        self._loaded: dict[str, Expr] = {}
        self._feed: Feed | None = None
        self.noise = min(_NOISE * subject.epsilon, 0.05)

    @property
    def inputs_are_told_apart(self) -> bool:
        """Unnamed inputs of one shape may be in either order, so which one a layer got proves nothing."""
        given = self._feed.args if self._feed else []
        return len({(tensor.shape, tensor.dtype) for tensor in given}) == len(given)

    def errors(self, rules: Iterable[FlatRule], pairs: Pairs) -> Errors:
        document = flat_document(rules, self._checkpoint.tensors)
        targets = {key: t for key, t in make_plan(document, self._checkpoint).targets.items() if key in self._keys}
        subject = self._subject
        fill(subject.model, [target for key, target in targets.items() if self._loaded.get(key) != target.value])
        self._loaded |= {key: target.value for key, target in targets.items()}
        subject.units = find_units(subject.model, targets, subject.flow)
        self._feed = self._feed or first_run(subject, self._ignored, _Trial).feed
        trial = _Trial(subject, self._feed)

        units = {join_keys(unit.name, name): unit for unit in subject.units for name in unit.targets}
        errors: dict[Hashable, float] = {}
        for target, source in pairs.items():
            if (unit := units.get(target.layer.members[0])) in trial.errors and target.layer.role != "qkv":
                own, fed = trial.errors[unit]
                errors["output", source] = min(own, WORST)
                errors["input", source] = min(own, WORST if target.layer.stage else fed, WORST)
        for pair in pair_outputs(trial):
            if pair.finding.error is not None:
                errors[pair.finding.source] = min(pair.finding.error, WORST)
        return errors


class _Trial(PatchedRun):
    def __init__(self, subject: Subject, feed: Feed, stop_at_fault: bool = False) -> None:
        self.errors: dict[
            MappedModule, tuple[float, float]
        ] = {}  # of its output, and of its input where that was needed
        super().__init__(subject, feed, stop_at_fault=stop_at_fault, lenient=True)

    def _check(self, call: Call, finding: Finding) -> Any:
        call.floor = _NOISE / 10 * call.epsilon  # measuring it would cost more than the run
        uses = sorted(call.unit.uses, key=lambda use: use.claimed)
        output, best = call.output, (math.inf, uses[0], call.match(None, uses[0]))
        for use in uses:
            if (match := call.match(output, use)).error < best[0]:
                best = match.error, use, match
            if match.error <= call.tolerance:
                break
        own, use, match = best
        fed = own
        if own > call.tolerance:
            inputs = self._inputs(call, use)
            fed = min((relative_error(call.input, given) for given in inputs), default=math.inf)
            for given in inputs[:4]:
                if (rerun := call.match(alone := call.run(given), use)).error <= call.tolerance:
                    output, match = alone, rerun
                    # The layer is sound, unless it is a dense one whose order of inputs is still to be found.
                    fed = fed if isinstance(call.unit.module, nn.Linear) else own
                    break
        use.claimed = True
        self.fit += fed <= call.tolerance
        if min(own, fed) == math.inf and match.error == math.inf and output is not None:
            return output  # TensorFlow has no such value, so what follows is the judge
        finding.status = "ok" if own <= call.tolerance else "mismatch"
        earlier = self.errors.get(call.unit, (0, 0))
        self.errors[call.unit] = max(earlier[0], own), max(earlier[1], fed)
        return call.with_result(output, match) if match.error < math.inf else output
