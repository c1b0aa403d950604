"""Save one small model for each kind of convolution under Theano, whose kernels are mirrored and ordered otherwise.

Each is NAME.h5, NAME.weights_only.h5, and NAME.npz with an `input` and its `output`, both with the channels last.
"""

import sys

import keras
import numpy as np

L = keras.layers


def keras1_layers(first):
    order = {"dim_ordering": "th" if first else "tf", "name": "layer"}
    yield "conv2d", L.Convolution2D(4, 3, 2, **order), (6, 5, 2)
    yield "cube", L.Convolution2D(3, 3, 3, **order), (6, 5, 3)
    yield "conv3d", L.Convolution3D(4, 3, 2, 2, **order), (4, 5, 3, 2)
    yield "transposed", L.Deconvolution2D(3, 3, 2, (None, 3, 8, 6) if first else (None, 8, 6, 3), **order), (6, 5, 3)
    if not first:
        yield "conv1d", L.Convolution1D(4, 3, name="layer"), (6, 2)


def keras2_layers(first):
    order = {"data_format": "channels_first" if first else "channels_last", "name": "layer"}
    yield "conv2d", L.Conv2D(4, (3, 2), **order), (6, 5, 2)
    if not first:
        yield "conv1d", L.Conv1D(4, 3, **order), (6, 2)
        yield "conv3d", L.Conv3D(4, (3, 2, 2), **order), (4, 5, 3, 2)
        yield "transposed", L.Conv2DTranspose(3, (3, 2), **order), (6, 5, 3)
        yield "transposed3d", L.Conv3DTranspose(3, (3, 2, 2), **order), (4, 5, 3, 2)
        yield "depthwise", L.DepthwiseConv2D((3, 2), depth_multiplier=2, **order), (6, 5, 2)
        yield "separable", L.SeparableConv2D(4, (3, 2), **order), (6, 5, 2)
        yield "local", L.LocallyConnected1D(4, 3, name="layer"), (6, 2)
        yield "convlstm", L.ConvLSTM2D(2, (3, 3), **order), (2, 5, 4, 2)
        yield "wrapped", L.TimeDistributed(L.Conv1D(4, 3), name="layer"), (2, 6, 2)


def save(name, layer, shape, first, rng):
    last = rng.randn(2, *shape).astype("float32")
    given = np.moveaxis(last, -1, 1) if first else last
    start = L.Input(given.shape[1:])
    model = keras.models.Model(start, layer(start))
    model.set_weights([rng.uniform(-1, 1, weight.shape) for weight in model.get_weights()])
    output = model.predict(given)
    model.save(f"{name}.h5")
    model.save_weights(f"{name}.weights_only.h5")
    np.savez(f"{name}.npz", input=last, output=np.moveaxis(output, 1, -1) if first else output)


def main():
    rng = np.random.RandomState(0)
    for first in (False, True):
        for name, layer, shape in (keras1_layers if sys.argv[1].startswith("keras1") else keras2_layers)(first):
            save(name + ("_first" if first else ""), layer, shape, first, rng)


if __name__ == "__main__":
    main()
