import numpy as np
import pytest
import tensorflow as tf

from tests.frontends.recorded import assert_all_linked, assert_outputs, inputs_of, notes_of, ops_of, recorded
from tests.support import save_objects
from tf2torch import Tf2TorchError

v1 = tf.compat.v1


class Embedder(tf.Module):
    def __init__(self, rng):
        shapes = {"words": (11, 4), "positions": (20, 4), "fused": (4, 8)}
        for name, shape in shapes.items():
            setattr(self, name, tf.Variable(rng.normal(size=shape).astype("float32")))

    @tf.function
    def __call__(self, ids, training=False):
        x = tf.gather(self.words, ids) + self.positions[: tf.shape(ids)[1]]
        return (tf.nn.dropout(x, 0.5) if training else x) @ self.fused[:, :4]


def export(folder, function):
    module = tf.Module()
    module.scale = tf.Variable([2.0, 3.0])
    module.serve = tf.function(lambda x: function(x * module.scale), input_signature=[tf.TensorSpec((None, 2))])
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return folder


def test_a_saved_model_without_signatures(rng, tmp_path):
    module = Embedder(rng)
    for training in (True, False):
        module.__call__.get_concrete_function(tf.TensorSpec((None, None), tf.int32), training=training)
    tf.saved_model.save(module, str(tmp_path / "m"), signatures={})
    trace = recorded(tmp_path / "m", tmp_path)
    assert_outputs(trace, module(inputs_of(trace)[0]))
    assert [(op.kind, len(op.inputs), op.weights) for op in trace.ops] == [
        ("ResourceGather", 1, ["words"]),
        ("StridedSlice", 0, ["positions"]),
        ("AddV2", 2, []),
        ("BatchMatMulV2", 1, ["fused"]),
    ]


def test_a_live_module_and_a_checkpoint_with_two_of_them(rng, tmp_path):
    student, teacher, ids = Embedder(rng), Embedder(rng), np.array([[1, 2, 3]])
    source = save_objects(tmp_path / "c", student=student, teacher=teacher)
    trace = recorded(source, tmp_path, tf_model=teacher, inputs={"ids": ids})
    assert_outputs(trace, teacher(ids))
    assert all(path.startswith("teacher/") for path in trace.weights)
    with pytest.raises(Tf2TorchError, match=r"several objects.*student, teacher"):
        recorded(source, tmp_path, tf_model=Embedder(rng), inputs=ids)


def test_a_training_graph(rng, tmp_path):
    def weight(name, *shape, **options):
        return v1.get_variable(name, shape, initializer=v1.random_normal_initializer(seed=len(name)), **options)

    with tf.Graph().as_default(), v1.Session() as session:
        batch = (np.zeros((2, 3, 4), "float32"), np.zeros((2, 4), "float32"))
        x, labels = v1.data.make_one_shot_iterator(v1.data.Dataset.from_tensors(batch)).get_next()
        training, keep = v1.placeholder(tf.bool, (), "training"), v1.placeholder(tf.float32, (), "keep_prob")
        kernel = tf.convert_to_tensor(weight("kernel", 4, 4, partitioner=v1.fixed_size_partitioner(3)))
        step, mean = weight("step", 4, 4, use_resource=False), weight("moving_mean", 4, trainable=False)
        v1.disable_control_flow_v2()
        try:
            h = tf.scan(lambda state, now: tf.tanh(state @ step + now), tf.transpose(x @ kernel, [1, 0, 2]))[-1]
            h -= tf.cond(training, lambda: tf.reduce_mean(h, 0), lambda: tf.identity(mean))
            h = tf.cond(tf.reduce_sum(tf.square(h)) > 0, lambda: tf.nn.elu(h), lambda: tf.nn.relu(h))
            logits = tf.multiply(h, keep, name="logits")
            v1.train.AdamOptimizer().minimize(tf.reduce_mean(tf.square(logits - labels)))
        finally:
            v1.enable_control_flow_v2()
        session.run(v1.global_variables_initializer())
        source = v1.train.Saver().save(session, str(tmp_path / "model"))
        trace = recorded(source, tmp_path)
        assert list(trace.graph.outputs) == ["logits"]
        assert_outputs(trace, session.run(logits, {x: inputs_of(trace)[0], training: False, keep: 1}))
    assert_all_linked(trace, source)
    assert [op.weights for op in ops_of(trace, "While", "Sub")] == [["step"], ["moving_mean"]]
    assert [op.kind for op in ops_of(trace, "Elu", "Relu", "Mean", "Switch", "Merge", "Identity", "Tanh")] == ["Elu"]
    assert list(recorded(source, tmp_path, outputs=["matmul:0"]).weights) == ["kernel"]
    with pytest.raises(Tf2TorchError, match=r"no tensor logit\. Nearest: logits"):
        recorded(source, tmp_path, outputs="logit")


