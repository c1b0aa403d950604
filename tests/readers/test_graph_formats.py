"""V1 checkpoints, graphs, SavedModels, TFLite and TF.js, against TensorFlow and the TFLite interpreter."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.support import assert_same_bits, assert_same_tensors, randomise
from tf2torch.common.errors import SourceError
from tf2torch.readers.graph_def import looks_like_graph_def, open_graph_def
from tf2torch.readers.saved_model import open_saved_model
from tf2torch.readers.tfjs import open_tfjs
from tf2torch.readers.tflite import open_tflite
from tf2torch.readers.v1_checkpoint import open_v1_checkpoint

v1 = tf.compat.v1
TYPES = ["float32", "float64", "float16", "int8", "uint8", "int16", "int32", "int64", "bool", "complex64"]


def weights(checkpoint):
    return {path: tensor for path, tensor in checkpoint.tensors.items() if tensor.role == "weight"}


def assert_tiles_match(checkpoint):
    for tensor in checkpoint.tensors.values():
        box = tuple((size // 2, size) for size in tensor.shape)
        assert_same_bits(tensor.read(box), tensor.read()[(*(slice(*span) for span in box), ...)])


def assert_damage_is_reported(opener, path, rng):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2 + 1])
    with pytest.raises(SourceError, match="cut off"):
        dict(opener(path))
    for _ in range(100):
        changed = bytearray(data)
        for at in rng.integers(len(data), size=3):
            changed[at] = rng.integers(256)
        path.write_bytes(changed)
        with contextlib.suppress(SourceError):
            dict(opener(path))


def frozen_model(keras, rng):
    layers = keras.layers
    stack = [
        layers.Conv2D(4, 3, name="conv"), layers.BatchNormalization(name="bn"), layers.ReLU(),
        layers.DepthwiseConv2D(2, name="dw"), layers.Flatten(), layers.Dense(48, name="fc"),
    ]  # fmt: skip
    model = randomise(keras.Sequential([keras.Input((6, 6, 3)), *stack], name="net"), rng)
    function = tf.function(lambda x: model(x) * 2.0).get_concrete_function(tf.TensorSpec((1, 6, 6, 3)))
    return model, convert_variables_to_constants_v2(function)


def test_v1_types_shards_and_partitions(tmp_path, rng):
    values = {name: (rng.normal(size=(3, 4)) * 50).astype(name) for name in TYPES}
    values |= {"text": np.array([b"a", b""], object), "global_step": np.array(7)}
    big = rng.normal(size=(600, 300)).astype("float32")
    first, second = (tmp_path / f"m-0000{shard}-of-00002" for shard in range(2))
    names, slices = [*values, "big"], [""] * len(values) + ["600 300 0,400:-"]
    data = [tf.constant(value) for value in (*values.values(), big[:400])]
    tf.raw_ops.SaveSlices(filename=str(first), tensor_names=names, shapes_and_slices=slices, data=data)
    tf.raw_ops.SaveSlices(
        filename=str(second), tensor_names=["big"], shapes_and_slices=["600 300 400,200:-"], data=[big[400:]]
    )
    checkpoint = open_v1_checkpoint(second)
    assert_same_tensors(checkpoint, {**values, "big": big})
    assert_tiles_match(checkpoint)
    assert checkpoint.tensors["global_step"].role == "state"
    assert_damage_is_reported(open_v1_checkpoint, second, rng)
    first.unlink()
    with pytest.raises(SourceError, match="00000-of-00002 is missing"):
        open_v1_checkpoint(second)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("meta", [False, True])
def test_graph_constants_of_every_type(tmp_path, rng, as_text, meta):
    values = {"text": np.array([b"a", b"\xff"], object)}
    with tf.Graph().as_default() as graph:
        tf.constant(values["text"], name="text")
        for name in [*TYPES, tf.bfloat16.as_numpy_dtype]:
            full = (rng.normal(size=(2, 3)) * 50).astype(name)
            values[f"full_{full.dtype}"], values[f"same_{full.dtype}"] = full, np.full((2, 3), full[0, 0])
            tf.constant(full, name=f"full_{full.dtype}")
            tf.constant(full[0, 0], shape=(2, 3), name=f"same_{full.dtype}")
        v1.constant([1.0, 2.0], shape=(4,), name="short")
        values["short"] = np.float32([1, 2, 2, 2])
        message = v1.train.export_meta_graph() if meta else graph.as_graph_def()
    path = tmp_path / "graph"
    tf.io.write_graph(message, str(tmp_path), path.name, as_text=as_text)
    assert looks_like_graph_def(path.read_bytes()[:4096])
    assert_same_tensors(open_graph_def(path), values)
    assert_damage_is_reported(open_graph_def, path, rng)


def test_tf2_frozen_weights_get_their_names(tmp_path, rng, keras):
    model, frozen = frozen_model(keras, rng)
    tf.io.write_graph(frozen.graph, str(tmp_path), "g.pb", as_text=False)
    checkpoint = open_graph_def(tmp_path / "g.pb")
    named = {tensor.name: tensor.read() for tensor in weights(checkpoint).values()}
    assert len(named) == len(weights(checkpoint)) == len(model.weights)
    parts = ["kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance", "depthwise_kernel", "bias"]
    for (name, value), part in zip(
        [(layer.name, w) for layer in model.layers for w in layer.get_weights()],
        [*parts, "kernel", "bias"],
        strict=True,
    ):
        (found,) = [key for key in named if f"/{name}" in key and key.endswith(f"/{part}")]
        assert_same_bits(named[found], value)
        *scopes, _ = found.split("/")
        assert part in next(checkpoint.namespaces()).find(scopes).children  # where layer recipes look
    assert not checkpoint.notes


def test_tf1_frozen_graph_as_file_and_as_saved_model(tmp_path, rng):
    values = {name: rng.normal(size=(2, 2)).astype("float32") for name in ("fc/kernel", "out/kernel")}
    values["gain"] = np.float32(3)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        fc, out, gain = (v1.Variable(value, name=name, use_resource=False) for name, value in values.items())
        tf.identity(tf.matmul(v1.placeholder("float32", (1, 2)) @ fc + 1e-3, out, transpose_b=True) * gain, "y")
        session.run(v1.global_variables_initializer())
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    tf.io.write_graph(frozen, str(tmp_path), "g.pb", as_text=False)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(frozen, name="")
        builder = v1.saved_model.Builder(str(tmp_path / "saved"))
        builder.add_meta_graph_and_variables(session, ["serve"])
        builder.save(as_text=True)
    for checkpoint in (open_graph_def(tmp_path / "g.pb"), open_saved_model(tmp_path / "saved")):
        assert_same_tensors({path: checkpoint[path] for path in weights(checkpoint)}, values)
        assert [checkpoint.tensors[path].layout for path in values] == ["", "OI", ""]


def test_keras_export_lists_only_its_variables(tmp_path, rng, keras):
    model, _ = frozen_model(keras, rng)
    model.export(str(tmp_path))
    checkpoint, reader = open_saved_model(tmp_path), tf.train.load_checkpoint(str(tmp_path / "variables/variables"))
    assert len(checkpoint) == len(reader.get_variable_to_shape_map())
    assert (checkpoint.kind, checkpoint.location, checkpoint.notes) == ("SavedModel", str(tmp_path), [])


def test_unfrozen_folded_and_oversized_graphs(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.matmul(v1.placeholder("float32", (1, 2)), v1.get_variable("w", initializer=np.ones((2, 2), "f4")))
    tf.io.write_graph(graph, str(tmp_path), "g.pb", as_text=False)
    checkpoint = open_graph_def(tmp_path / "g.pb")
    assert not weights(checkpoint)
    assert "not frozen" in checkpoint.notes[0]

    node = 'node { name: "c/Conv2D_bn_offset" op: "Const" attr { key: "value" value { tensor { %s } } } }'
    path = tmp_path / "g.pbtxt"
    path.write_text(node % "dtype: DT_FLOAT tensor_shape { dim { size: 3 } } float_val: 1")
    assert "folded" in open_graph_def(path).notes[0]
    for body in ("dtype: DT_FLOAT tensor_shape { dim { size: 9999999999 } }", "a {" * 5000, "dtype: 1 int_val: 3"):
        path.write_text(node % body)
        with pytest.raises(SourceError):
            open_graph_def(path)


@pytest.mark.parametrize("head", [b"", b"\n\nnode is a word", b"item {\n id: 1\n name: 'a' }", b"model { ssd { } }"])
def test_other_text_is_no_graph(head):
    assert not looks_like_graph_def(head)


def test_saved_model_with_frozen_constants_and_missing_parts(tmp_path, rng):
    fixed, module = rng.normal(size=(3, 3)).astype("float32"), tf.Module()
    module.w, captured = tf.Variable(fixed + 1), tf.constant(fixed)
    module.call = tf.function(lambda x: x @ module.w @ captured, input_signature=[tf.TensorSpec((1, 3))])
    tf.saved_model.save(module, str(tmp_path))
    checkpoint = open_saved_model(tmp_path)
    assert_same_tensors(
        {path: checkpoint[path] for path in weights(checkpoint)}, {"w": fixed + 1, "graph/Const": fixed}
    )
    assert set(checkpoint.files) == {file for file in tmp_path.rglob("*") if file.is_file()}

    graph = (tmp_path / "saved_model.pb").read_bytes()
    (tmp_path / "saved_model.pb").write_bytes(graph[:100])
    assert list(weights(open_saved_model(tmp_path))) == ["w"]
    assert "not listed" in open_saved_model(tmp_path).notes[0]
    (tmp_path / "saved_model.pb").write_bytes(graph)
    shutil.rmtree(tmp_path / "variables")
    with pytest.raises(SourceError, match=r"variables\.index is missing"):
        open_saved_model(tmp_path)


def assert_equals_interpreter(path):
    checkpoint = open_tflite(path)
    resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = tf.lite.Interpreter(str(path), experimental_op_resolver_type=resolver)
    details = {detail["name"]: detail for detail in interpreter.get_tensor_details()}
    for name, tensor in checkpoint.tensors.items():
        index = int(name.rpartition("#0.")[2]) if "#0." in name else details[name]["index"]
        (detail,) = [detail for detail in interpreter.get_tensor_details() if detail["index"] == index]
        expected, quantisation = interpreter.get_tensor(index), detail["quantization_parameters"]
        if len(quantisation["scales"]):
            shape = [-1 if axis == quantisation["quantized_dimension"] else 1 for axis in range(expected.ndim)]
            shape = [-1] if expected.ndim == 1 else shape
            zeros, scales = (quantisation[key].reshape(shape) for key in ("zero_points", "scales"))
            expected = (expected.astype("float64") - zeros) * scales
        assert_same_bits(tensor.read(), np.asarray(expected, "float32" if expected.dtype.kind == "f" else None))
    assert_tiles_match(checkpoint)
    return checkpoint


@pytest.mark.parametrize("mode", ["float", "dynamic", "float16", "int8"])
def test_tflite(tmp_path, rng, mode):
    model, frozen = frozen_model(tf_keras, rng)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
    converter.optimizations = [] if mode == "float" else [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16] if mode == "float16" else []
    if mode == "int8":
        converter.representative_dataset = lambda: [[rng.normal(size=(1, 6, 6, 3)).astype("float32")]]
    path = tmp_path / "m.tflite"
    path.write_bytes(converter.convert())
    kernels = {tensor.layout: tensor for tensor in weights(assert_equals_interpreter(path)).values()}
    assert set(kernels) == {"", "OHWI", "1HWO", "OI"}
    np.testing.assert_allclose(kernels["OI"].read(), 2 * model.get_layer("fc").kernel.numpy().T, atol=0.03)
    assert_damage_is_reported(open_tflite, path, rng)


@pytest.mark.parametrize("block", [1, 4])
def test_tflite_sparse(tmp_path, rng, block):
    kept = np.repeat(rng.random((32 // block, 16)) < 0.1, block, axis=0)
    kernel = np.where(kept, rng.normal(size=(32, 16)), 0).astype("float32")
    function = tf.function(lambda x: x @ kernel).get_concrete_function(tf.TensorSpec((1, 32)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    path = tmp_path / "m.tflite"
    path.write_bytes(converter.convert())
    assert any(tensor.sparsity for tensor in flatbuffer_utils.read_model(str(path)).subgraphs[0].tensors)
    (stored,) = [tensor for tensor in open_tflite(path).tensors.values() if tensor.layout == "OI"]
    assert_same_bits(stored.read(), kernel.T)
    assert_damage_is_reported(open_tflite, path, rng)


def test_tflite_int4_offsets_sparse_and_repeated_names(tmp_path):
    quantisation = schema.QuantizationParametersT(scale=[0.5], zeroPoint=[0])
    tensors = [
        schema.TensorT([3], schema.TensorType.INT4, 1, "w", quantisation),
        schema.TensorT([2], schema.TensorType.FLOAT32, 2, "w"),
        schema.TensorT([9], schema.TensorType.INT4, 1, "", sparsity=schema.SparsityParametersT()),
    ]
    buffers = [schema.BufferT(), schema.BufferT([0x7F, 0x08]), schema.BufferT(offset=1024, size=8)]
    model = schema.ModelT(version=3, subgraphs=[schema.SubGraphT(tensors)], buffers=buffers)
    data = flatbuffer_utils.convert_object_to_bytearray(model).ljust(1024, b"\0") + np.float32([1, 2]).tobytes()
    (tmp_path / "m").write_bytes(data)
    checkpoint = open_tflite(tmp_path / "m")
    assert checkpoint["w#0.0"].tolist() == [-0.5, 3.5, -4]
    assert checkpoint["w#0.1"].tolist() == [1, 2]
    with pytest.raises(SourceError, match=r"unnamed#0\.2: it is stored as sparse int4"):
        checkpoint["unnamed#0.2"]


def test_tfjs_shards_quantisation_and_strings(tmp_path, rng):
    kernel, half = rng.normal(size=(5, 4)).astype("float32"), rng.normal(size=3).astype("float16")
    data = b"\x02\0\0\0hi" + kernel.tobytes() + bytes([0, 255]) + half.tobytes() + np.uint16([300]).tobytes()
    listed = [
        {"name": "s", "shape": [1], "dtype": "string"},
        {"name": "k", "shape": [5, 4], "dtype": "float32"},
        {"name": "q", "shape": [2], "dtype": "float32", "quantization": {"dtype": "uint8", "scale": 0.5, "min": -1}},
        {"name": "h", "shape": [3], "dtype": "float32", "quantization": {"dtype": "float16"}},
        {"name": "i", "shape": [], "dtype": "int32", "quantization": {"dtype": "uint16", "scale": 0.999, "min": 0}},
    ]
    (tmp_path / "a").write_bytes(data[:61])
    (tmp_path / "b").write_bytes(data[61:])
    path = tmp_path / "model.json"
    path.write_text(json.dumps({"weightsManifest": [{"paths": ["a", "b"], "weights": listed}]}))
    expected = {"s": np.array([b"hi"], object), "k": kernel, "q": np.float32([-1, 126.5]), "h": half.astype("f4")}
    assert_same_tensors(open_tfjs(path), {**expected, "i": np.int32(300)})
    assert_tiles_match(open_tfjs(path))
    for size, message in ((60, "cut off"), (62, "another model")):
        (tmp_path / "a").write_bytes(data[:size])
        with pytest.raises(SourceError, match=message):
            open_tfjs(path)
    (tmp_path / "a").write_bytes(data[:61])
    assert_damage_is_reported(open_tfjs, path, rng)
    path.write_text(json.dumps({"weightsManifest": [{"paths": ["../a"], "weights": []}]}))
    with pytest.raises(SourceError):
        open_tfjs(path)


def test_corpus_checkpoints_and_saved_models(shared):
    corpus = shared / "corpus"
    files = [file for file in corpus.glob("ckpt_v1/*/*") if file.suffix != ".meta" and file.name != "checkpoint"]
    sources = [(open_v1_checkpoint(file), file) for file in files]
    sources += [(open_saved_model(f.parent), f / "variables") for f in corpus.glob("savedmodel_tf?/*/variables")]
    assert len(sources) == 10
    for checkpoint, prefix in sources:
        reader = tf.train.load_checkpoint(str(prefix))
        assert {t.key or t.path for t in weights(checkpoint).values()} <= set(reader.get_variable_to_shape_map())
        for key in reader.get_variable_to_shape_map():
            assert_same_bits(checkpoint[key], reader.get_tensor(key))
    assert "no weights" in open_saved_model(corpus / "savedmodel_tf1/no_variables").notes[0]


def test_corpus_graphs(shared):
    from google.protobuf import text_format

    for path in shared.glob("corpus/graphdef/*/*"):
        data = path.read_bytes()
        graph = text_format.Parse(data, v1.GraphDef()) if path.suffix == ".pbtxt" else v1.GraphDef.FromString(data)
        expected = {node.name: tf.make_ndarray(node.attr["value"].tensor) for node in graph.node if node.op == "Const"}
        assert_same_tensors(open_graph_def(path), expected)
    for path in shared.glob("corpus/**/*"):
        if path.is_file():
            with path.open("rb") as file:
                is_graph = "graphdef" in path.parts or path.suffix == ".meta"
                assert looks_like_graph_def(file.read(4096)) == is_graph, path


def test_corpus_tflite(shared):
    counts = [len(assert_equals_interpreter(path)) for path in sorted(shared.glob("corpus/tflite/*/*"))]
    assert counts == [19, 5, 15]


def test_corpus_tfjs(shared):
    for path in shared.glob("corpus/tfjs/*/model.json"):
        checkpoint, (group,) = open_tfjs(path), json.loads(path.read_text())["weightsManifest"]
        stored = b"".join((path.parent / name).read_bytes() for name in group["paths"])
        assert b"".join(checkpoint[weight["name"]].tobytes() for weight in group["weights"]) == stored
        assert all(tensor.dtype.kind == "float" for tensor in weights(checkpoint).values())
        assert any("batch norm" in note for note in checkpoint.notes) == ("graph" in checkpoint.kind)
