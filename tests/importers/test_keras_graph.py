"""The layer graph of a Keras config, against the models that real Keras built."""

import inspect
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests import zoo
from tests.importers.stock_layers import stock_model
from tf2torch import SourceError, Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.graph import Layer, Operand
from tf2torch.importers import dispatch
from tf2torch.importers.keras import layer_graph
from tf2torch.importers.keras.defaults import REQUIRED, defaults_of
from tf2torch.readers import open_source

pytestmark = pytest.mark.filterwarnings("ignore")
VERSIONS = Path(__file__).parents[1] / "versions"


def saved(model, folder, container):
    rng = np.random.default_rng(0)
    for variable in variables_of(model):
        variable.assign(rng.uniform(0.5, 1.5, tuple(variable.shape)).astype(variable.numpy().dtype))
    path = folder / f"model.{container}"
    if container == "weights.h5":
        model.save_weights(path)
        (folder / "model.json").write_text(model.to_json())
    else:
        model.save(path)
    return open_source(path)


def variables_of(layer):
    return [variable for variable in layer.weights if "float" in str(getattr(variable, "dtype", ""))]


def layers_of(graph):
    return [node for node in graph.nodes.values() if isinstance(node, Layer)]


def type_of(tensor):
    return getattr(tensor.dtype, "name", tensor.dtype), tuple(tensor.shape)


def assert_same_weights(node, layer):
    if node.kind == "Discretization":  # Keras holds its edges as a setting
        assert node.weights["bin_boundaries"].read().tolist() == list(layer.bin_boundaries)
        return
    stored = {tensor.read().tobytes(): name for name, tensor in node.weights.items() if tensor.dtype.kind == "float"}
    live = {variable.numpy().tobytes(): variable.name.partition(":")[0] for variable in variables_of(layer)}
    assert stored.keys() == live.keys(), node.name
    for values, name in stored.items():
        is_unnamed = node.is_custom or node.kind == "STFTSpectrogram"
        assert is_unnamed or live[values].endswith(name.rpartition("/")[2]), (node.name, name)


def check_stock_model(keras, seed, folder, container):
    model = stock_model(keras, seed)
    graph = layer_graph(saved(model, folder, container))
    assert graph.notes == []
    for name, output in zip(graph.outputs.values(), model.outputs, strict=True):
        layer, _, index = output._keras_history
        node = graph.producer(name)
        assert (name, node.is_custom) == (f"{layer.name}:{index}", False)
        assert graph.type_of(name) == type_of(output), (node.kind, node.attrs)
        assert node.attrs.keys() - {"trainable", "dtype"} >= defaults_of(node.kind).keys()
        assert_same_weights(node, layer)
    return graph


def test_stock_layers_have_keras_shapes_and_weights(keras, tmp_path):
    check_stock_model(keras, 0, tmp_path, "keras")


def tangled_model(keras):
    layers = keras.layers
    shared = layers.Dense(4, name="shared")
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    deepest = keras.Sequential(
        [keras.Input((4,)), layers.Dense(4, name="fc"), layers.Dropout(0.1, name="drop")], name="s"
    )
    pair = keras.Model({"z": a, "y": b}, {"q": deepest(a), "p": shared(b)}, name="pair")
    frame = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="fc"), layers.LayerNormalization()], name="frame")
    deepest.trainable = False

    steps, start = keras.Input((None, 4), name="steps"), keras.Input((4,), name="start")
    _, h, c = layers.LSTM(4, return_state=True, name="encoder")(layers.TimeDistributed(frame, name="each")(steps))
    first = pair({"z": h, "y": shared(start)}, training=True)
    second = pair({"z": first["p"], "y": c})
    decoder = layers.Bidirectional(layers.GRU(4, return_sequences=True), merge_mode="sum", name="decoder")
    x = decoder(steps, initial_state=[first["q"], shared(second["p"])])
    x = layers.MultiHeadAttention(2, 3, name="attend")(x, steps, use_causal_mask=True)
    return keras.Model({"tokens": steps, "begin": start}, {"sequence": x, "extra": [second["q"], c]})


