"""Save a model in every format, into the current folder, and map, verify and migrate it."""

import json
import pickle
import shutil
from pathlib import Path

import cramjam
import keras
import numpy as np
import tensorflow as tf
import tf_keras
import torch
from fastcrc.crc32 import iscsi as crc32c
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from torch import nn

import tf2torch
from tf2torch.readers import table

rng = np.random.default_rng(0)
KERNEL = rng.normal(size=(6, 5)).astype("float32")
np.save("expected", KERNEL)


def original(library):
    layers = library.layers
    features = [layers.Conv2D(6, 3), layers.BatchNormalization(epsilon=1e-5), layers.ReLU()]
    model = library.Sequential([library.Input((8, 8, 3)), *features, layers.GlobalAveragePooling2D(), layers.Dense(5)])
    model.set_weights([rng.uniform(0.2, 1, weight.shape) for weight in model.get_weights()])
    model.layers[-1].kernel.assign(KERNEL)
    return model


def port():
    features = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(6, 5)).eval()


def varints(*numbers):
    return b"".join(bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varints(n // 128) for n in numbers)


def compressed_table(entries):
    """The TensorFlow that is installed here reads Snappy blocks, but writes none."""
    file = bytearray()

    def add_block(entries):
        block = b"".join(varints(0, len(key), len(value)) + key + value for key, value in entries)
        block = bytes(cramjam.snappy.compress_raw(block + b"\0\0\0\0\1\0\0\0")) + b"\1"
        crc, handle = crc32c(block), varints(len(file), len(block) - 1)
        file.extend(block + (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little"))
        return handle

    data = add_block(entries)
    footer = add_block([]) + add_block([(b"\xff", data)])
    return bytes(file) + footer.ljust(40, b"\0") + table.MAGIC


for name in ("sources", "mappings"):
    Path(name).mkdir()
old, new = original(tf_keras), original(keras)
old.save("sources/m.h5")
old.save("sources/saved")
old.save_weights("sources/ckpt/m")
new.save("sources/m.keras")
new.save_weights("sources/m.weights.h5")
frozen = convert_variables_to_constants_v2(tf.function(old).get_concrete_function(tf.TensorSpec((1, 8, 8, 3))))
tf.io.write_graph(frozen.graph, "sources", "m.pb", as_text=False)
tf.io.write_graph(frozen.graph, "sources", "m.pbtxt")
Path("sources/m.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(old).convert())
tf.raw_ops.Save(filename="sources/v1.ckpt", tensor_names=["w"], data=[KERNEL])
Path("sources/snappy.ckpt").write_bytes(compressed_table(table.entries(Path("sources/v1.ckpt"))))
np.testing.assert_array_equal(tf.train.load_variable("sources/snappy.ckpt", "w"), KERNEL)
np.savez_compressed("sources/m.npz", w=KERNEL)
Path("sources/m.pkl").write_bytes(pickle.dumps({"w": KERNEL}))
shutil.make_archive("sources/saved", "gztar", "sources/saved")
Path("sources/tfjs").mkdir()
KERNEL.tofile("sources/tfjs/w.bin")
group = {"paths": ["w.bin"], "weights": [{"name": "w", "shape": KERNEL.shape, "dtype": "float32"}]}
Path("sources/tfjs/model.json").write_text(json.dumps({"weightsManifest": [group]}))

images = rng.normal(size=(2, 8, 8, 3)).astype("float32")
for name, model in (("m.h5", old), ("saved", old), ("m.keras", new), ("m.pb", old)):
    source, mapping = f"sources/{name}", f"mappings/{name}.yaml"
    tf2torch.infer_mapping(source, port(), mapping)
    assert tf2torch.verify(source, mapping, port()), name
    tf2torch.migrate(source, mapping=mapping, output=f"sources/{name}.pt")
    loaded = port()
    loaded.load_state_dict(torch.load(f"sources/{name}.pt", weights_only=True))
    outputs = loaded(torch.from_numpy(images).permute(0, 3, 1, 2)).detach().numpy()
    np.testing.assert_allclose(outputs, model(images), rtol=1e-3, atol=1e-4)
    print(f"mapped, verified and migrated {name}", flush=True)
tf2torch.migrate(source, mapping=mapping, output="sources/m.safetensors")
