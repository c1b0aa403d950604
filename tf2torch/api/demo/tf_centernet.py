"""A CenterNet in tf-keras, with the attribute names of the Object Detection API and so its keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

_LEVEL_WIDTHS = (2, 2, 3, 3, 3, 4)
_STACKS = 2
_Layer: Any = keras.layers.Layer


def _conv(channels: int, kernel: int, stride: int = 1) -> Any:
    return keras.layers.Conv2D(channels, kernel, stride, "same" if stride == 1 else "valid", use_bias=False)


def _norm() -> Any:
    # With momentum 0, one pass in training mode sets the statistics.
    return keras.layers.BatchNormalization(epsilon=1e-5, momentum=0.0)


def _chain(blocks: Sequence[Any], x: Any) -> Any:
    for block in blocks:
        x = block(x)
    return x


class _ConvBlock(_Layer):  # type: ignore[misc]
    def __init__(self, channels: int, kernel: int, stride: int = 1, relu: bool = True) -> None:
        super().__init__()
        self.pad = keras.layers.ZeroPadding2D(kernel // 2) if stride > 1 and kernel > 1 else None
        self.conv, self.norm, self.relu = _conv(channels, kernel, stride), _norm(), relu

    def call(self, x: Any) -> Any:
        x = self.norm(self.conv(self.pad(x) if self.pad else x))
        return tf.nn.relu(x) if self.relu else x


class _Residual(_Layer):  # type: ignore[misc]
    def __init__(self, channels: int, stride: int = 1, project: bool = False) -> None:
        super().__init__()
        self.conv_block, self.conv, self.norm = _ConvBlock(channels, 3, stride), _conv(channels, 3), _norm()
        self.skip = _ConvBlock(channels, 1, stride, relu=False) if project else None

    def call(self, x: Any) -> Any:
        return tf.nn.relu(self.norm(self.conv(self.conv_block(x))) + (self.skip(x) if self.skip else x))


class _Level(_Layer):  # type: ignore[misc]
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        outer, inner = widths[:2]
        self.encoder_block1 = [_Residual(outer), _Residual(outer)]
        self.encoder_block2 = [_Residual(inner, stride=2, project=True), _Residual(inner)]
        self.inner_block = [_Level(widths[1:])] if len(widths) > 2 else [_Residual(inner) for _ in range(4)]
        self.decoder_block = [_Residual(inner), _Residual(outer, project=inner != outer)]
        self.upsample = keras.layers.UpSampling2D()

    def call(self, x: Any) -> Any:
        low = _chain([*self.encoder_block2, *self.inner_block, *self.decoder_block], x)
        return _chain(self.encoder_block1, x) + self.upsample(low)


class _Stem(_Layer):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_block = _ConvBlock(width, 7, stride=2)
        self.residual_block = _Residual(2 * width, stride=2, project=True)

    def call(self, x: Any) -> Any:
        return self.residual_block(self.conv_block(x))


class _Backbone(_Layer):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.downsample_input = _Stem(width)
        self.hourglass_network = [_Level([width * n for n in _LEVEL_WIDTHS]) for _ in range(_STACKS)]
        self.output_conv = [_ConvBlock(2 * width, 3) for _ in range(_STACKS)]
        self.intermediate_conv1 = [_ConvBlock(2 * width, 1, relu=False)]
        self.intermediate_conv2 = [_ConvBlock(2 * width, 1, relu=False)]
        self.intermediate_residual = [_Residual(2 * width)]

    def call(self, images: Any) -> list[Any]:
        x = self.downsample_input(images)
        first = self.output_conv[0](self.hourglass_network[0](x))
        x = tf.nn.relu(self.intermediate_conv1[0](x) + self.intermediate_conv2[0](first))
        return [first, self.output_conv[1](self.hourglass_network[1](self.intermediate_residual[0](x)))]


class TfCenterNet(keras.Model):  # type: ignore[misc]
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.network = _Backbone(width)

        def head(outputs: int) -> Any:
            hidden = keras.layers.Conv2D(2 * width, 3, padding="same", activation="relu")
            return keras.Sequential([hidden, keras.layers.Conv2D(outputs, 1)])

        sizes = {"object_center": classes, "box/scale": 2, "box/offset": 2}
        self._prediction_head_dict = {name: [head(n) for _ in range(_STACKS)] for name, n in sizes.items()}

    def call(self, images: Any) -> list[dict[str, Any]]:
        return [
            {name: heads[stack](features) for name, heads in self._prediction_head_dict.items()}
            for stack, features in enumerate(self.network(images))
        ]


def random_centernet(width: int, classes: int, rng: np.random.Generator) -> TfCenterNet:
    """Default weights would hide swapped tensors and uncalibrated ones explode, so: randomise, calibrate."""
    model = TfCenterNet(width, classes)
    images = rng.normal(size=(16, 128, 128, 3)).astype("float32")
    model(images[:1])
    for variable in model.trainable_variables:
        if "kernel" in variable.name:
            variable.assign(rng.normal(size=variable.shape) / np.sqrt(np.prod(variable.shape[:-1])))
        elif "gamma" in variable.name:
            variable.assign(rng.uniform(0.3, 0.9, variable.shape))
        else:
            variable.assign(rng.normal(0.2, 0.3, variable.shape))
    model(images, training=True)
    for layer in model.submodules:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9
    return model