@pytest.mark.parametrize("container", ["keras", "h5", "weights.h5"])
def test_nested_and_shared_layers(keras, container, tmp_path):
    model = tangled_model(keras)
    checkpoint = saved(model, tmp_path, container)
    if (keras.__name__, container) == ("tf_keras", "h5"):  # it cannot load this file either
        with pytest.raises(SourceError, match="where nested models share a layer"):
            layer_graph(checkpoint)
        return
    graph = layer_graph(checkpoint)
    assert graph.notes == []
    assert graph.inputs.keys() == {"tokens", "begin"}
    assert {name: graph.type_of(tensor).shape for name, tensor in graph.outputs.items()} == {
        "sequence": (None, None, 4), "extra/0": (None, 4), "extra/1": (None, 4),
    }  # fmt: skip

    def formula(tensor):
        node = graph.producer(tensor)
        index = f"[{tensor[-1]}]" if len(node.types) > 1 else ""
        return f"{node.origin.rpartition('/')[2]}({', '.join(map(formula, node.inputs))}){index}".replace("()", "")

    h, c = "encoder(each(tokens))[1]", "encoder(each(tokens))[2]"
    assert {name: formula(tensor) for name, tensor in graph.outputs.items()} == {
        "sequence": f"attend(decoder(tokens, drop(fc({h})), shared(shared({c}))), tokens)",
        "extra/0": "drop(fc(shared(shared(begin))))",
        "extra/1": c,
    }
    calls = [node for node in layers_of(graph) if node.origin == "shared"]
    assert len(calls) == 4
    assert len({node.weights["kernel"] for node in calls}) == 1
    for name in ("shared", "each", "encoder", "decoder", "attend"):
        assert_same_weights(graph.nodes[name], model.get_layer(name))
    inner = graph.nodes["pair/s/fc"]
    assert_same_weights(inner, model.get_layer("pair").get_layer("s"))
    assert (inner.scope, inner.attrs["trainable"]) == ("pair/s", False)
    assert [node.kwargs for node in layers_of(graph) if node.kind == "Dropout"] == [{"training": True}, {}]
    assert graph.nodes["decoder"].kwargs == {"initial_state": [Operand(1), Operand(2)]}
    assert graph.nodes["attend"].kwargs == {"value": Operand(1), "use_causal_mask": True}
    backward = graph.nodes["decoder"].attrs["backward_layer"]
    assert backward.attrs["go_backwards"]
    assert_same_weights(backward, model.get_layer("decoder").backward_layer)
    kernel = graph.nodes["attend"].weights["key/kernel"].read()
    np.testing.assert_array_equal(kernel, model.get_layer("attend")._key_dense.kernel.numpy())
    wrapped = graph.nodes["each"].attrs["layer"].attrs["graph"]
    assert [node.kind for node in layers_of(wrapped)] == ["Dense", "LayerNormalization"]


