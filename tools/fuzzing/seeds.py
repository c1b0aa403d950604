"""Small valid sources for the fuzzer, written by the real libraries wherever those are at hand."""

import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import torch
from safetensors.torch import save_file
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

MAPPING = """version: 1
ignore: ["**"]
tables: {names: {fc: head}}
blocks:
  pair: [{from: ., to: ., layer: dense, ops: {weight: [{flip: [0]}, {scale: 2}]}}, {from: x, block: pair}]
layouts: [{name: a, when: fc, rules: [{from: "{n:names}", to: "{names[n]}", block: pair}]}]
rules:
  - {from: ["conv{i:suffix}/kernel", "conv/kernel"], to: ["a.{i+1}", b], ops: [{concat: 0}, {split: 0}]}
  - from: fc/kernel
    to: w
    ops: [{rearrange: {pattern: "(a b) c -> b (c a)", sizes: {a: 1}}}, {select: {axis: 0, drop: [1]}}]
  - {to: c, constant: {value: [1, 2], shape: [2, 1], dtype: int8}, ops: [{pad: {axis: 1, after: 1}}]}
"""


def _model(library):
    layers = library.layers
    return library.Sequential(
        [
            library.Input((4, 4, 1), batch_size=1),
            layers.Conv2D(2, 2, name="conv"),
            layers.BatchNormalization(name="bn"),
            layers.Flatten(),
            library.Sequential([layers.Dense(2, name="fc")], name="inner"),
        ]
    )


def _write_dumps(place) -> None:
    rng = np.random.default_rng(0)
    kernel, bias = rng.normal(size=(2, 3, 2)).astype("float32"), rng.normal(size=2).astype(">f8")
    plain = {"fc/w:0": kernel.T, "fc/b:0": bias, "words": np.array(["a", "bc"])}
    nested = {"conv": [kernel, bias], ("a", 1): np.float32(1), b"turned": kernel.transpose(1, 0, 2)}
    nested |= {np.str_("list"): np.array([bias, "text"], object)}
    inner = SimpleNamespace(name="mapping", variables=[("long", np.arange(130.0))])
    network = SimpleNamespace(name="G", build_func_name="G", components={"m": inner}, variables=list(plain.items()))
    for name, value in plain.items():
        np.save(place(f"npy/loose/{name}.npy"), value)
    np.save(place("npy/dict/m.npy"), nested)
    np.savez(place("npz/stored/m.npz"), **plain, nested=nested)
    np.savez_compressed(place("npz/compressed/m.npz"), **plain, nested=nested)
    for protocol in (0, 2, 4, 5):
        place(f"pickle/nested{protocol}/m.pkl").write_bytes(pickle.dumps(nested, protocol))
        place(f"pickle/network{protocol}/m.pkl").write_bytes(pickle.dumps((network,), protocol))
    for path in (Path(__file__).parents[2] / "tests/samples/python2").iterdir():
        shutil.copy(path, place(f"{path.suffix[1:].replace('pkl', 'pickle')}/python2-{path.stem}/{path.name}"))


