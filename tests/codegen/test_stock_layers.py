"""Every stock layer, under random settings, against Keras itself."""

import numpy as np
import pytest
import tensorflow as tf

from tests.codegen.support import assert_close, assert_tidy, example, ported
from tests.importers.stock_layers import stock_model
from tests.support import ROOT, randomise
from tf2torch.codegen import coverage
from tf2torch.codegen.converters import register_all
from tf2torch.codegen.registry import LAYERS
from tf2torch.importers.keras.defaults import defaults_of

# They work on boxes, or change with every input in ways that no model relies on.
NOT_TRANSLATED = {"InputLayer", "MaxNumBoundingBoxes", "ContrastLimitedAdaptiveHistogramEqualization", "Mosaic"}


def runnable(keras, model, given):
    """TensorFlow's CPU kernels lack some layouts and strides."""
    outputs = []
    for output in model.outputs:
        layer = output._keras_history[0]
        try:
            keras.Model(model.inputs, output)(given, training=False)
        except (tf.errors.OpError, ValueError):
            assert "Conv" in type(layer).__name__ or "Pool" in type(layer).__name__
        else:
            outputs.append(output)
    return outputs


@pytest.mark.parametrize("seed", [0])
def test_each_layer_gives_what_keras_does(keras, seed, tmp_path):
    rng = np.random.default_rng(seed)
    model = randomise(stock_model(keras, seed + (keras.__name__ == "keras")), rng)
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()  # it computes with copies of its weights
    given = [example(tensor, rng) for tensor in model.inputs]
    model = keras.Model(model.inputs, runnable(keras, model, given))
    model.save(tmp_path / "stock.keras")
    port = ported(tmp_path / "stock.keras")
    actual = port.predict({tensor._keras_history[0].name: x for tensor, x in zip(model.inputs, given, strict=True)})
    for (name, ours), theirs in zip(actual.items(), model(given, training=False), strict=True):
        assert_close(ours, theirs, 2e-5, name)
    assert_tidy(port.folder)


def test_no_stock_layer_lacks_a_converter(keras):
    register_all()
    kinds = {name for name in dir(keras.layers) if defaults_of(name) is not None}
    assert len(kinds) > 90
    assert kinds - LAYERS.keys() <= NOT_TRANSLATED


def test_the_page_of_what_is_translated_is_current():
    assert (ROOT / "docs/port-coverage.md").read_text(encoding="utf-8") == coverage.page()
