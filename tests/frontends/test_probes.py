import numpy as np
import pytest
import tensorflow as tf

import tf2torch
from tests.frontends.recorded import recorded
from tf2torch import Tf2TorchError
from tf2torch.api.arguments import recorded as live_trace
from tf2torch.common.recording_options import RecordingOptions


@pytest.fixture
def keras():
    import keras

    return keras


def randomised(model):
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    return model


def saved_stack(keras, folder, shape, *layers, **options):
    model = randomised(keras.Sequential([keras.Input(shape, **options), *layers]))
    model.save(folder / "m.keras")
    return model, folder / "m.keras"


def saved_function(folder, function, *shapes, dtype="float32"):
    module = tf.Module()
    module.unused = tf.Variable(1.0)
    module.call = tf.function(function, input_signature=[tf.TensorSpec(shape, dtype) for shape in shapes])
    tf.saved_model.save(module, str(folder / "saved"), signatures=module.call)
    return folder / "saved"


def only(values):
    (array,) = values.values()
    return array


def fed(trace, only_warns=False):
    return [only(call.inputs) for probe in trace.probes if probe.only_warns == only_warns for call in probe.calls]


def missed(trace):
    return [side for choice in trace.coverage for side in choice.missed]


def assert_probes_are_true(trace, model):
    for probe in trace.probes:
        (call,) = probe.calls
        np.testing.assert_allclose(only(call.outputs), model(only(call.inputs)), rtol=1e-3, atol=1e-4)


def test_free_axes_get_odd_even_and_unequal_sizes(keras, tmp_path):
    model, source = saved_stack(keras, tmp_path, (None, None, 3), keras.layers.Conv2D(2, 3, 2, "same"))
    trace = recorded(source, tmp_path)
    shapes = {values.shape for values in fed(trace)}
    assert {(height % 2, width % 2) for _, height, width, _ in shapes} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert {shape[0] for shape in shapes} == {1, 2, 3, 65}
    assert_probes_are_true(trace, model)
    last = trace.in_full(trace.probes[-3])
    assert last.shapes[last.ops[0].outputs[0]] == (2, 20, 19, 2)
    assert {values.shape for values in fed(recorded(source, tmp_path, input_shape=(1, 8, 8, 3)))} == {(1, 8, 8, 3)}


def test_other_sizes_are_true_where_a_free_axis_changes_the_traced_model(keras, tmp_path):
    layers = keras.layers.TimeDistributed(keras.layers.Dense(2)), keras.layers.GlobalAveragePooling1D()
    model, source = saved_stack(keras, tmp_path, (None, 3), *layers)
    trace = recorded(source, tmp_path)
    assert len({values.shape for values in fed(trace)}) > 3
    assert_probes_are_true(trace, model)


def test_a_rejected_size_gives_way_to_one_that_works(tmp_path):
    source = saved_function(tmp_path, lambda x: tf.nn.space_to_depth(x, 16), (None, None, None, 1))
    assert {values.shape[1:3] for values in fed(recorded(source, tmp_path))} == {(32, 32), (48, 32)}


def test_masked_steps_count_at_the_end_and_warn_elsewhere(keras, tmp_path):
    _, source = saved_stack(keras, tmp_path, (8, 3), keras.layers.Masking(-1.0), keras.layers.LSTM(2), batch_size=2)
    trace = recorded(source, tmp_path)
    counted, warned = ([(values != -1).any(-1) for values in fed(trace, warns)] for warns in (False, True))
    assert [2, 6] in [kept.sum(1).tolist() for kept in counted]
    assert all((np.diff(kept.astype(int)) <= 0).all() and kept[:, 0].all() for kept in counted)
    assert [(kept[0, 0], kept[0, -1], kept[0, 2]) for kept in warned] == [(False, True, False), (True, False, True)]
    assert any(((values != -1) & (abs(values + 1) < 0.01)).all(-1).any() for values in fed(trace))
    assert not missed(trace)


def test_ids_span_their_table_and_are_padded_with_the_model_s_own_id(tmp_path):
    def lookup(ids):
        return tf.gather(np.arange(500, dtype="float32"), ids) * tf.cast(ids != 1, tf.float32)

    ids = np.concatenate(fed(recorded(saved_function(tmp_path, lookup, (2, 6), dtype="int32"), tmp_path)))
    assert (ids.min(), ids.max()) == (0, 499)
    assert (ids == 1).any() and (np.diff((ids == 1).astype(int)) >= 0).all()


def test_bucket_edges_are_hit_exactly_and_from_below(tmp_path):
    edges = [18.5, 40.25, 41.0, 900.0]
    source = saved_function(tmp_path, lambda x: tf.raw_ops.Bucketize(input=x, boundaries=edges), (None, 1))
    trace = recorded(source, tmp_path)
    values = np.concatenate(fed(trace))
    assert all((values == edge).any() and ((values < edge) & (values > edge * 0.99)).any() for edge in edges)
    assert [len(choice.taken) for choice in trace.coverage] == [5]