def write_seeds(root: Path) -> None:
    def place(name: str) -> Path:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    _write_dumps(place)
    old, new = _model(tf_keras), _model(keras)
    for model, library in ((old, tf_keras), (new, keras)):
        model.compile(library.optimizers.Adam(use_ema=True), "mse")
        model.optimizer.build(model.trainable_variables)
    tf.train.Checkpoint(model=new).write(str(place("bundle/objects/m")))
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable("w", (4, 2), partitioner=v1.fixed_size_partitioner(2))
        v1.Variable([b"a", b"bc"], name="words")
        session.run(v1.global_variables_initializer())
        for name, version in (("bundle/named/m", 2), ("v1_checkpoint/one/m", 1)):
            saver = v1.train.Saver(write_version=version, save_relative_paths=True)
            saver.save(session, str(place(name)), write_meta_graph=False, write_state=version == 2)

    function = tf.function(lambda x: old(x)).get_concrete_function(tf.TensorSpec((1, 4, 4, 1)))
    frozen = convert_variables_to_constants_v2(function)
    graph = frozen.graph.as_graph_def()
    place("graph_def/binary/m.pb").write_bytes(graph.SerializeToString())
    place("graph_def/text/m.pbtxt").write_text(str(graph))
    saved = tf.Module()
    saved.w = tf.Variable([1.0, 2.0])
    tf.saved_model.save(saved, str(place("graph_def/saved")))
    for name in ("float", "quantised"):
        converter = tf.lite.TFLiteConverter.from_keras_model(old)
        if name == "quantised":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: [[np.ones((1, 4, 4, 1), "float32")]]
        place(f"tflite/{name}/m.tflite").write_bytes(converter.convert())

    weights = [
        {"name": "fc/kernel", "shape": [2, 2], "dtype": "float32"},
        {"name": "fc/bias", "shape": [2], "dtype": "float32", "quantization": {"dtype": "uint8", "min": 0, "scale": 1}},
    ]
    nodes = [{"name": "fc/kernel", "op": "Const"}, {"name": "y", "op": "MatMul", "input": ["x", "fc/kernel"]}]
    for kind, topology in (("layers", {"class_name": "Sequential"}), ("graph", {"node": nodes})):
        manifest = [{"paths": ["w.bin"], "weights": weights}]
        document = {"format": f"{kind}-model", "modelTopology": topology, "weightsManifest": manifest}
        place(f"tfjs/{kind}/model.json").write_text(json.dumps(document))
        place(f"tfjs/{kind}/w.bin").write_bytes(bytes(18))
    place("tfjs/list/weights_manifest.json").write_text(json.dumps(manifest))
    place("tfjs/list/w.bin").write_bytes(bytes(18))

    old.save(place("hdf5/full/m.h5"))
    new.save_weights(place("hdf5/weights/m.weights.h5"))
    for name, model, weights in (("old", old, "m.h5"), ("new", new, "m.weights.h5")):
        for kind in ("named", "beside"):  # the harness opens a `named.json` by its name
            place(f"architecture/{name}-{kind}/{kind}.json").write_text(model.to_json())
            model.save_weights(place(f"architecture/{name}-{kind}/{weights}"))
    old.save(str(place("keras/old/m.keras")))
    new.save(place("keras/new/m.keras"))
    new.save_weights(place("keras/sharded/m.weights.json"), max_shard_size=5e-7)

    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    state = module.state_dict()
    save_file(state, place("safetensors/one/m.safetensors"))
    save_file(state, place("safetensors/indexed/a.safetensors"))
    index = {"metadata": {}, "weight_map": dict.fromkeys(state, "a.safetensors")}
    place("safetensors/indexed/model.safetensors.index.json").write_text(json.dumps(index))
    shutil.copytree(Path(__file__).parents[2] / "tests/samples/record-v1", place("safetensors/record"))
    views = {"state_dict": {**state, "t": state["0.weight"].T, "u": torch.ones(2, dtype=torch.uint16)}}
    torch.save({"w": state["0.bias"], "array": np.ones((2, 3)).T}, place("torch/numpy/m.pt"))
    torch.save(views, place("torch/zip/m.pt"))
    torch.save(module, place("torch/module/m.pt"))
    torch.save(state, place("torch/legacy/m.pt"), _use_new_zipfile_serialization=False)
    for kind in ("tar", "gztar", "xztar", "bztar", "zip"):
        shutil.make_archive(str(place(f"archive/{kind}/m")), kind, root / "safetensors", "indexed")

    save_file({"fc.kernel": torch.ones(3, 2), "conv.kernel": torch.ones(2, 2)}, place("mapping/a/m.safetensors"))
    place("mapping/a/mapping.yaml").write_text(MAPPING.replace("/", "."))
