"""The command `port`, as a user meets it."""

import contextlib
import io
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tf2torch
from tests.codegen.support import assert_close, assert_tidy, imported
from tests.random_models import random_design
from tests.support import randomise

WITHOUT = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in sys.argv[1].split():
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
"""


def port_random_model(seed, folder, container="keras"):
    design = random_design(seed)
    source = folder / ("model.keras" if design.is_keras3 else "model.h5")
    if container == "keras":
        design.model.save(source)
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            design.model.export(str(source := folder / "saved"))
    if container == "tflite":
        try:
            converted = tf.lite.TFLiteConverter.from_saved_model(str(source)).convert()
        except Exception:
            raise NotImplementedError("TensorFlow cannot convert this model") from None
        (source := folder / "model.tflite").write_bytes(converted)
    result = tf2torch.port(source, folder / "net")
    assert result and result.report.ok, str(result)
    assert_tidy(folder / "net")


@pytest.mark.parametrize("seed", range(8))
def test_random_models_port_and_verify(seed, tmp_path):
    port_random_model(seed, tmp_path)


@pytest.mark.parametrize(("seed", "container"), [(1013, "saved_model"), (1017, "saved_model"), (1010, "tflite")])
def test_random_models_port_from_their_ops(seed, container, tmp_path):
    port_random_model(seed, tmp_path, container)


@pytest.fixture
def small(rng, tmp_path):
    import keras

    layers = [keras.Input((None, None, 2), name="image"), keras.layers.Conv2D(3, 3, 2, "same")]
    model = randomise(keras.Sequential(layers), rng)
    model.save(tmp_path / "m.keras")
    return model


def test_the_folder_works_without_tensorflow_or_tf2torch(cli, small, rng, tmp_path):
    result = cli("port", "m.keras", "-o", "net", "--name", "Small")
    assert (result.status, result.out.split()[0].rstrip(".")) == (0, "PASSED")
    files = ["mapping.yaml", "model.py", "model.safetensors", "predict.py", "report.html", "tf_layers.py"]
    assert sorted(path.name for path in (tmp_path / "net").iterdir()) == files
    np.save("x.npy", image := rng.normal(size=(2, 5, 8, 2)).astype("float32"))
    run = "from predict import *; np.save('y.npy', *predict(np.load('../x.npy')).values())"
    subprocess.run([sys.executable, "-c", WITHOUT + run, "tensorflow keras tf2torch"], cwd="net", check=True)
    assert_close(np.load("net/y.npy"), small(image))


def test_without_either_framework_the_port_is_marked_as_unverified(small, tmp_path):
    run = "sys.modules.update(tensorflow=None, torch=None); from tf2torch.cli import main; sys.exit(main(sys.argv[2:]))"
    command = [sys.executable, "-c", WITHOUT + run, "keras", "port", "m.keras", "-o", "net"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("UNVERIFIED") and "pip install tensorflow torch" in done.stdout
    assert (tmp_path / "net/model.py").read_text().startswith("# UNVERIFIED")


def test_an_edited_port_is_never_lost(cli, small, tmp_path):
    (tmp_path / "net").mkdir()
    (tmp_path / "net/model.py").write_text("# mine")
    refused = cli("port", "m.keras", "-o", "net")
    assert refused.status == 2 and "--force" in refused.err
    assert cli("port", "m.keras", "-o", "net", "--force").status == 0
    assert (tmp_path / "net/model.py.old").read_text() == "# mine"


@pytest.mark.parametrize("name", ["my net", "x;import os", "Tensor", "None", "LSTM"])
def test_a_bad_class_name_is_refused(cli, name, tmp_path):
    result = cli("port", "m.keras", "-o", "net", "--name", name)
    assert result.status == 2 and "--name" in result.err and not (tmp_path / "net").exists()


CUSTOM = """
import keras

class Gain(keras.layers.Layer):
    def __init__(self, power, **rest):
        super().__init__(**rest)
        self.power = power
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], name="gain")
    def call(self, x):
        return self.gain * x ** self.power
    def get_config(self):
        return {**super().get_config(), "power": self.power}

def build():
    layers = keras.layers
    return keras.Sequential([keras.Input((3,)), layers.Dense(4), Gain(2), layers.Dropout(0.25), layers.Dense(2)])
