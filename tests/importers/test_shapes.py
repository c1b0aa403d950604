"""An op graph has the sizes that TensorFlow knew when it built the graph, and none that may be wrong."""

import pytest
import tensorflow as tf

import tf2torch
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.importers.dispatch import op_graph

v1 = tf.compat.v1


def shape_of_result(build, folder, add_shapes=False, frames=True, edit=None):
    with tf.Graph().as_default() as graph:
        if frames:
            v1.disable_control_flow_v2()
        try:
            tf.identity(build(v1.placeholder("float32", (None, 6, 4), name="x")), name="y")
        finally:
            v1.enable_control_flow_v2()
    stored = graph.as_graph_def(add_shapes=add_shapes)
    if edit:
        edit(stored)
    (folder / "model.pb").write_bytes(stored.SerializeToString())
    with tf2torch.read(folder / "model.pb") as checkpoint:
        program = op_graph(checkpoint, RecordingOptions(outputs=["y"]))
    return program.type_of(program.outputs["y"]).shape


def test_sizes_pass_through_a_tensordot_and_what_follows(tmp_path):
    def build(x):
        y = tf.tensordot(x, tf.ones((4, 5)), 1)
        return tf.einsum("abc,adc->abd", tf.concat([y, y], 1), y[:, 1:])

    assert shape_of_result(build, tmp_path) == (None, 12, 5)


@pytest.mark.parametrize("frames", [True, False])
def test_a_loop_keeps_the_length_of_its_sequence(frames, tmp_path):
    def build(x):
        return tf.scan(lambda total, step: total + step, tf.transpose(x, [1, 0, 2]))

    assert shape_of_result(build, tmp_path, frames=frames) == (6, None, 4)


def test_a_loop_variable_that_grows_has_no_fixed_size(tmp_path):
    def build(x):
        def step(at, grown, copied):
            return at + 1, tf.concat([grown, x], 1), grown

        shapes = (tf.TensorShape(()), *[tf.TensorShape((None, None, 4))] * 2)
        return tf.while_loop(lambda at, *_: at < 3, step, (0, x, x), shapes)[2]

    shape = shape_of_result(build, tmp_path)
    assert shape is None or shape[1] is None


def stated_by_hand(x):
    kept = tf.gather(x, tf.where(tf.ones_like(x[0, :, 0]) > 0)[:, 0], axis=1)
    kept.set_shape((None, 6, 4))
    return kept


def test_recorded_shapes_count_unless_the_input_was_changed(tmp_path):
    def free_the_length(stored):
        stored.node[0].attr["shape"].shape.dim[1].size = -1

    assert shape_of_result(stated_by_hand, tmp_path) == (None, None, 4)
    assert shape_of_result(stated_by_hand, tmp_path, add_shapes=True) == (None, 6, 4)
    assert shape_of_result(stated_by_hand, tmp_path, add_shapes=True, edit=free_the_length) == (None, None, 4)
