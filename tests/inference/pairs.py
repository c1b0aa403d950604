"""Running `map` on a Keras model and its port, with the two models' own outputs as the oracle."""

import numpy as np
import torch
from torch import nn

import tf2torch
from tests.support import randomise, relative_error


class Port(nn.Module):
    """A model from its forward function, and its modules and parameters."""

    def __init__(self, run, buffers=(), **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def saved(original, folder, rng, name="model.h5"):
    """Custom layers need code to load from a Keras file, and none from a SavedModel."""
    randomise(original, rng).save(folder / name)
    return folder / name


def assert_same_outputs(original, port, source, mapping, rng, ids=0):
    shapes = [(2, *given.shape[1:]) for given in original.inputs]
    inputs = [rng.integers(ids, size=shape) if ids else rng.normal(size=shape).astype("float32") for shape in shapes]
    tf2torch.load_into(port.eval(), source, mapping)
    given = [torch.from_numpy(x).movedim(-1, 1) if x.ndim == 4 else torch.from_numpy(x) for x in inputs]
    actual, expected = port(*given), original(inputs if len(inputs) > 1 else inputs[0])
    if isinstance(expected, dict):
        actual, expected = [actual[name] for name in expected], list(expected.values())
    for ours, theirs in zip(*(x if isinstance(x, list | tuple) else [x] for x in (actual, expected)), strict=True):
        ours = ours.detach().movedim(1, -1) if ours.ndim == 4 else ours.detach()
        assert relative_error(ours, np.asarray(theirs)) < 1e-4


def mapped(original, port, folder, rng, ids=0, name="model.h5", **options):
    source = saved(original, folder, rng, name)
    result = tf2torch.infer_mapping(source, port, folder / "m.yaml", **options)
    assert result, str(result)
    assert options.get("weights_only") or result.report.ok
    assert_same_outputs(original, port, source, folder / "m.yaml", rng, ids)
    return result