def test_a_frozen_graph_with_training_baked_in(rng, tmp_path):
    with tf.Graph().as_default() as graph:
        gamma, beta = (tf.constant(rng.normal(size=3), tf.float32, name=name) for name in ("gamma", "beta"))
        y = v1.nn.fused_batch_norm(v1.placeholder(tf.float32, (None, 4, 4, 3), "x"), gamma, beta)[0]
        tf.nn.dropout(y, 0.5)
    (tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    trace = recorded(tmp_path / "m.pb", tmp_path)
    assert trace.ops[0].weights == ["gamma", "beta"]
    assert "training mode" in notes_of(trace) and "random numbers" in notes_of(trace)
    graph_def = graph.as_graph_def()
    next(node for node in graph_def.node if node.op.startswith("FusedBatchNorm")).op = "MyNorm"
    (tmp_path / "m.pb").write_bytes(graph_def.SerializeToString())
    with pytest.raises(Tf2TorchError, match=r"custom op MyNorm.*`tf_model"):
        recorded(tmp_path / "m.pb", tmp_path)


def test_a_file_op_inside_a_branch_runs_only_when_allowed(tmp_path):
    marker = tmp_path / "written"

    def logged(x):
        tf.io.write_file(str(marker), "ran")
        return x

    source = export(tmp_path / "m", lambda x: tf.cond(tf.reduce_sum(x * x) > 0, lambda: logged(x), lambda: -x))
    with pytest.raises(Tf2TorchError, match=r"WriteFile.*`allow_code"):
        recorded(source, tmp_path)
    assert not marker.exists()
    assert ops_of(recorded(source, tmp_path, allow_code=True), "If")
    assert marker.exists()


def test_given_inputs_are_checked(tmp_path):
    source = export(tmp_path / "m", tf.nn.relu)
    np.savez(tmp_path / "in.npz", x=[[1.0, -1.0]])
    assert_outputs(recorded(source, tmp_path, inputs=tmp_path / "in.npz"), [[2, 0]])
    for options, message in [
        ({"inputs": np.ones(2)}, r"x must be \(\?, 2\), not \(2\)\. Add the batch axis"),
        ({"inputs": [np.ones((1, 2))] * 2}, "Got 2 arrays, but the model takes 1 input"),
        ({"inputs": {"a": [[1, 2]], "b": [[1, 2]]}}, "named a, b, but the model takes x"),
        ({"inputs": tmp_path / "absent.npy"}, "Cannot read the input"),
        ({"input_shape": (1, 3)}, "must be"),
        ({"input_shape": "1,2"}, "not a shape"),
        ({"signature": "serving"}, "no signature `serving`"),
    ]:
        with pytest.raises(Tf2TorchError, match=message):
            recorded(source, tmp_path, **options)
    first, again, other = (inputs_of(recorded(source, tmp_path, seed=seed))[0] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_the_command(cli, tmp_path):
    source = export(tmp_path / "m", tf.nn.relu)
    result = cli("record", source, "-o", "a.trace", "--input-shape", "5,2")
    assert (result.status, result.err) == (0, "")
    assert "2 ops and 1 weight" in result.out and "x (5, 2)" in result.out
    assert "--force" in cli("record", source, "-o", "a.trace").err
    assert "part of the source" in cli("record", source, "-o", source / "saved_model.pb", "--force").err
    (tmp_path / "net_for_record.py").write_text(
        "import tensorflow as tf\n"
        "class Net(tf.Module):\n"
        "    def __init__(self, width): self.scale = tf.Variable(tf.zeros(width))\n"
        "    def __call__(self, x): return x * self.scale\n"
    )
    live = ("--tf-model", "net_for_record.py:Net", "--tf-model-args", '{"width": 2}', "--input-shape", "1,2")
    assert "1 op and 1 weight" in cli("record", source, "-o", "b.trace", *live).out


def test_an_infinite_constant_survives_the_file(tmp_path):
    trace = recorded(export(tmp_path / "m", lambda x: tf.maximum(x, -np.inf)), tmp_path)
    assert ops_of(trace, "Maximum")[0].constants == [[-np.inf]]