def test_ops_have_one_naming_and_keras_shapes(keras, tmp_path):
    import tensorflow as tf

    x = keras.Input((4, 6, 8))
    if keras.__name__ == "keras":
        ops = keras.ops
        results = [
            ops.sum(x, axis=1),
            ops.concatenate([x, x], 2),
            ops.reshape(x, (-1, 24, 8))[:, 0],
            ops.pad(x, [[0, 0]] * 3 + [[1, 2]]),
            *ops.split(x, [1, 3], 2),
            ops.matmul(x, np.ones((8, 3), "float32")),
            ops.einsum("abcd,abed->abce", x, x),
            ops.image.resize(x, (5, 7)),
            ops.moveaxis(x, 1, -1),
            ops.take(x, np.array([0, 1]), 2),
            ops.swapaxes(x, 1, 3),
        ]
    else:
        ops = tf
        results = [
            tf.reduce_sum(x, 1),
            tf.concat([x, x], 2),
            tf.reshape(x, (tf.shape(x)[0], tf.shape(x)[1] * 6, 8)),
            tf.pad(x, [[0, 0]] * 3 + [[1, 2]]),
            *tf.split(x, [1, -1, 2], 2),
            tf.matmul(x, x, transpose_b=True),
            tf.image.resize(x, (5, 7)),
            tf.gather(x, [0, 1], axis=2),
            tf.nn.depth_to_space(x, 2),
            tf.nn.gelu(x),
        ]
    results = [
        1 - x,
        x[:, 1:, ..., None, 0],
        *results,
        ops.transpose(x, (0, 3, 1, 2)),
        ops.squeeze(ops.expand_dims(x, 2), 2),
        ops.stack([x, x], 1),
        *ops.unstack(x, axis=1),
        ops.tile(x, [1, 2, 1, 1]),
        ops.where(x > 0, x, x * 2.0),
        ops.one_hot(ops.cast(x, "int32"), 3),
        ops.argmax(x, -1),
        ops.repeat(x, 2, 1),
        x / np.ones(8, "float32"),
    ]
    model = keras.Model(x, [keras.layers.Dense(1)(x), *results])
    graph = layer_graph(saved(model, tmp_path, "keras" if keras.__name__ == "keras" else "h5"))
    tensors = list(graph.outputs.values())[1:]
    assert [graph.type_of(tensor) for tensor in tensors] == [type_of(result) for result in results]
    subtract, index, total = map(graph.producer, tensors[:3])
    assert (subtract.kind, subtract.kwargs) == ("ops.subtract", {"x1": 1, "x2": Operand(0)})
    assert (index.kind, index.kwargs["key"]) == ("ops.get_item", [slice(None), slice(1, None), ..., None, 0])
    assert (total.kind, total.kwargs["axis"] in (1, [1]), total.kwargs["keepdims"]) == ("ops.sum", True, False)


@pytest.mark.parametrize("container", ["keras", "h5"])
def test_custom_layers_keep_their_settings_and_weights(keras, container, tmp_path):
    class Attention(keras.layers.Layer):
        def build(self, shape):
            self.context = self.add_weight(name="context", shape=(shape[-1], 2))

        def call(self, x):
            return x @ self.context

        def get_config(self):
            return {**super().get_config(), "depth": 2}

    def doubled(x):
        return x * 2

    layers = keras.layers
    stack = [layers.Dense(3, activation=doubled), layers.Lambda(doubled), layers.Dense(4), Attention()]
    graph = layer_graph(saved(keras.Sequential([keras.Input((5,)), *stack]), tmp_path, container))
    nodes = layers_of(graph)
    assert [node.is_custom for node in nodes] == [True, True, False, True]
    assert (nodes[0].attrs["activation"], nodes[-1].attrs["depth"]) == ("doubled", 2)
    assert nodes[-1].types == [("", None)]
    assert_same_weights(nodes[-1], stack[-1])


def test_hard_sigmoid_is_named_for_what_it_computes(keras, tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Activation("hard_sigmoid"), keras.layers.Dense(1)])
    name = layers_of(layer_graph(saved(model, tmp_path, "h5")))[0].attrs["activation"]
    slope = float(model.layers[0](np.ones((1, 1), "float32"))[0, 0]) - 0.5
    assert slope == pytest.approx({"hard_sigmoid": 1 / 6, "legacy_hard_sigmoid": 0.2}[name], abs=1e-6)


def test_defaults_are_those_of_keras3():
    import keras

    for kind, layer_class in inspect.getmembers(keras.layers, inspect.isclass):
        parameters = inspect.signature(layer_class.__init__).parameters
        for name, default in (defaults_of(kind) or {}).items():
            own = parameters[name].default if name in parameters else None
            if isinstance(own, bool | float | str) and default is not REQUIRED:
                assert default == own, (kind, name)


