"""The judge calls a fresh copy of the untouched model on a probe, through a fixed interface. It does no searching."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tf2torch.common.dtypes import Array
from tf2torch.frontends.torch.state import keeping_state
from tf2torch.frontends.trace import Probe, Trace
from tf2torch.plan.interface import WHOLE, Link
from tf2torch.replay.feed import Feed
from tf2torch.replay.links import expected_output, finished_output
from tf2torch.replay.measure import MARGIN, perturb, tensors_in
from tf2torch.replay.subject import Subject
from tf2torch.replay.texts import as_tensor
from tf2torch.verification.tolerance import OutputCheck

_NOISE_SAMPLES = 3
_Values = dict[str, Tensor]  # by TensorFlow's names


@dataclass
class Verdict:
    probe: Probe
    checks: list[dict[str, OutputCheck]] = field(default_factory=list)  # for each call that ended, by output
    raised: Exception | None = None  # in the call after those
    was_run: bool = True

    @property
    def failed_call(self) -> int | None:
        failed = (at for at, checks in enumerate(self.checks) if not all(check.agrees for check in checks.values()))
        return next(failed, len(self.checks) if self.raised else None)

    @property
    def failed(self) -> bool:
        return self.failed_call is not None


class Judge:
    """Make it before anything runs the model. It keeps a copy, which shares the trainable weights."""

    def __init__(self, subject: Subject) -> None:
        self.model, self._original = _fresh_copy(subject.model), subject.model
        self._subject = subject
        self._trace, self._epsilon, self._device = subject.flow.trace, subject.epsilon, subject.flow.device
        self._summing_error = subject.flow.summing_error(self._trace.ops)  # TensorFlow's own, in long sums

    def verdict(self, probe: Probe, feed: Feed) -> Verdict:
        recorded = self.recorded(probe, feed)
        if recorded is None:
            return Verdict(probe, was_run=False)
        links, inputs = feed.interface.outputs, [given for given, _ in recorded]
        results, raised = self._run(feed, inputs)
        verdict = Verdict(probe, raised=raised)
        for call, result, (_, outputs) in zip(probe.calls, results, recorded, strict=False):
            checks = {}
            for name, value in outputs.items():
                actual = finished_output(value, links[name], result[name])
                expected = expected_output(value, links[name], actual.shape)
                quantisation = 0 if links[name].tensor else call.floors.get(name, 0)
                checks[name] = OutputCheck(actual, expected, self._epsilon, quantisation, self._summing_error)
            verdict.checks.append(checks)

        # Rounding is measured only where the outputs are too far apart to pass without it.
        for seed in range(_NOISE_SAMPLES):
            waiting = [check for checks in verdict.checks for check in checks.values() if check.may_be_rounding]
            if not waiting:
                break
            # A choice between near ties flips only under noise of the size that other outputs are allowed.
            size = self._epsilon * (3 * MARGIN if all(check.is_discrete for check in waiting) else 1)
            moved, _ = self._run(feed, inputs, size, seed)
            for checks, result, (_, outputs) in zip(verdict.checks, moved, recorded, strict=False):
                for name, check in checks.items():
                    if check in waiting:
                        check.add_noise(finished_output(outputs[name], links[name], result[name]))
        self._allow_for_sums(verdict)
        return verdict

    def _allow_for_sums(self, verdict: Verdict) -> None:
        """A long sum of nearly equal terms drifts much further than the first call's did."""
        for number, checks in enumerate(verdict.checks if self._summing_error else ()):
            waiting = [check for check in checks.values() if check.may_be_rounding and not check.is_discrete]
            if waiting and (trace := self._trace.in_full(verdict.probe, number)):
                drift = self._subject.for_trace(trace).flow.summing_error(trace.ops)
                for check in waiting:
                    check.floor = max(check.floor, drift)

    def recorded(self, probe: Probe, feed: Feed) -> list[tuple[_Values, _Values]] | None:
        """TensorFlow's inputs and outputs in each call. None if the interface needs a value that the trace lacks."""
        interface, calls = feed.interface, []
        needs_inner = any(link.tensor for link in (*interface.inputs.values(), *interface.outputs.values()))
        for number, call in enumerate(probe.calls):
            inner = self._trace.in_full(probe, number) if needs_inner else self._trace
            if inner is None:
                return None
            inputs = self._read(interface.inputs, call.inputs, inner)
            calls.append((inputs, self._read(interface.outputs, call.outputs, inner)))
        return calls

    def _read(self, links: Mapping[str, Link], values: Mapping[str, Array], inner: Trace) -> _Values:
        read = {}
        for name, link in links.items():
            if not link.absent:
                value = as_tensor(inner.read(link.tensor) if link.tensor else values[name]).to(self._device)
                is_integer = not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
                read[name] = value.long() if is_integer else value
        return read

    def _run(
        self, feed: Feed, inputs: list[_Values], noise: float = 0, seed: int = 0
    ) -> tuple[list[_Values], Exception | None]:
        """Each call's outputs, and what ended the calls early. With `noise`, weights and inputs are rounded anew."""
        model = _fresh_copy(self.model)
        if noise:
            inputs = [{name: _nudged(value, noise, seed) for name, value in given.items()} for given in inputs]
        feeds = [feed.with_inputs(given, model) for given in inputs]
        links = feed.interface.outputs.items()
        places = {name: "" if link.to == WHOLE else str(link.to) for name, link in links if not link.absent}
        results: list[_Values] = []
        # A closure in a copy still runs the original's layers. Every run draws the same random numbers, so that
        # active dropout is not taken for rounding.
        with keeping_state(self._original), torch.random.fork_rng(devices=[]), _noisy_weights(model, noise, seed):
            try:
                for call in feeds:
                    returned = dict(tensors_in(call.call(model)))
                    if missing := set(places.values()) - returned.keys():
                        raise LookupError(f"it does not return the output `{min(missing) or WHOLE}`")
                    results.append({name: returned[place].clone() for name, place in places.items()})
            except Exception as error:
                return results, error
        return results, None


def _fresh_copy(model: nn.Module) -> nn.Module:
    shared = {id(parameter): parameter for parameter in model.parameters() if parameter.requires_grad}
    # Tensors that were computed from parameters, as weight_norm leaves them, refuse to be copied.
    held = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    try:
        return copy.deepcopy(model, shared | {id(value): value.detach() for value in held if not value.is_leaf})
    except Exception:  # it holds something like a lock, so its state is put back after each probe instead
        return model


def _nudged(value: Tensor, size: float, seed: int) -> Tensor:
    """Round numbers stay as they are. They were never rounded, and may lie on an edge or mark padding."""
    if not value.is_floating_point():
        return value
    return torch.where(value == value.bfloat16(), value, perturb(value, size, seed))


@contextmanager
def _noisy_weights(model: nn.Module, size: float, seed: int) -> Iterator[None]:
    exact = {parameter: parameter.data for parameter in model.parameters() if size and parameter.is_floating_point()}
    try:
        for number, (parameter, values) in enumerate(exact.items(), 1):
            parameter.data = perturb(values, size, seed + _NOISE_SAMPLES * number)
        yield
    finally:
        for parameter, values in exact.items():
            parameter.data = values
