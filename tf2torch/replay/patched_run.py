"""Run the torch model once, putting TensorFlow's value in place of each layer's output (activation patching).

Every layer, and every subgraph between layers, then starts from right values. So an error is its own:
rounding does not pile up, independent faults all show, and nothing downstream of one is blamed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from tf2torch.common.errors import Tf2TorchError
from tf2torch.frontends.torch.recorder import Recorder
from tf2torch.frontends.torch.state import keeping_state
from tf2torch.replay.call import Call
from tf2torch.replay.feed import INPUT as INPUT
from tf2torch.replay.feed import Feed as Feed
from tf2torch.replay.measure import tensors_in
from tf2torch.replay.sequences import LoopCall, PackedCall, Step, recorded_steps, unpacked
from tf2torch.replay.subject import Subject
from tf2torch.replay.units import MappedModule, Use, results_of


class Patch(NamedTuple):
    """What to do at one call of a mapped module."""

    output: Any  # that the model goes on with; None ends the run
    agrees: bool | None = None  # with TensorFlow; None if they were not compared
    only_input_agrees: bool = False


Patcher = Callable[[Call], Patch]


@dataclass(frozen=True)
class PatchedRun:
    subject: Subject
    feed: Feed
    called: list[MappedModule]  # in execution order, patched or not
    is_complete: bool
    output: Any = None
    failure: Exception | None = None


class StopRun(BaseException):
    """Ends a run early. It is no Exception, so that the model cannot catch it."""


def run_patched(subject: Subject, feed: Feed, patcher: Patcher, recorder: Recorder | None = None) -> PatchedRun:
    """`patcher` decides each call that can be compared with TensorFlow. `recorder` sees what runs between those.

    A model that keeps state is left as it was, so that the same call can be run again.
    """
    called: dict[MappedModule, None] = {}
    claimed: set[Use] = set()
    loops: dict[MappedModule, list[Step]] = {}
    paused: Callable[[], AbstractContextManager[None]] = recorder.paused if recorder else nullcontext

    def on_call(unit: MappedModule, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        called.setdefault(unit)
        if unit.module.training and not unit.has_units_inside:
            forward = unit.variant().forward  # the layer itself would update its statistics
        if not unit.can_run_alone or unit.name in subject.unpatched or not any(tensors_in([args, kwargs])):
            return forward(*args, **kwargs)
        if unit.is_cell and unit.uses[0].is_loop:
            return on_step(unit, Step(args, kwargs, forward(*args, **kwargs)))
        if any(isinstance(argument, PackedSequence) for argument in (*args, *kwargs.values())):
            if not args or not isinstance(unit.module, nn.RNNBase):
                return forward(*args, **kwargs)
            padded, lengths = unpacked(args[0], unit, subject.flow)
            return patched(partial(PackedCall, args[0], lengths), unit, (padded, *args[1:]), kwargs)
        if unit.is_one_step(next(tensors_in([args, kwargs]))[1], subject.flow):
            return forward(*args, **kwargs)
        output = patched(Call, unit, args, kwargs)
        if unit.may_have_effects:  # only copies of it have run so far
            with paused(), suppress(Exception):
                forward(*args, **kwargs)
        return output

    def on_step(unit: MappedModule, step: Step) -> Any:
        if not step.args or step.args[0].ndim != 2:
            return step.output
        (steps := loops.setdefault(unit, [])).append(step)
        if len(steps) != recorded_steps(unit, subject.flow, *step.args[0].shape):
            return step.output
        sequence, first = torch.stack([done.args[0] for done in loops.pop(unit)], dim=1), steps[0]
        return patched(partial(LoopCall, steps), unit, (sequence, *first.args[1:]), first.kwargs)

    def patched(new_call: Callable[..., Call], unit: MappedModule, args: Any, kwargs: Any) -> Any:
        with paused():
            call = new_call(subject, unit, args, kwargs, claimed)
            output = patcher(call).output
            if output is None:
                raise call.raised or StopRun
            output = call.returned(output)
            if recorder:
                labels = (f"the output of {unit.name}", f"the final states of {unit.name}")
                for result, label in zip(results_of(unit.module, output), labels, strict=False):
                    recorder.add_input(result, label)
        return output

    try:
        with keeping_state(subject.model), intercepting(subject.units, on_call):
            output = feed.call(subject.model, recorder)
    except Tf2TorchError:
        raise
    except StopRun:
        return PatchedRun(subject, feed, list(called), is_complete=False)
    except Exception as error:
        return PatchedRun(subject, feed, list(called), is_complete=False, failure=error)
    return PatchedRun(subject, feed, list(called), is_complete=True, output=output)


@contextmanager
def intercepting(units: Iterable[MappedModule], handler: Callable[..., Any]) -> Iterator[None]:
    """Replace each `forward`. Hooks would miss a direct call of it, and cannot step in when it raises."""
    with ExitStack() as stack:
        for unit in units:
            state = vars(unit.module)
            stack.callback(state.update, {"forward": state["forward"]} if "forward" in state else {})
            state["forward"] = partial(handler, unit, unit.module.forward)
            stack.callback(state.pop, "forward")
        yield
