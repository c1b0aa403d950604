"""Models that no Keras of today loads, rebuilt from their layer graph."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tf_keras

import tf2torch
from tests.frontends.recorded import assert_all_linked, assert_outputs, recorded
from tests.support import randomise
from tf2torch.frontends.tensorflow.session import evaluate
from tf2torch.importers import dispatch
from tf2torch.importers.tensorflow.stock_layers import open_layer_graph

pytestmark = pytest.mark.filterwarnings("ignore")
VERSIONS = Path(__file__).parents[1] / "versions"


def test_keras_1_gives_its_stored_outputs(tmp_path):
    shutil.unpack_archive(VERSIONS / "keras1.2.tar.xz", tmp_path)
    with np.load(tmp_path / "truth.npz") as truth:
        trace = recorded(tmp_path / "full.h5", tmp_path, inputs=truth["input"])
        assert_outputs(trace, truth["output"])
    assert_all_linked(trace, tmp_path / "full.h5")


@pytest.mark.parametrize("name", ["conv1d", "conv2d_first", "transposed", "transposed_first"])
def test_theanos_convolutions(tmp_path, name):
    shutil.unpack_archive(VERSIONS / "keras1.2-convolutions.tar.xz", tmp_path)
    with np.load(tmp_path / f"{name}.npz") as truth:
        x, y = (np.moveaxis(truth[side], -1, 1 if "first" in name else -1) for side in ("input", "output"))
    assert_outputs(recorded(tmp_path / f"{name}.h5", tmp_path, inputs=x), y)


def test_keras_2_keeps_its_own_meaning(tmp_path, rng):
    layers, old = tf_keras.layers, {"recurrent_activation": "hard_sigmoid", "return_sequences": True}
    model = tf_keras.Sequential([
        layers.Masking(input_shape=(None, 3)),
        layers.TimeDistributed(layers.Dense(4, "hard_sigmoid")),
        layers.Bidirectional(layers.GRU(2, reset_after=False, **old)),
        layers.GlobalAveragePooling1D(),
    ])  # fmt: skip
    randomise(model, rng)
    model.save(tmp_path / "m.h5")
    x = rng.normal(size=(2, 5, 3)).astype("float32")
    x[1, 3:] = 0
    with tf2torch.read(tmp_path / "m.h5") as checkpoint:
        rebuilt = open_layer_graph(dispatch.layer_graph(checkpoint))
        program = rebuilt.build(rebuilt.inputs)
        [y] = evaluate(program, dict.fromkeys(program.inputs.values(), x), list(program.outputs.values()))
    np.testing.assert_allclose(y, model(x), atol=1e-5)


def test_a_file_that_keras_3_no_longer_builds(shared, tmp_path):
    source = shared / "zoo/models/sleepecg_wrn_gru"
    assert_all_linked(recorded(source, tmp_path, input_shape=(1, 3, 36)), source)