def test_a_narrow_window_behind_scaling_is_reached(tmp_path):
    def window(x):
        z = (x - [5e4, 3.0]) / [1e4, 0.5]
        return tf.cast((z > 50.0) & (z < 50.5), tf.float32) + z

    trace = recorded(saved_function(tmp_path, window, (None, 2)), tmp_path)
    scaled = [(values - [5e4, 3.0]) / [1e4, 0.5] for values in fed(trace)]
    assert np.abs(scaled[0]).max() < 4
    assert any(((z > 50) & (z < 50.5)).any(0).all() for z in scaled)


def test_a_clip_deep_inside_a_loop_is_taken_and_one_out_of_reach_is_reported(tmp_path):
    def steps(x):
        def step(state, row):
            return tf.minimum(0.5 * state + row @ tf.ones((3, 3)), 500.0)

        return tf.scan(step, x, tf.zeros((2, 3))), tf.minimum(2 * tf.tanh(x), 3.0), tf.nn.relu6(tf.sigmoid(x))

    trace = recorded(saved_function(tmp_path, steps, (4, 2, 3)), tmp_path)
    assert {choice.description: choice.missed for choice in trace.coverage} == {
        "the limit 500": [],
        "the limit 3": ["above 3"],
    }
    assert any((probe.calls[0].outputs["output_0"] == 500).any() for probe in trace.probes)


def test_the_first_batch_norm_tells_the_scale_of_the_input(keras, tmp_path):
    norm = keras.layers.BatchNormalization()
    model, source = saved_stack(keras, tmp_path, (16, 16, 3), keras.layers.Conv2D(8, 3), norm, batch_size=2)
    seen = model.layers[0](np.random.default_rng(0).normal(120, 60, (8, 16, 16, 3))).numpy()
    norm.moving_mean.assign(seen.mean((0, 1, 2)))
    norm.moving_variance.assign(seen.var((0, 1, 2)))
    model.save(source)
    first = fed(recorded(source, tmp_path))[0]
    assert (first.mean(), first.std()) == pytest.approx((120, 60), rel=0.2)


@pytest.mark.parametrize("exported", [False, True])
def test_a_stateful_model_is_called_in_a_row_and_each_probe_starts_afresh(keras, tmp_path, exported):
    layer = keras.layers.GRU(2, stateful=True)
    model, source = saved_stack(keras, tmp_path, (3, 2), layer, batch_size=2)
    if exported:
        model.export(source := tmp_path / "saved", verbose=False)
    trace = recorded(source, tmp_path)
    assert len(trace.probes[0].calls) == 3 and len(trace.probes) > 1
    for probe in trace.probes[:2]:
        layer.reset_state()
        for call in probe.calls:
            np.testing.assert_allclose(only(call.outputs), model(only(call.inputs)), atol=1e-5)


def test_nan_never_gets_into_a_trace(tmp_path):
    source = saved_function(tmp_path, lambda x: tf.math.log(x), (2, 9))
    trace = recorded(source, tmp_path)
    assert all(values.min() > 0 for values in fed(trace))
    with pytest.raises(Tf2TorchError, match="holds NaN"):
        recorded(source, tmp_path, inputs=-np.ones((2, 9)))
    with pytest.raises(Tf2TorchError, match="holds NaN"):
        recorded(saved_function(tmp_path, lambda x: tf.sqrt(-1 - x * x), (2, 9)), tmp_path)


def test_a_probe_that_rounding_would_decide_is_dropped(tmp_path):
    trace = recorded(saved_function(tmp_path, lambda x: tf.sin(x * x), (2, 50)), tmp_path)
    assert 1 < max(np.abs(values).max() for values in fed(trace)) < 10


def test_a_given_input_comes_first_and_keeps_its_size(tmp_path):
    given = np.linspace(0, 1, 10, dtype="float32").reshape(5, 2)
    source = saved_function(tmp_path, lambda x: tf.minimum(x, 40.0), (None, 2))
    trace = recorded(source, tmp_path, inputs=given)
    np.testing.assert_array_equal(fed(trace)[0], given)
    assert {values.shape for values in fed(trace)} == {(5, 2)}
    assert trace.coverage and not missed(trace)


def test_a_large_model_s_probe_is_recorded_again_when_asked_for(tmp_path):
    source = saved_function(tmp_path, lambda x: tf.tanh(tf.tile(x, (1, 1 << 20)))[:, :2], (1, 2))
    with tf2torch.read(source) as checkpoint, live_trace(checkpoint, None, RecordingOptions()) as trace:
        probe = trace.probes[1]
        full = trace.in_full(probe)
        assert full.path != trace.path
        np.testing.assert_allclose(full.read(full.ops[1].outputs[0])[:, :2], np.tanh(only(probe.calls[0].inputs)), 1e-5)