def test_a_tfjs_layers_model(shared):
    embedding, gru = layers_of(layer_graph(open_source(shared / "corpus/tfjs/layers_model")))
    assert (embedding.attrs["mask_zero"], embedding.types[0].shape) == (False, (None, 10, 20))
    assert (gru.attrs["reset_after"], list(gru.weights)) == (False, ["kernel", "recurrent_kernel", "bias"])


def test_a_subclassed_model_has_no_graph(keras, tmp_path):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.fc = keras.layers.Dense(2)

        def call(self, x):
            return self.fc(x)

    model = Net()
    model(np.ones((1, 3), "float32"))
    assert layer_graph(saved(model, tmp_path, "keras")) is None


@pytest.fixture(scope="module")
def keras1_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras1")
    with tarfile.open(VERSIONS / "keras1.2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "full.h5"


def test_keras1_is_translated_without_importing_a_framework(keras1_file):
    nodes = layer_graph(open_source(keras1_file)).nodes
    assert (nodes["conv"].kind, nodes["conv"].attrs["kernel_size"], nodes["merge_1"].kind) == ("Conv2D", [3, 2], "Add")
    assert (nodes["memory"].attrs["recurrent_activation"], len(nodes["memory"].weights)) == ("legacy_hard_sigmoid", 12)
    code = (
        "import sys; from tf2torch.importers.keras import layer_graph; from tf2torch.readers import open_source; "
        "assert layer_graph(open_source(sys.argv[1])); assert not {'tensorflow', 'keras', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, keras1_file], check=True)


def test_input_shapes_replace_the_declared_ones(keras1_file):
    checkpoint = open_source(keras1_file)
    graph = dispatch.layer_graph(checkpoint, RecordingOptions(input_shape=(5, 4, 3, 2)))
    assert graph.nodes["conv"].types[0].shape == (5, 2, 2, 2)
    with pytest.raises(Tf2TorchError, match="image"):
        dispatch.layer_graph(checkpoint, RecordingOptions(input_shape=(5, 9, 3, 2)))


def test_a_config_that_does_not_fit_is_reported(keras1_file):
    with h5py.File(keras1_file) as file:
        text = file.attrs["model_config"]
    checkpoint = open_source(keras1_file)
    checkpoint.architecture = config = json.loads(text)
    layers = {layer["name"]: layer for layer in config["config"]["layers"]}
    layers["head"]["config"]["output_dim"] = 7
    assert layer_graph(checkpoint).notes == ["The stored weights are not those that these layers need: head."]
    layers["fc1"]["inbound_nodes"] = [[["head", 0, 0]]]
    with pytest.raises(SourceError, match="is used before it has an input"):
        layer_graph(checkpoint)


@pytest.mark.parametrize("archive", sorted(VERSIONS.glob("*[0-9].tar.xz")), ids=lambda path: path.name[:-7])
def test_each_version_places_every_weight(archive, tmp_path):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    sources = [path for name in ("full.h5", "model.keras", "json") if (path := tmp_path / name).exists()]
    if archive.name.startswith("tf2") and (tmp_path / "saved_model").exists():
        sources.append(tmp_path / "saved_model")
    assert sources
    for source in sources:
        graph = layer_graph(open_source(source))
        assert graph.notes == []
        assert all(shape for node in graph.nodes.values() for _, shape in node.types)


@pytest.mark.parametrize("model", zoo.parameters(*zoo.KERAS))
def test_zoo_models_have_the_shapes_of_their_examples(model):
    checkpoint = open_source(model.path)
    graph = layer_graph(checkpoint)
    assert graph.notes == []
    owners = {(tensor, node.origin) for node in layers_of(graph) for tensor in node.weights.values()}
    assert len(owners) == sum(tensor.role == "weight" for tensor in checkpoint.tensors.values())
    if model.has_example and not any(node.is_custom for node in layers_of(graph)):
        for tensor, expected in zip(graph.outputs.values(), model.example()[1], strict=True):
            sizes = zip(graph.type_of(tensor).shape, expected.shape, strict=True)
            assert all(size in (None, actual) for size, actual in sizes)
