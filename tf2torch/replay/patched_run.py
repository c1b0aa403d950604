"""Run the torch model once, putting TensorFlow's value in place of each layer's output.

Every layer, and every stretch between layers, then starts from right values. So an error is its own:
rounding does not pile up, independent faults all show, and nothing downstream of one is blamed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from tf2torch.common.errors import Tf2TorchError
from tf2torch.replay.call import Call
from tf2torch.replay.flow import Flow
from tf2torch.replay.measure import MARGIN, arrangements, difference_map, relative_error, tensors_in
from tf2torch.replay.tape import Tape
from tf2torch.replay.units import MappedModule, Use, results_of
from tf2torch.verification.causes import Guess
from tf2torch.verification.causes.between import INPUT
from tf2torch.verification.diagnosis import diagnose_between, diagnose_layer, floor_between
from tf2torch.verification.report import Finding

_INPUTS_TRIED = 12
_ALIKE = 1e-4  # close enough to be the same value, where no floor has been measured


@dataclass
class Subject:
    """What is being verified."""

    model: nn.Module
    flow: Flow
    units: list[MappedModule]
    epsilon: float  # of the coarser of the two frameworks' float types
    unmapped_weights: Mapping[str, Guess] = field(default_factory=dict)
    indirect: set[MappedModule] = field(default_factory=set)  # judged by what they feed


@dataclass
class Feed:
    args: list[Tensor]
    kwargs: dict[str, Tensor]
    note: str = ""

    def call(self, model: nn.Module, each: Callable[[Tensor], object] = id) -> Any:
        args, kwargs = [t.clone() for t in self.args], {name: t.clone() for name, t in self.kwargs.items()}
        for tensor in (*args, *kwargs.values()):
            each(tensor)
        return model(*args, **kwargs)


class _Stop(BaseException):
    """Ends a run early. No Exception, so that the model cannot catch it."""


@contextmanager
def intercepting(units: list[MappedModule], handler: Callable[..., Any]) -> Iterator[None]:
    """Not hooks: they miss a direct call of `forward`, and cannot step in when it raises."""
    with ExitStack() as stack:
        for unit in units:
            state = vars(unit.module)
            stack.callback(state.update, {"forward": state["forward"]} if "forward" in state else {})
            state["forward"] = partial(handler, unit, unit.module.forward)
            stack.callback(state.pop, "forward")
        yield


class PatchedRun:
    def __init__(
        self,
        subject: Subject,
        feed: Feed,
        *,
        diagnose: bool = False,
        stop_at_fault: bool = False,
        lenient: bool = False,
    ) -> None:
        self.subject, self.feed = subject, feed
        self.findings: dict[MappedModule, Finding] = {}  # in execution order
        self.fed_as: dict[
            MappedModule, list[MappedModule]
        ] = {}  # a unit with a wrong input, and those whose input that is
        self.output: Any = None
        self.failure: Exception | None = None
        self.is_complete = False
        self.fit = 0  # how far the last call got: it ran (2), and its input was TensorFlow's (1)
        self.tape = Tape() if diagnose else None
        self.let_through: set[MappedModule] = set()
        self._stop_at_fault, self._lenient = stop_at_fault, lenient
        for use in (use for unit in subject.units for use in unit.uses):
            use.claimed = False
        with intercepting(subject.units, self._on_call), self.tape or nullcontext(), suppress(_Stop):
            try:
                self.output = feed.call(subject.model, partial(self._label, label=INPUT))
                self.is_complete = True
            except Tf2TorchError:
                raise
            except Exception as error:
                self.failure = error

    def with_status(self, status: str) -> list[MappedModule]:
        return [unit for unit, finding in self.findings.items() if finding.status == status]

    def _label(self, tensor: Tensor, label: str) -> None:
        if self.tape:
            with self.tape.paused():
                self.tape.add(tensor, label)

    def _on_call(self, unit: MappedModule, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        finding = unit.finding()
        earlier = self.findings.setdefault(unit, finding)
        if self._lenient and unit.is_cell:
            self.let_through.add(unit)
        apart = unit.has_units_inside or unit.is_padded or unit in self.subject.indirect or unit in self.let_through
        is_packed = any(isinstance(argument, PackedSequence) for argument in args)
        if apart or is_packed or not unit.uses or not any(tensors_in([args, kwargs])):
            # In training mode a layer would update its statistics, so a copy of it runs.
            is_changing = unit.module.training and not unit.has_units_inside
            return (unit.variant().forward if is_changing else forward)(*args, **kwargs)
        with self.tape.paused() if self.tape else nullcontext():
            call = Call(unit, self.subject.flow, args, kwargs, self.subject.epsilon)
            self.fit = 2 * (call.output is not None)
            output = self._check(call, finding)
            if output is None:
                raise call.raised or _Stop
            results = results_of(unit.module, output)
        for result, label in zip(results, ("the output of", "the final states of"), strict=False):
            self._label(result, f"{label} {unit.name}")
        severity = {"unchecked": 0, "ok": 1, "mismatch": 2}
        if (severity[finding.status], finding.error or 0) > (severity[earlier.status], earlier.error or 0):
            self.findings[unit] = earlier if earlier.status == "mismatch" else finding
        if finding.status == "mismatch" and self._stop_at_fault:
            raise _Stop
        return output

    def _check(self, call: Call, finding: Finding) -> Any:
        """Judge one call, and return what TensorFlow gave in its place."""
        uses = sorted(call.unit.uses, key=lambda use: use.claimed)
        finding.floor = call.floor
        for use in uses:
            if (match := call.match(call.output, use)).error <= call.tolerance:
                use.claimed, finding.error = True, match.error
                if match.expected is not None and match.expected.any():
                    finding.status = "ok"
                else:
                    finding.fix = "TensorFlow's output is all zeros here, which proves nothing. Try another --input."
                return call.with_result(call.output, match)

        if self._lenient and call.output is not None and call.match(call.output, uses[0]).error == math.inf:
            self.let_through.add(call.unit)
            return call.output

        # Either the layer is wrong, or what it was given. Running it alone on TensorFlow's input tells which.
        finding.status = "mismatch"
        for use in uses[:4]:
            for given in self._inputs(call, use):
                output = call.run(given)
                if output is not None and (match := call.match(output, use)).error <= call.tolerance:
                    use.claimed = True
                    if self._judge_input(call, use, given, finding):
                        finding.status, finding.error, finding.floor = "ok", match.error, call.floor
                    return call.with_result(output, match)
        use = next((use for use in uses if any(_same(call.input, x) for x in self._inputs(call, use))), uses[0])
        use.claimed = True
        return self._judge_layer(call, use, finding)

    def _inputs(self, call: Call, use: Use) -> list[Tensor]:
        return list(islice(call.unit.possible_inputs(use, call.flow, call.input), _INPUTS_TRIED))

    def _judge_layer(self, call: Call, use: Use, finding: Finding) -> Any:
        options = self._inputs(call, use)
        agreeing = [given for given in options if _same(call.input, given)]
        self.fit += bool(agreeing)
        fitting = [given for given in options if given.shape == call.input.shape]
        inputs = [*agreeing[:1], *(given for given in [*fitting[:1], *options[:2]] if not _same(call.input, given))]
        output = call.run(inputs[0]) if inputs else call.output
        match = call.match(output, use)
        finding.error = match.error
        if not self.tape:
            return call.with_result(output, match)
        if match.actual is not None and match.expected is not None:
            finding.difference, finding.axes = difference_map(match.actual, match.expected, call.unit.channels_first)
        found = diagnose_layer(call, use, inputs or [call.input], match, self.subject.unmapped_weights)
        finding.cause, finding.fix = found.cause, found.fix
        if found.given is None:
            return call.with_result(output, match)
        second = Finding("", "")
        if found.given.shape == call.input.shape and not self._judge_input(call, use, found.given, second):
            finding.fix += f" There is a second fault: {second.fix}"
        return call.with_result(found.output, call.match(found.output, use))

    def _judge_input(self, call: Call, use: Use, given: Tensor, finding: Finding) -> bool:
        """Whether the input differs from TensorFlow's only by rounding."""
        actual, unit = call.input, call.unit
        floor = floor_between(self.tape, actual, call.epsilon) if self.tape else 2 * call.epsilon
        error = relative_error(actual, given)
        if error <= MARGIN * floor:
            return True
        finding.place, finding.error, finding.floor = "input", error, floor
        if self.tape:
            found = diagnose_between(self.tape, actual, [given], call.flow, use.spans[0].inputs[:3], floor)
            finding.cause, finding.fix = found.cause, found.fix
            finding.difference, finding.axes = difference_map(actual, given, unit.channels_first)
        elif len(self.fed_as) < 4 and error > _ALIKE:
            twins = (other for other in self.subject.units if other is not unit and other.signature == unit.signature)
            self.fed_as[unit] = [
                other
                for other in twins
                if any(_same(actual, x) for use in other.uses[:2] for x in self._inputs(call, use))
            ]
        if math.isfinite(error) and not self._is_used_elsewhere(call, use):
            with suppress(RuntimeError):  # a broadcast view cannot be written
                actual.copy_(given)  # a skip connection may hold the same tensor, and would carry the fault on
                self._label(actual, f"the input of {unit.name}")
        return False

    def _is_used_elsewhere(self, call: Call, use: Use) -> bool:
        """Whether the wrong input is a right value that other layers need, and so must be left as it is."""
        flow, actual = call.flow, call.input
        start = flow.position[use.spans[0].ops[0]]
        ops = flow.trace.ops[max(start - 200, 0) : start + 200]
        on_the_way = {flow.producer.get(value) for value in use.spans[0].inputs}
        for name in (*flow.trace.graph.inputs.values(), *(value for op in ops for value in op.outputs)):
            fits = name in flow.shapes and math.prod(flow.shapes[name]) == actual.numel()
            if fits and not on_the_way.issuperset(flow.consumers.get(name, [])):
                options = islice(arrangements(flow.value(name), actual.shape, call.unit.channels_first), 2)
                if any(_same(actual, option) for option in options):
                    return True
        return False


def _same(actual: Tensor, expected: Tensor) -> bool:
    return relative_error(actual, expected) <= _ALIKE
