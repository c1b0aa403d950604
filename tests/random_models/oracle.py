"""Plain TensorFlow against plain torch, on many wide inputs. Nothing here uses tf2torch."""

import copy
import itertools
import math

import numpy as np
import torch
from torch.nn import RNNCellBase

SCALES = (1, 1, 1, 0.01, 0.1, 0.3, 3, 3, 10, 30, 100, "pixels")
CLEARLY = 1e-4  # a smaller relative error is never a difference
MARGIN = 100  # nor is one within this many times the error of the right twin on the same input


class Oracle:
    """TensorFlow's answers to each case. A case is one call, or three calls in a row of a stateful model."""

    def __init__(self, design):
        rng = np.random.default_rng([design.seed, 1])
        self.cases, self.answers = [], []
        for index, scale in enumerate(SCALES):
            batch = design.batch or (2, 1, 4)[index % 3]
            calls = [[_draw(design, step, batch, scale, rng) for step in design.inputs] for _ in range(3)]
            self.cases.append(calls if design.batch else calls[:1])
            self.answers.append([_call_keras(design.model, inputs) for inputs in self.cases[-1]])
            for layer in design.model.layers:
                if getattr(layer, "stateful", False):
                    layer.reset_states()

    def errors(self, model, layout, readings=()):
        """The worst relative error in each case: infinite for NaN or another shape, and None if the model raises.

        The outputs have the inputs' layout, or else any of `readings`. Each input may then have a layout of its own.
        """
        for calls, answers in zip(self.cases, self.answers, strict=True):
            try:
                fresh = copy.deepcopy(model) if len(calls) > 1 else model
                results = [_call_torch(fresh, inputs, layout) for inputs in calls]
                pairs = list(zip(itertools.chain(*results), itertools.chain(*answers), strict=True))
            except Exception:
                yield None
                continue
            yield max(_error(actual, expected, layout, readings) for actual, expected in pairs)

    def compare(self, model, layout, twin_errors):
        """Whether a mutant is "broken", "same", "rearranged" or "different", and its error in each case."""
        limits = [max(CLEARLY, MARGIN * error) for error in twin_errors]

        def agrees(errors):
            return all(error is not None and error <= limit for error, limit in zip(errors, limits, strict=True))

        errors = list(self.errors(model, layout))
        if all(error is None for error in errors):
            return "broken", errors
        if agrees(errors):
            return "same", errors
        # A port may take or give its channels first or last, with or without axes of size 1. It is then still right.
        # So is one with time first, if it has a layer that works so.
        has_time_first = any(isinstance(m, RNNCellBase) or not getattr(m, "batch_first", True) for m in model.modules())
        layouts = ["last", "first", "time"] if has_time_first else ["last", "first"]
        for_each_input = itertools.product(layouts, repeat=len(self.cases[0][0]))
        if any(agrees(self.errors(model, given, layouts)) for given in for_each_input):
            return "rearranged", errors
        return "different", errors


def _draw(design, step, batch, scale, rng):
    shape = [batch, *tuple(step.tensor.shape)[1:]]
    for axis, least in enumerate(step.sizes, start=1):
        shape[axis] = shape[axis] or least + int(rng.integers(6))
    if step.holds == "ids":
        values = rng.integers(1, design.VOCABULARY, shape).astype("int32")
    elif scale == "pixels":
        values = rng.uniform(0, 255, shape).astype("float32")
    else:
        values = rng.normal(0, scale, shape).astype("float32")
    if step.holds != "floats":
        for row in values:
            row[rng.integers(1, len(row) + 1) :] = 0
    return values


def _call_keras(model, inputs):
    outputs = model(inputs[0] if len(inputs) == 1 else inputs, training=False)
    return [np.asarray(output) for output in (outputs if isinstance(outputs, list | tuple) else [outputs])]


def _arranged(x, layout):
    return {"last": x, "first": np.moveaxis(x, -1, 1), "time": x.swapaxes(0, 1)}[layout]


def _call_torch(model, inputs, layout):
    layouts = [layout] * len(inputs) if isinstance(layout, str) else layout
    tensors = [torch.tensor(_arranged(x, own)) for x, own in zip(inputs, layouts, strict=True)]
    with torch.no_grad():
        outputs = model(*(x if x.is_floating_point() else x.long() for x in tensors))
    if isinstance(outputs, dict):
        outputs = tuple(outputs.values())
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return [output.detach().numpy() for output in outputs]


def _error(actual, expected, layout, readings):
    if readings:
        return min(_relative_error(actual.squeeze(), _arranged(expected, reading).squeeze()) for reading in readings)
    return _relative_error(actual, _arranged(expected, layout))


def _relative_error(actual, expected):
    if not np.isfinite(expected).all():
        return 0.0  # TensorFlow has no answer to differ from
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return math.inf
    expected = expected.astype("float64")
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-3))