"""


def test_a_custom_layer_is_left_to_finish_or_traced(cli, rng, tmp_path):
    (tmp_path / "theirs.py").write_text(CUSTOM)
    exec(CUSTOM, names := {})
    randomise(model := names["build"](), rng).save(tmp_path / "m.h5")
    given = rng.normal(size=(2, 3)).astype("float32")
    result = cli("port", "m.h5", "-o", "net")
    assert result.status == 1 and "Gain" in result.out and "--tf-model" in result.out
    with pytest.raises(NotImplementedError, match=r"Gain\.forward"):
        imported(tmp_path / "net").predict(given)
    text = (tmp_path / "net/model.py").read_text()
    finished = text.replace("raise NotImplementedError", "return self.gain * x ** self.settings['power']  # ")
    (tmp_path / "net/model.py").write_text(finished)
    assert_close(*imported(tmp_path / "net").predict(given).values(), model(given))
    assert cli("port", "m.h5", "-o", "traced", "--tf-model", "theirs.py:build").status == 0
    assert "nn.Dropout(0.25)" in imported(tmp_path / "traced").text
    assert_close(*imported(tmp_path / "traced").predict(given).values(), model(given))


def test_all_that_cannot_be_translated_is_listed_at_once(cli, tmp_path):
    module = tf.Module()
    module.scale = tf.Variable([2.0, 3.0])
    module.run = tf.function(lambda x: tf.math.zeta(tf.math.bessel_i0e(x * module.scale) + 2, x))
    tf.saved_model.save(module, tmp_path / "saved", module.run.get_concrete_function(tf.TensorSpec((None, 2))))
    result = cli("port", "saved", "-o", "net")
    assert result.status == 1 and "Zeta" in result.err and "BesselI0e" in result.err
    assert not (tmp_path / "net").exists()


def test_a_quantised_model_becomes_a_float_one_with_its_error_stated(cli, rng, tmp_path):
    import tf_keras

    layers = tf_keras.layers
    model = tf_keras.Sequential([layers.Input((6, 6, 2)), layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(3)])
    converter = tf.lite.TFLiteConverter.from_keras_model(randomise(model, rng))
    samples = rng.normal(size=(50, 1, 6, 6, 2)).astype("float32")
    converter.optimizations, converter.representative_dataset = (
        [tf.lite.Optimize.DEFAULT],
        lambda: ([x] for x in samples),
    )
    (tmp_path / "m.tflite").write_bytes(converter.convert())
    result = cli("port", "m.tflite", "-o", "net")
    assert result.status == 0 and "differ from the quantised model's by" in " ".join(result.out.split())
    assert_close(*imported(tmp_path / "net").predict(samples[0]).values(), model(samples[0]), 0.05)


@pytest.mark.parametrize(
    "name", ["savedmodel_tf2/dtln", "savedmodel_tf2/detext_bert_hub", "tfjs/layers_model", "tflite/mnist_lstm"]
)
def test_models_of_the_corpus(shared, name, tmp_path):
    result = tf2torch.port(shared / "corpus" / name, tmp_path / "net")
    assert result and result.report.ok, str(result)
    assert_tidy(tmp_path / "net")


def test_frozen_layers_and_dropout_survive_the_tracing_of_a_lambda(rng, tmp_path):
    import tf_keras

    layers = tf_keras.layers
    body = [
        layers.Conv2D(3, 3, trainable=False),
        layers.SpatialDropout2D(0.2),
        layers.Dense(2, kernel_regularizer="l2"),
    ]
    model = tf_keras.Sequential([layers.Input((5, 5, 2)), layers.Lambda(lambda x: x / 255), *body])
    randomise(model, rng).save(tmp_path / "m.h5")
    result = tf2torch.port(tmp_path / "m.h5", tmp_path / "net", allow_code=True)
    port = imported(tmp_path / "net")
    assert result and "nn.Dropout2d(0.2)" in port.text and "Regularisers" in " ".join(result.notes)
    assert [weight.requires_grad for weight in port.load().parameters()] == [False, False, True, True]


def test_a_function_without_a_converter_is_ported_from_its_ops(rng, tmp_path):
    import tf_keras

    image = tf_keras.Input((5, 5, 3))
    x = tf.nn.local_response_normalization(tf_keras.layers.Conv2D(6, 3)(image), 2)
    model = tf_keras.Model(image, tf_keras.layers.Dropout(0.25)(x))
    randomise(model, rng).save(tmp_path / "m.h5")
    result = tf2torch.port(tmp_path / "m.h5", tmp_path / "net")
    assert result and result.report, result
    assert "nn.Dropout(0.25)" in (tmp_path / "net/model.py").read_text()


def test_a_sampled_output_is_ported_and_not_compared(rng, tmp_path):
    import keras

    class Sample(keras.layers.Layer):
        def call(self, mean):
            return mean + tf.random.normal(tf.shape(mean))

    mean = keras.layers.Dense(2)(given := keras.Input((3,)))
    randomise(keras.Model(given, [mean, Sample()(mean)]), rng).export(tmp_path / "saved", verbose=False)
    result = tf2torch.port(tmp_path / "saved", tmp_path / "net")
    assert result and len(result.report.outputs) == 1 and "was not compared" in " ".join(result.notes)
    assert "torch.randn" in imported(tmp_path / "net").text


def test_a_masked_encoder_and_decoder_with_odd_names(rng, tmp_path):
    import keras

    layers, inputs = keras.layers, [keras.Input((None,), dtype="int32", name=name) for name in ("class", "target")]
    source, target = (layers.Embedding(9, 4, mask_zero=True)(ids) for ids in inputs)
    both = layers.Bidirectional(layers.GRU(3, return_sequences=True, return_state=True), name='the "encoder"')(source)
    decoded = layers.GRU(3, name="größe")(target, initial_state=both[1])
    randomise(keras.Model(inputs, [*both, decoded], name="My Model"), rng).save(tmp_path / "m.keras")
    result = tf2torch.port(tmp_path / "m.keras", tmp_path / "net")
    assert result and result.report.ok, str(result)
    assert_tidy(tmp_path / "net")


def test_batch_norm_behind_a_training_flag_stays_batch_norm(rng, tmp_path):
    from tf_keras.src.legacy_tf_layers.normalization import batch_normalization

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, flag = v1.placeholder("float32", (None, 4, 4, 2), "x"), v1.placeholder("bool", (), "is_training")
        x = batch_normalization(tf.nn.conv2d(x, v1.get_variable("w", (3, 3, 2, 3)), 1, "SAME"), training=flag)
        scores = tf.identity(tf.reduce_mean(x, [1, 2]) @ v1.get_variable("fc", (3, 2)), "scores")
        v1.train.AdamOptimizer().minimize(tf.reduce_mean((scores - v1.placeholder("float32", (None, 2), "y")) ** 2))
        for variable in v1.global_variables():
            session.run(variable.assign(rng.uniform(0.5, 1.5, variable.shape).astype("float32")))
        v1.train.Saver().save(session, str(tmp_path / "ck"))
    result = tf2torch.port(tmp_path / "ck", tmp_path / "net")
    assert result and "nn.BatchNorm2d" in imported(tmp_path / "net").text, str(result)
