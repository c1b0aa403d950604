"""Record into a test's folder, and read the result back."""

import numpy as np

import tf2torch
from tf2torch.frontends.trace import Trace


def recorded(source, folder, **options):
    trace = Trace(tf2torch.record(source, folder / "run.trace", force=True, **options))
    known = set(trace.graph.inputs.values())
    for op in trace.ops:
        assert known.issuperset(op.inputs), f"{op.name} comes before its inputs"
        known.update(op.outputs)
    return trace


def inputs_of(trace):
    return [trace.read(value) for value in trace.graph.inputs.values()]


def assert_outputs(trace, *expected):
    for value, wanted in zip(trace.graph.outputs.values(), expected, strict=True):
        np.testing.assert_allclose(trace.read(value), wanted, rtol=1e-4, atol=1e-5)


def assert_all_linked(trace, source):
    with tf2torch.read(source) as checkpoint:
        assert set(trace.weights) == {path for path, t in checkpoint.tensors.items() if t.role == "weight"}


def ops_of(trace, *kinds):
    return [op for op in trace.ops if op.kind in kinds]


def notes_of(trace):
    return "\n".join(trace.graph.notes)
