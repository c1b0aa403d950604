"""Files that today's TensorFlow cannot run as they are."""

import base64
import io
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU
from tf_keras.src.layers.rnn.cudnn_lstm import CuDNNLSTM
from torch import nn

import tf2torch
from tests.frontends.recorded import assert_all_linked, assert_outputs, inputs_of, recorded
from tests.support import randomise, relative_error, write_mapping
from tf2torch import Tf2TorchError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
layers = tf_keras.layers


def recurrent(layer):
    both = layers.Bidirectional(layer(4, return_sequences=True), name="both")
    return tf_keras.Sequential([tf_keras.Input((6, 3)), both, layer(5, name="last")])


class Port(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.a, self.b = module(3, 4, batch_first=True, bidirectional=True), module(8, 5, batch_first=True)

    def forward(self, x):
        return self.b(self.a(x)[0])[0][:, -1]


@pytest.mark.parametrize(("kind", "cudnn"), [("LSTM", CuDNNLSTM), ("GRU", CuDNNGRU)])
def test_cudnn_layers_give_what_keras_converts_them_to(tmp_path, rng, kind, cudnn):
    model, plain, port = recurrent(cudnn), recurrent(getattr(layers, kind)), Port(getattr(nn, kind))
    randomise(model, rng)
    model.save(tmp_path / "full.h5")
    model.save_weights(weights := tmp_path / "weights.h5")
    plain.load_weights(weights)
    x = rng.normal(size=(2, 6, 3)).astype("float32")

    def assert_ported(source, mapping):
        fresh = Port(getattr(nn, kind))
        tf2torch.load_into(fresh, source, mapping)
        assert relative_error(fresh(torch.from_numpy(x)).detach(), plain(x)) < 1e-5

    rules = f"rules: [{{from: both, to: a, layer: {kind.lower()}}}, {{from: last, to: b, layer: {kind.lower()}}}]"
    assert_ported(weights, write_mapping(tmp_path, rules))
    assert tf2torch.infer_mapping(weights, port, tmp_path / "by_name.yaml").complete
    assert_ported(weights, tmp_path / "by_name.yaml")
    for source, options in ((tmp_path / "full.h5", {}), (weights, {"tf_model": recurrent(getattr(layers, kind))})):
        trace = recorded(source, tmp_path, inputs=x, **options)
        assert_outputs(trace, plain(x))
        assert_all_linked(trace, source)
        result = tf2torch.infer_mapping(source, port, tmp_path / "inferred.yaml", trace=trace.path, force=True)
        assert result and result.report, str(result)
        assert_ported(source, tmp_path / "inferred.yaml")


def test_an_archive_that_keras_no_longer_reads_is_filled_by_path(tmp_path, rng):
    shared, given = layers.Dense(4, name="shared"), tf_keras.Input((3, 4))
    inner = tf_keras.Sequential([tf_keras.Input((3, 4)), layers.Dense(4), layers.BatchNormalization(trainable=False)])
    x = layers.MultiHeadAttention(2, 2)(inner(shared(given)), shared(given))
    x = layers.TimeDistributed(layers.Dense(4))(layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))(x))
    model = tf_keras.Model(given, layers.RNN([layers.GRUCell(4), layers.GRUCell(4)])(x))
    randomise(model, rng)
    model.save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        with h5py.File(stored := io.BytesIO(new.read("model.weights.h5")), "r+") as file:
            file.move("layers", "_layer_checkpoint_dependencies")  # as TensorFlow 2.14 calls it
        old.writestr("model.weights.h5", stored.getvalue())
        for name in ("config.json", "metadata.json"):
            old.writestr(name, new.read(name))
    trace = recorded(tmp_path / "old.keras", tmp_path)
    assert_outputs(trace, model(*inputs_of(trace)))
    assert_all_linked(trace, tmp_path / "old.keras")


def test_another_pythons_lambda_is_named(tmp_path):
    path = tmp_path / "m.h5"
    tf_keras.Sequential([tf_keras.Input((4,)), layers.Dense(3), layers.Lambda(lambda x: -x, name="flip")]).save(path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][2]["config"]["function"] = [base64.b64encode(b"\xe3\x01").decode(), None, None]
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(
        Tf2TorchError, match="Lambda layer flip is stored as bytecode, which only the version of Python"
    ):
        recorded(path, tmp_path, allow_code=True)


def test_a_checkpoint_whose_prefix_is_a_folder_runs_its_meta_graph(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        given = v1.placeholder(tf.float32, (None, 4))
        output = tf.nn.relu(given @ v1.get_variable("kernel", (4, 3)))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, f"{tmp_path}/")
        x = np.ones((2, 4), "float32")
        expected = session.run(output, {given: x})
    assert_outputs(recorded(tmp_path, tmp_path, inputs=x), expected)


def test_a_damaged_input_file_is_an_error_of_ours(tmp_path, rng):
    from tf2torch.frontends.tensorflow.inputs import read_inputs

    np.savez_compressed(path := tmp_path / "x.npz", rng.random((2, 8, 8, 3)))
    intact = path.read_bytes()
    for start in range(60, 400, 10):
        path.write_bytes(intact[:start] + b"\xff" * 20 + intact[start + 20 :])
        with pytest.raises(Tf2TorchError, match="damaged"):
            read_inputs(path)


@pytest.mark.parametrize(
    ("version", "name"),
    [("keras2.2", "json"), ("tf1.15", "full.h5"), ("tf2.12", "model.keras"), ("tf2.13", "model.keras"),
     ("keras3.0", "model.keras"), ("keras3.3", "full.h5"), ("keras3.5", "json")],
)  # fmt: skip
def test_old_versions_give_their_stored_outputs(tmp_path, version, name):
    shutil.unpack_archive(Path(__file__).parents[1] / "versions" / f"{version}.tar.xz", tmp_path)
    with np.load(tmp_path / "truth.npz") as truth:
        trace = recorded(tmp_path / name, tmp_path, inputs=truth["input"])
        assert_outputs(trace, truth["output"])
    assert_all_linked(trace, tmp_path / name)
