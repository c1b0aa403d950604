"""Try a set of rules: load them into the torch model, run it on recorded values, and measure each layer.

Each layer's output is replaced by TensorFlow's, so one run tries a candidate at every open place at once.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Literal

from torch import nn

from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint import Tensor as Stored
from tf2torch.frontends.torch.filling import fill
from tf2torch.frontends.torch.state import state_of
from tf2torch.inference.layers import Pairs, Part
from tf2torch.inference.proposal import FlatRule, flat_document
from tf2torch.mapping import make_plan
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan.expr import Expr
from tf2torch.replay.call import Call
from tf2torch.replay.feeding import first_run
from tf2torch.replay.measure import MARGIN, relative_error
from tf2torch.replay.outputs import pair_outputs
from tf2torch.replay.patched_run import Feed, Patch, run_patched
from tf2torch.replay.subject import Subject
from tf2torch.replay.units import MappedModule, find_units

_NOISE = 200  # epsilons: above any layer's rounding, and far below a swap's error
WORST = 2.0

# An error is measured at one end of a part of the source, or at one of TensorFlow's named outputs.
ProbePoint = tuple[Literal["input", "output"], Part] | str
Errors = Mapping[ProbePoint, float]


class Evaluator:
    def __init__(self, subject: Subject, checkpoint: Checkpoint, ignored: Collection[Stored]) -> None:
        self._subject = replace(subject, fixed_floor=_NOISE / MARGIN * subject.epsilon)
        self._checkpoint, self._ignored = checkpoint, ignored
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
        subject = replace(subject, units=find_units(subject.model, targets, subject.flow))
        if self._feed is None:
            run, measurer = first_run(subject, self._ignored, _Measurer)
            self._feed = run.feed
        else:
            run = run_patched(subject, self._feed, measurer := _Measurer())

        units = {join_keys(unit.name, name): unit for unit in subject.units for name in unit.targets}
        errors: dict[ProbePoint, float] = {}
        for target, source in pairs.items():
            if (unit := units.get(target.layer.members[0])) in measurer.errors and target.layer.role != "qkv":
                own, fed = measurer.errors[unit]
                errors["output", source] = min(own, WORST)
                errors["input", source] = min(own, WORST if target.layer.stage else fed, WORST)
        return errors | {pair.source: min(pair.error, WORST) for pair in pair_outputs(run) if pair.expected is not None}


class _Measurer:
    """The patcher of one run. It notes the error of each layer's output, and of its input where that is needed."""

    def __init__(self) -> None:
        self.errors: dict[MappedModule, tuple[float, float]] = {}

    def __call__(self, call: Call) -> Patch:
        if call.unit.is_cell:  # TensorFlow records a whole loop, and none of its steps
            return Patch(call.output)
        output, best = call.output, (math.inf, call.uses[0], call.match(None, call.uses[0]))
        for use in call.uses:
            if (match := call.match(output, use)).error < best[0]:
                best = match.error, use, match
            if match.error <= call.tolerance:
                break
        own, use, match = best
        fed = own
        if own > call.tolerance:
            inputs = call.possible_inputs(use)
            fed = min((relative_error(call.input, given) for given in inputs), default=math.inf)
            for given in inputs[:4]:
                if (rerun := call.match(alone := call.run(given), use)).error <= call.tolerance:
                    output, match = alone, rerun
                    # The layer is sound, unless it is a dense one whose order of inputs is still to be found.
                    fed = fed if isinstance(call.unit.module, nn.Linear) else own
                    break
        call.claim(use)
        if min(own, fed) == math.inf and match.error == math.inf and output is not None:
            return Patch(output)  # TensorFlow has no such value, so only later layers can show an error
        earlier = self.errors.get(call.unit, (0, 0))
        self.errors[call.unit] = max(earlier[0], own), max(earlier[1], fed)
        output = call.with_result(output, match) if match.error < math.inf else output
        return Patch(output, own <= call.tolerance, only_input_agrees=fed <= call.tolerance < own)
