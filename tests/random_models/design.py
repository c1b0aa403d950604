"""A Keras model under construction, with the ways to write each of its layers in torch."""

import importlib
import random
from dataclasses import dataclass, field


@dataclass
class Way:
    """One way to write a layer in torch.

    `code` reads `x`, `y` and `mask`, and its last line is the result. `AXIS` stands for the channel axis.
    `module` builds `self.layer`, which `rule` fills. `setup` is further code for the constructor.
    """

    code: str
    layout: str = "any"  # where the channels must be: "first", "last" or "any"
    module: str = ""
    rule: dict | list | None = None  # without `to`, and without `from` if that is the step
    setup: str = ""


@dataclass(eq=False)
class Step:
    """An input, a layer, or the mask that Keras carries beside a sequence."""

    name: str
    tensor: object
    sizes: tuple  # the axes between batch and channels; for a free axis, the least size that the model must take
    inputs: dict = field(default_factory=dict)
    ways: tuple = ()
    mask: "Step | None" = None
    holds: str = "floats"  # "floats", "padded" for floats with steps of zeros, or "ids"

    @property
    def rank(self):
        return len(self.sizes)

    @property
    def channels(self):
        return self.tensor.shape[-1]

    @property
    def is_fixed(self):
        return None not in tuple(self.tensor.shape)[1:]

    @property
    def has_weights(self):
        return any(way.rule for way in self.ways)


class Design:
    VOCABULARY = 11

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        self.is_keras3 = seed % 4 != 3
        self.keras = importlib.import_module("keras" if self.is_keras3 else "tf_keras")
        self.inputs, self.steps, self.outputs = [], [], []
        self.batch = None  # a stateful model fixes it
        self.model = None

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def width(self):
        return self.pick(3, 4, 4, 5, 6, 8)

    def layer(self, kind, *arguments, **settings):
        return getattr(self.keras.layers, kind)(*arguments, name=self.name(kind.lower()), **settings)

    def name(self, kind):
        return f"{kind}_{len(self.steps)}"

    def input(self, sizes, channels=None, free=False, holds="floats"):
        shape = [None if free else size for size in sizes] + ([channels] if channels else [])
        name = f"input_{len(self.inputs)}"
        tensor = self.keras.Input(shape, self.batch, name=name, dtype="int32" if holds == "ids" else "float32")
        self.inputs.append(Step(name, tensor, tuple(sizes), holds=holds))
        return self.inputs[-1]

    def add(self, layer, x, *ways, y=None, tensor=None, sizes=None):
        """Apply a layer to `x`. Give `tensor` where the call is not simply `layer(x)`; `layer` may then be a name."""
        if tensor is None:
            tensor = layer(x.tensor)
        if sizes is None:
            sizes = tuple(tensor.shape)[1:-1]
            sizes = tuple(size or x.sizes[axis] for axis, size in enumerate(sizes))
        inputs = {role: step for role, step in {"x": x, "y": y}.items() if step}
        if x.mask and any("mask" in way.code for way in ways):
            inputs["mask"] = x.mask
        name = layer if isinstance(layer, str) else layer.name
        # Which layers hand a mask on differs between versions of Keras.
        mask = None if getattr(tensor, "_keras_mask", None) is None else x.mask
        self.steps.append(Step(name, tensor, tuple(sizes), inputs, ways, mask))
        return self.steps[-1]

    def add_mask(self, x, *ways):
        self.steps.append(Step(self.name("mask"), None, (), {"x": x}, ways))
        return self.steps[-1]

    def fed_by(self, step):
        """The nearest layers with weights that a step leads to, and the outputs that it reaches before any."""
        layers, outputs = set(), {step} & set(self.outputs)
        for later in self.steps:
            if step not in later.inputs.values():
                continue
            if later.has_weights:
                layers.add(later)
            # A mask may take effect after the weights of the layer that reads it.
            if not later.has_weights or later.inputs.get("mask") is step:
                further_layers, further_outputs = self.fed_by(later)
                layers, outputs = layers | further_layers, outputs | further_outputs
        return layers, outputs
