import subprocess
import sys

import numpy as np
import pytest

from tests.frontends.recorded import assert_all_linked, assert_outputs, inputs_of, ops_of, recorded
from tests.support import ROOT
from tf2torch import Tf2TorchError


@pytest.mark.parametrize(
    "name",
    ["keras_h5/mini_xception", "graphdef/fsrcnn_x2", "savedmodel_tf2/dtln", "tflite/mnist_lstm", "tfjs/layers_model"],
)
def test_every_weight_of_a_trained_model_is_linked(shared, tmp_path, name):
    trace = recorded(shared / "corpus" / name, tmp_path)
    assert_all_linked(trace, shared / "corpus" / name)
    assert all(np.isfinite(trace.read(value)).all() for value in trace.shapes)


def test_bert_computes_what_tensorflow_loads(shared, tmp_path):
    import tensorflow as tf

    source = shared / "corpus/savedmodel_tf2/detext_bert_hub"
    trace = recorded(source, tmp_path)
    assert list(trace.graph.inputs) == ["input_word_ids", "input_mask", "input_type_ids"]
    model = tf.saved_model.load(str(source))
    assert_outputs(trace, *model(inputs_of(trace), False, None))
    assert len(trace.weights) == len(model.trainable_variables)


def test_centernet_from_its_archive(shared, tmp_path):
    trace = recorded(shared / "centernet/garden_saved_model.tar.gz", tmp_path)
    assert len(trace.weights) == 824
    assert len(ops_of(trace, "Conv2D")) == 172


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torch/crepe_tiny", "torch weights"),
        ("keras_h5/keras1_mnist_weights", "weights only"),
        ("graphdef/rust_unfrozen", "without the values"),
    ],
)
def test_what_cannot_run_says_what_to_pass(shared, tmp_path, name, message):
    with pytest.raises(Tf2TorchError, match=message):
        recorded(shared / "corpus" / name, tmp_path)


def test_tensorflow_starts_quietly(shared, tmp_path):
    command = [sys.executable, "-m", "tf2torch", "record", shared / "corpus/savedmodel_tf2/half_plus_two", "-o"]
    result = subprocess.run([*command, tmp_path / "t"], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Recorded")
    assert "absl" not in result.stderr and "tensorflow" not in result.stderr.lower()
