"""`tree --layers` and `tree --ops`."""

import json
import random
import subprocess
import sys

import pytest
import tensorflow as tf
import tf_keras

from tests import zoo
from tf2torch.listing.folding import Row, fold


def residual_model(path):
    layers = tf_keras.layers
    image = layers.Input((None, 16, 3), name="image")
    x = layers.Conv2D(8, 3, padding="same", name="stem")(image)
    for width in (8, 8, 8, 16, 16, 16, 16):
        if x.shape[-1] != width:
            x = layers.Conv2D(width, 1, strides=2)(x)
        y = layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same", use_bias=False)(x))
        x = layers.ReLU()(layers.Add()([x, layers.Dropout(0.25)(y)]))
    tf_keras.Model(image, layers.Lambda(lambda x, note: x * 2, name="twice", arguments={"note": "\x1b[2J"})(x)).save(
        path
    )
    return path


def test_layers_are_folded_and_need_no_tensorflow(tmp_path):
    path = residual_model(tmp_path / "m.h5")
    code = "import sys; sys.modules.update(dict.fromkeys(('tensorflow', 'keras', 'tf_keras', 'torch')))\n"
    code += "from tf2torch.cli import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "tree", str(path), "--layers"]
    text = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    assert "3 × Block1 filters=8" in text
    assert "4 × Block1 filters=16" in text
    assert "Conv2D filters=$filters kernel_size=3 padding=same use_bias=False" in text
    assert "Lambda (custom)" in text
    assert "(?, ?, 8, 16)" in text
    assert "note: \\x1b[2J" in text


def test_expand_match_and_json(cli, tmp_path):
    path = residual_model(tmp_path / "m.h5")
    assert cli("tree", path, "--layers", "--expand").out.count("Dropout rate=0.25") == 7
    assert cli("tree", path, "--ops", "--match", "stem").out.split()[:3] == ["stem", "Conv2D", "float32"]
    assert "No name or kind matches" in cli("tree", path, "--layers", "--match", "absent").err
    assert cli("tree", path, "--layers", "--json", "-o", "layers.json").status == 0
    listed = {layer["name"]: layer for layer in json.loads((tmp_path / "layers.json").read_text())["layers"]}
    assert listed["stem"]["inputs"] == ["image:0"]
    assert listed["stem"]["outputs"][0]["shape"] == [None, None, 16, 8]
    assert listed["stem"]["weights"]["kernel"]["shape"] == [3, 3, 3, 8]
    assert listed["twice"]["custom"]


def test_ops_of_a_training_graph_whose_output_cannot_be_found(cli, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, other = (v1.placeholder("float32", (None, 4), name=name) for name in ("x", "other"))
        with tf.name_scope("loss"):  # two towers, either of which may be the model
            kernel = v1.get_variable("w", (4, 3))
            loss = tf.reduce_sum(tf.tanh(x @ kernel, name="hidden") * tf.tanh(other @ kernel))
        v1.train.AdamOptimizer().minimize(loss)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "ck"))
    result = cli("tree", tmp_path / "ck", "--ops")
    assert "Cannot tell which tensor" in result.err
    assert ["loss/hidden", "Tanh", "float32", "(?,", "3)"] in [line.split() for line in result.out.splitlines()]
    assert "gradients" not in result.out
    assert "save" not in result.out
    assert "Dense units=3" in cli("tree", tmp_path / "ck", "--layers").out
    chosen = cli("tree", tmp_path / "ck", "--layers", "--output-tensor", "loss/hidden", "--input-shape", "5,4")
    assert "(5, 3)  Dense units=3" in chosen.out


def test_weights_alone_have_no_layers(cli, tmp_path):
    prefix = tf.train.Checkpoint(w=tf.Variable([1.0])).write(str(tmp_path / "ck"))
    assert "holds weights only" in cli("tree", prefix, "--layers").err


@pytest.mark.parametrize("seed", range(20))
def test_folding_loses_nothing(seed):
    chance, rows = random.Random(seed), [Row("x", "Input", {}, [], ["t0"], "")]
    motifs = [[(chance.choice("AB"), chance.choices([1, 1, 1, 2, 4], k=chance.choice([1, 1, 2]))) for _ in range(4)]]
    motifs += [motifs[0] * 2, [("C", [1])] * 3]
    while len(rows) < 90:
        width = chance.choice("12")
        for kind, steps in chance.choice(motifs):
            inputs = [f"t{max(len(rows) - step, 0)}" for step in steps]
            rows.append(Row("n", kind, {"width": width}, inputs, [f"t{len(rows)}"], ""))
    blocks, formulas = [], {}

    def formula(listed, values, parameters):
        """A number that only the same computation gets."""
        for row in listed:
            settings = {name: parameters.get(value, value) for name, value in row.settings.items()}
            inputs = [values[tensor] for tensor in row.inputs]
            for _ in range(row.times):
                if block := next((block for block in blocks if block.name == row.kind), None):
                    given = {f"${name}": value for name, value in settings.items()}
                    inputs = [formula(block.rows, dict(zip(block.inputs, inputs, strict=True)), given)]
                else:
                    inputs = [formulas.setdefault((row.kind, *settings.items(), *inputs), len(formulas))]
            values[row.outputs[0]] = inputs[0]
        return inputs[0]

    folded = fold(rows, rows[-1].outputs, blocks)
    assert len(folded) < len(rows)
    assert formula(folded, {}, {}) == formula(rows, {}, {})


@pytest.mark.parametrize("model", zoo.parameters())
def test_layers_of_the_zoo(cli, model):
    result = cli("tree", model.path, "--layers")
    assert result.status == 0, result.err
    assert "→ output" in result.out
    if "custom:" in model.notes:
        assert "(custom)" in result.out
