"""The op graph loses nothing: a GraphDef rebuilt from it, even after a trip through a trace, computes the same."""

import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import tf2torch
from tests import zoo
from tests.frontends.recorded import inputs_of, recorded
from tests.support import randomise, relative_error
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.frontends.tensorflow.session import evaluate
from tf2torch.frontends.trace import Trace
from tf2torch.graph import tensor_name
from tf2torch.importers.dispatch import op_graph


@pytest.mark.parametrize("model", zoo.parameters(*zoo.GRAPHS))
def test_a_rebuilt_graph_gives_the_zoos_outputs(model):
    given, expected = model.example()
    with tf2torch.read(model.path) as checkpoint:
        graph = op_graph(checkpoint, RecordingOptions(outputs=model.output_tensors))
        feeds = {graph.inputs.get(name, tensor_name(name)): values for name, values in given.items()}
        feeds = {t: v for t, v in feeds.items() if t in graph.inputs.values() or v.ndim}  # flags are settled
        results = evaluate(
            graph, feeds, [graph.outputs[name] for name in model.output_tensors or sorted(graph.outputs)]
        )
    for actual, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f":
            assert relative_error(actual, wanted) < 1e-5
        else:
            np.testing.assert_array_equal(np.asarray(actual).astype(wanted.dtype), wanted)


class Awkward(tf.Module):
    """Each line is something that a list of ops on the data path cannot tell from its neighbours."""

    def __init__(self, rng):
        self.w = tf.Variable(rng.normal(size=(20, 20)).astype("float32"))
        self.offsets, self.table = (rng.normal(size=shape).astype("float32") for shape in (20, (20, 20)))

    @tf.function(input_signature=[tf.TensorSpec((None, 20))])
    def __call__(self, x):
        x = 1 - x @ tf.tanh(tf.transpose(self.w))
        x = (x + self.offsets) @ self.table
        x = tf.cast(tf.cast(x, tf.float16), tf.float32) + tf.cast(tf.cast(x, tf.int32), tf.float32)
        x = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x), lambda: tf.cos(x))
        return tf.reshape(x, [tf.shape(x)[0], 2, 10])


def rerun(trace, source):
    """Run the graph that the trace holds, with the source's weights."""
    with tf2torch.read(source) as checkpoint:
        for node in trace.graph.every_node():
            if node.weight:
                node.value = checkpoint.tensors[node.weight.path]
        feeds = dict(zip(trace.graph.inputs.values(), inputs_of(trace), strict=True))
        return evaluate(trace.graph, feeds, list(trace.graph.outputs.values()))


def test_a_trace_holds_operands_constants_and_branches(tmp_path, rng):
    model = Awkward(rng)
    tf.saved_model.save(model, str(tmp_path / "model"))
    trace = recorded(tmp_path / "model", tmp_path)
    assert relative_error(rerun(trace, tmp_path / "model")[0], model(*inputs_of(trace))) < 1e-5
    assert trace.graph.type_of(*trace.graph.outputs.values()) == ("float32", (None, 2, 10))


def test_a_trace_holds_the_body_of_a_loop(keras, tmp_path, rng):
    model = keras.Sequential([keras.Input((5, 3)), keras.layers.LSTM(4, activation="softsign", go_backwards=True)])
    randomise(model, rng).save(tmp_path / "model.keras")
    trace = recorded(tmp_path / "model.keras", tmp_path)
    assert relative_error(rerun(trace, tmp_path / "model.keras")[0], model(*inputs_of(trace))) < 1e-5


def test_a_trace_whose_graph_is_damaged_is_refused(tmp_path, rng):
    tf.saved_model.save(Awkward(rng), str(tmp_path / "model"))
    with zipfile.ZipFile(recorded(tmp_path / "model", tmp_path).path) as archive:
        document = json.loads(archive.read("trace.json"))
    del document["graph"]["nodes"][3]
    with zipfile.ZipFile(tmp_path / "damaged.trace", "w") as archive:
        archive.writestr("trace.json", json.dumps(document))
    with pytest.raises(tf2torch.SourceError, match="cut off or corrupt"):
        Trace(tmp_path / "damaged.trace")
