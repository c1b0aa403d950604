"""Folding and naming must never change what a model computes, and should give the classes that a person would."""

import ast
import subprocess
import sys

import numpy as np
import pytest

from tests.codegen.support import check_keras
from tests.support import randomise


@pytest.fixture
def keras():
    module = pytest.importorskip("keras")
    module.backend.clear_session()
    return module


def classes_of(port):
    return [node.name for node in ast.parse(port.text).body if isinstance(node, ast.ClassDef)]


def assert_passes_ruff(port):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=E,F,W,UP,B,SIM,C4,RET"]
    done = subprocess.run([*command, "--line-length=120", port.folder], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


def conv_bn(layers, x, width, name=None, **settings):
    x = layers.Conv2D(width, 3, padding="same", name=name and f"{name}_conv", **settings)(x)
    return layers.BatchNormalization(name=name and f"{name}_bn")(x)


def image(rng):
    return rng.normal(size=(2, 8, 8, 3)).astype("float32")


def test_a_stack_of_blocks_becomes_one_class_in_a_sequential(keras, rng, tmp_path):
    layers = keras.layers
    x = given = keras.Input((8, 8, 3), name="image")
    for width in (4, 6, 5):
        x = layers.MaxPooling2D()(layers.ReLU()(conv_bn(layers, x, width)))
    port = check_keras(randomise(keras.Model(given, x), rng), tmp_path, image(rng))
    assert classes_of(port) == ["ConvBlock", "Model"]
    assert "nn.Sequential(ConvBlock(3, 4), ConvBlock(4, 6), ConvBlock(6, 5))" in port.text
    assert "permute" not in port.text


def test_stages_and_layers_keep_their_names(keras, rng, tmp_path):
    layers = keras.layers
    x = given = keras.Input((8, 8, 3))
    for stage, width in enumerate((4, 8), 1):
        x = layers.Conv2D(width, 1, name=f"widen{stage}")(x)
        for block in range(3):
            name = f"stage{stage}_block{block}"
            y = conv_bn(layers, layers.ReLU()(conv_bn(layers, x, width // 2, f"{name}_a")), width, f"{name}_b")
            x = layers.ReLU()(layers.Add()([x, y]))
    port = check_keras(randomise(keras.Model(given, x), rng), tmp_path, image(rng))
    assert classes_of(port) == ["ResidualBlock", "Model"]
    assert {"widen1.weight", "stage1.0.a_conv.weight", "stage2.2.b_bn.running_var"} <= port.load().state_dict().keys()


def test_a_shared_tower_is_one_member_called_twice(keras, rng, tmp_path):
    x = start = keras.Input((4,))
    for _ in range(12):
        x = keras.layers.Dense(4, "tanh")(x)
    x = keras.layers.Dense(2)(x)
    tower, pair = keras.Model(start, x), [keras.Input((4,), name=name) for name in ("left", "right")]
    model = keras.Model(pair, keras.layers.Concatenate()([tower(side) for side in pair]))
    port = check_keras(randomise(model, rng), tmp_path, *rng.normal(size=(2, 3, 4)).astype("float32"))
    assert len(port.load().state_dict()) == 26
    assert port.text.count("tanh") == 12


@pytest.mark.parametrize("seed", range(3))
def test_random_repeats_with_skips_compute_the_same(keras, seed, tmp_path):
    rng, layers = np.random.default_rng(seed), keras.layers

    def random_cell():
        steps = [(rng.integers(3), rng.integers(0, at + 1, 2)) for at in range(rng.integers(4, 9))]

        def cell(*values):
            values = list(values)
            for kind, (a, b) in steps:
                x = layers.Dense(4, "tanh", use_bias=bool(rng.integers(2)))(values[-1])
                merge = [None, layers.Add(), layers.Subtract()][kind]
                values.append(merge([values[max(a, b)], x]) if merge else x)
            return values[-1]

        return cell

    cells, given = [random_cell(), random_cell()], keras.Input((4,))
    values = [given, layers.Dense(4)(given)]
    for _ in range(8):
        values.append(cells[rng.integers(2)](values[-2 if seed % 3 == 1 else 1 - seed % 3 // 2 * 2], values[-1]))
    model = randomise(keras.Model(given, [values[-1], values[4]]), rng)
    port = check_keras(model, tmp_path, rng.normal(size=(3, 4)).astype("float32"), tolerance=1e-4)
    assert len(classes_of(port)) > 1
    assert_passes_ruff(port)


def test_names_from_the_file_stay_names(keras, rng, tmp_path):
    names = ["class", "forward", "x", "1st", "é", "a b", "a_b", '"""); import os #', "self", "train", "torch"]
    x = given = keras.Input((3,), name='in"""\\put')
    outputs = [x := keras.layers.Dense(3, name=name)(x) for name in names]
    port = check_keras(randomise(keras.Model(given, outputs), rng), tmp_path, rng.normal(size=(2, 3)).astype("float32"))
    assert list(port.predict(np.ones((1, 3)))) == names
    assert_passes_ruff(port)
