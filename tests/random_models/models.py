"""Draw a whole model from a seed."""

import math

import numpy as np

from tests.random_models import pointwise, sequences, spatial
from tests.random_models.design import Design

KEEP_MASKS = [pointwise.dense, pointwise.layer_norm, pointwise.dropout, pointwise.activation, *sequences.KEEP_MASKS]


def keras_model(seed):
    """A small Keras model with random weights. Every fourth is of tf-keras, and the others of Keras 3."""
    return random_design(seed).model


def random_design(seed):
    design = Design(seed)
    start = design.pick(
        _image,
        _image,
        _image,
        _signal,
        _volume,
        _table,
        _text,
        _text,
        _padded,
        _stream,
        _two_sequences,
        _encoder_decoder,
    )
    trunk = start(design)
    x = trunk
    if x.rank and (x.mask or design.chance(0.7)):
        x = _summary(design, x)
    if not x.rank and design.chance(0.25):
        x = pointwise.merge(design, x, pointwise.dense(design, design.input((), design.width()), x.channels))
    design.outputs.append(_head(design, x))
    if design.chance(0.25):
        design.outputs.append(_head(design, x if trunk.mask else design.pick(x, trunk)))
    inputs, outputs = ([step.tensor for step in steps] for steps in (design.inputs, design.outputs))
    design.model = design.keras.Model(_unwrapped(inputs), _unwrapped(outputs), name=f"random_{seed}")
    _randomise(design.model, np.random.default_rng(seed))
    return design


def _unwrapped(tensors):
    return tensors[0] if len(tensors) == 1 else tensors


def _image(design):
    sizes = design.pick((8, 8), (12, 12), (9, 9), (11, 14), (10, 7))
    x = design.input(sizes, design.pick(1, 3, 3), free=design.chance(0.5))
    if design.chance(0.3):
        x = design.pick(pointwise.pixel_scaling, pointwise.normalization)(design, x)
    x = _stack(design, spatial.convolution(design, x), spatial)
    if x.is_fixed and design.chance(0.15):
        x = _one_of(design, spatial.rows_as_steps(design, x), [*sequences.WITH_WEIGHTS])
    return x


def _signal(design):
    x = design.input((design.pick(9, 12, 16),), design.pick(1, 2, 4), free=design.chance(0.5))
    return _stack(design, spatial.convolution(design, x), spatial, sequences)


def _volume(design):
    x = design.input(design.pick((4, 4, 4), (4, 6, 5)), design.pick(1, 2), free=design.chance(0.3))
    if design.chance(0.3) and not (design.is_keras3 and x.tensor.shape[2] is None):  # Keras 3 wants fixed sizes
        x = sequences.convolutional_lstm(design, x)
    return _stack(design, x, spatial)


def _table(design):
    x = design.input((), design.width())
    if design.chance(0.35):
        x = spatial.flatten(design, sequences.buckets(design, x))
    elif design.chance(0.5):
        x = pointwise.normalization(design, x)
    return _stack(design, pointwise.dense(design, x))


def _text(design):
    ids = design.input((design.pick(5, 7),), free=design.chance(0.5), holds="ids")
    return _stack(design, sequences.embedding(design, ids, masked=design.chance(0.65)), spatial, sequences, sequences)


def _padded(design):
    x = design.input((design.pick(5, 6),), design.width(), free=design.chance(0.5), holds="padded")
    return _stack(design, sequences.masking(design, x))


def _stream(design):
    design.batch = design.pick(1, 2)
    x = design.input((design.pick(3, 5),), design.width(), free=design.chance(0.3))
    return _stack(design, sequences.recurrent(design, x, sequences=design.chance(0.5), stateful=True))


def _two_sequences(design):
    x, y = (design.input((design.pick(4, 6),), design.pick(4, 6), free=design.chance(0.5)) for _ in range(2))
    return _stack(design, sequences.attention(design, x, y), sequences)


def _encoder_decoder(design):
    x = design.input((design.pick(4, 5),), design.width(), free=design.chance(0.5))
    state = sequences.recurrent(design, x, sequences=False)
    if design.chance(0.5):
        return sequences.recurrent(design, sequences.repeat_vector(design, state))
    return sequences.decoder(design, design.input((3,), design.width(), free=design.chance(0.5)), state)


def _stack(design, x, *families):
    """A few layers and branches, from the pointwise layers and the other families."""
    with_weights = pointwise.WITH_WEIGHTS + [kind for family in families for kind in family.WITH_WEIGHTS]
    without_weights = pointwise.WITHOUT_WEIGHTS + [kind for family in families for kind in family.WITHOUT_WEIGHTS] * 2
    for _ in range(design.pick(1, 2, 2, 3)):
        if x.mask:
            x = _one_of(design, x, KEEP_MASKS)
            continue
        x = _branch(design, x) if design.chance(0.25) else _one_of(design, x, with_weights)
        for _ in range(design.pick(0, 1, 1, 2)):
            x = _one_of(design, x, without_weights)
    return x


def _one_of(design, x, kinds):
    """A kind of layer that does not fit `x` gives None, and another is drawn."""
    while (step := design.pick(*kinds)(design, x)) is None:
        pass
    return step


def _branch(design, x):
    def side():
        if x.rank and design.chance(0.7):
            return spatial.convolution(design, x, keep_size=True, filters=x.channels)
        return pointwise.dense(design, x, x.channels)

    first = side()
    if design.chance(0.5):
        first = _one_of(design, first, [pointwise.batch_norm, *pointwise.WITHOUT_WEIGHTS])
    return pointwise.merge(design, first, side() if design.chance(0.4) else x)


def _summary(design, x):
    if x.rank == 1 and design.chance(0.5) and (last := sequences.recurrent(design, x, sequences=False)):
        return last
    if x.is_fixed and not x.mask and design.chance(0.5):
        return spatial.flatten(design, x)
    return spatial.global_pooling(design, x)


def _head(design, x):
    x = pointwise.dense(design, x)
    if design.chance(0.4):
        return _one_of(design, x, [pointwise.softmax, pointwise.softmax, pointwise.clip, pointwise.rescaling])
    return x


def _randomise(model, rng):
    for weight in model.weights:
        shape, name = tuple(weight.shape), weight.name.rpartition("/")[2]
        if name.startswith(("gamma", "scale", "moving_variance")):
            values = rng.uniform(0.4, 1.8, shape)
        elif "kernel" in name:
            values = rng.normal(0, 1.2 / math.sqrt(math.prod(shape[:-1])), shape)
        else:
            values = rng.normal(0, 1 if name.startswith("embeddings") else 0.3, shape)
        weight.assign(values.astype("float32"))
