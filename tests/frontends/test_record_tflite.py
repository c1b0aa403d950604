"""TFLite files, against TFLite's interpreter and the Keras model that they were made from."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import tf2torch
from tests.frontends.recorded import assert_all_linked, assert_outputs, inputs_of, notes_of, ops_of, recorded
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = (1, 6, 6, 3)
_rng = np.random.default_rng(0)
KERNEL, BIAS, DENSE, LAST = (_rng.normal(0, 0.3, s).astype("float32") for s in ((3, 3, 3, 4), 4, (4, 5), 5))


def before_relu(x):
    return tf.nn.bias_add(tf.nn.conv2d(x, KERNEL, 1, "VALID"), BIAS)


def network(x):
    return tf.nn.bias_add(tf.reduce_mean(tf.nn.relu(before_relu(x)), (1, 2)) @ DENSE, LAST)


class Port(nn.Module):
    def __init__(self, slope=0.0):
        super().__init__()
        self.conv, self.dense, self.slope = nn.Conv2d(3, 4, 3), nn.Linear(4, 5), slope

    def forward(self, x):
        return self.dense(torch.nn.functional.leaky_relu(self.conv(x), self.slope).mean((2, 3)))


@pytest.fixture(scope="module", params=["float", "int8"])
def source(request, tmp_path_factory):
    function = tf.function(network).get_concrete_function(tf.TensorSpec(SHAPE, name="x"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    if request.param == "int8":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x] for x in _rng.normal(size=(20, *SHAPE)).astype("float32"))
        converter.inference_input_type = converter.inference_output_type = tf.int8
    path = tmp_path_factory.mktemp("tflite") / f"{request.param}.tflite"
    path.write_bytes(converter.convert())
    return path


def test_outputs_are_the_interpreters(source, tmp_path, rng):
    interpreter = tf.lite.Interpreter(str(source))
    interpreter.allocate_tensors()
    [given], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    x = (rng.normal(size=SHAPE) * (30 if source.stem == "int8" else 1)).astype(given["dtype"])
    interpreter.set_tensor(given["index"], x)
    interpreter.invoke()
    scale, zero_point = result["quantization"]
    trace = recorded(source, tmp_path, inputs=x)
    assert_outputs(trace, (scale or 1) * (interpreter.get_tensor(result["index"]).astype(float) - zero_point))
    assert_all_linked(trace, source)
    assert ("quantised" in notes_of(trace)) == (source.stem == "int8")
    [convolution] = ops_of(trace, "Conv2D")
    error = relative_error(trace.read(convolution.outputs[0]), before_relu(*inputs_of(trace)))
    assert error < (0.02 if source.stem == "int8" else 1e-6)  # the stored kernel is still rounded


def test_a_right_port_passes_and_a_slightly_wrong_one_fails(source, tmp_path):
    result = tf2torch.infer_mapping(source, Port(), mapping := tmp_path / "m.yaml")
    assert result and result.report, str(result)
    assert not tf2torch.verify(source, mapping, Port(slope=0.002))


def test_state_is_kept_until_a_reset(shared):
    from tf2torch.importers.tflite_runner import open_tflite

    with tf2torch.read(shared / "zoo/models/lyra_encoder") as checkpoint:
        program = open_tflite(checkpoint, None).build([])
    feeds = dict.fromkeys(program.inputs.values(), np.random.default_rng(0).uniform(-1, 1, (1, 320)).astype("float32"))

    def call():
        seen = {}
        program.runner.run(feeds, seen.__setitem__)
        return seen[program.outputs["output_0"]]

    first, second = call(), call()
    program.runner.reset()
    assert program.runner.is_stateful and (call() == first).all() and (first != second).any()
