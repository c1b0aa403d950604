"""An architecture `.json` beside weights, and the settings that a config gives each weight."""

import json
import shutil

import numpy as np
import pytest

import tf2torch
from tests.frontends.recorded import assert_all_linked, assert_outputs, inputs_of, recorded
from tests.support import randomise
from tf2torch import Tf2TorchError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def net(keras, units=4, activation="relu", extra=(), **dense):
    layers = keras.layers
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4, activation=activation, name="deep")], name="inner")
    stack = [layers.Conv1D(4, 2, name="conv"), layers.GlobalMaxPooling1D(), inner, *extra]
    return keras.Sequential([keras.Input((5, 3)), *stack, layers.Dense(units, **dense)])


def saved(folder, model, name="m.weights.h5"):
    randomise(model, np.random.default_rng(0))
    model.save_weights(str(folder / name))
    (folder / "model.json").write_text(model.to_json())
    return folder / name


def notes(source):
    with tf2torch.read(source) as checkpoint:
        return " ".join(checkpoint.notes)


@pytest.mark.parametrize(
    ("package", "name"), [("tf_keras", "w.h5"), ("tf_keras", "m.weights.h5"), ("keras", "m.weights.h5")]
)
def test_it_is_one_model_however_it_is_named(tmp_path, package, name):
    model = net(__import__(package))
    weights = saved(tmp_path, model, name)
    for source in (tmp_path, weights, tmp_path / "model.json"):
        assert f"Found the architecture of {name} in model.json" in notes(source)
    with tf2torch.read(weights) as checkpoint:
        paths = list(checkpoint)
        assert {t.settings["name"] for t in checkpoint.tensors.values()} == {"conv", "deep", model.layers[-1].name}
    trace = recorded(weights, tmp_path)
    assert_outputs(trace, model(*inputs_of(trace)))
    assert_all_linked(trace, weights)

    (tmp_path / "apart").mkdir()
    moved = shutil.move(tmp_path / "model.json", tmp_path / "apart")
    with tf2torch.read(weights) as checkpoint:
        assert list(checkpoint) == paths
    trace = recorded(weights, tmp_path, tf_model=moved)
    assert_outputs(trace, model(*inputs_of(trace)))


@pytest.mark.parametrize("name", ["w.h5", "m.weights.h5"])
def test_another_models_architecture_is_not_used(tmp_path, name):
    import tf_keras as keras

    weights = saved(tmp_path, net(keras), name)
    others = {
        "do not give the stored shapes": [net(keras, units=5), net(keras, use_bias=False)],
        "its layers with weights are": [net(keras, extra=[keras.layers.Dense(4)])],
        "lists other layers": [net(keras, extra=[keras.layers.Softmax()])],
    }
    for cause, models in others.items():
        for other in models:
            (tmp_path / "model.json").write_text(other.to_json())
            assert cause in notes(weights)
            with pytest.raises(Tf2TorchError, match="holds weights only"):
                recorded(weights, tmp_path)


def test_counters_may_differ_but_a_choice_is_never_guessed(tmp_path):
    import tf_keras as keras

    weights = saved(tmp_path, net(keras), "best.h5")
    (tmp_path / "model.json").write_text(net(keras).to_json())
    assert "Found the architecture" in notes(weights)
    (tmp_path / "tanh.json").write_text(net(keras, activation="tanh").to_json())
    assert "Several architectures fit best.h5, so none was used" in notes(weights)
    assert "in tanh.json" in notes(tmp_path / "tanh.json")
    shutil.copy(weights, tmp_path / "last.h5")
    with pytest.raises(Tf2TorchError, match=r"Name one of: best\.h5, last\.h5"):
        tf2torch.read(tmp_path / "tanh.json")
    (tmp_path / "wide.json").write_text(net(keras, units=9).to_json())
    with pytest.raises(Tf2TorchError, match=r"best\.h5: the settings of its layer"):
        tf2torch.read(tmp_path / "wide.json")


def test_an_architecture_that_cannot_run_leaves_the_weights_usable(tmp_path):
    import tf_keras as keras
    from torch import nn

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Lambda(lambda x: x * 2)])
    weights = saved(tmp_path, model, "w.h5")
    for options in ({}, {"tf_model": tmp_path / "model.json"}):
        with pytest.raises(Tf2TorchError, match="`allow_code"):
            recorded(weights, tmp_path, **options)
    result = tf2torch.infer_mapping(weights, nn.Sequential(nn.Linear(3, 2)))
    assert result.complete and result.report is None and "`allow_code=True`" in " ".join(result.notes)
    trace = recorded(weights, tmp_path, allow_code=True)
    assert_outputs(trace, model(*inputs_of(trace)))


def test_a_damaged_json_never_stops_the_weights_from_opening(tmp_path):
    import tf_keras as keras

    weights, rng = saved(tmp_path, net(keras), "w.h5"), np.random.default_rng(0)
    text = (tmp_path / "model.json").read_text()

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    for _ in range(150):
        config = json.loads(text)
        found = list(places(config))
        for at in rng.integers(len(found), size=8):
            holder, key = found[at]
            holder[key] = [None, -1, "x", [], {}, [[1]], True][rng.integers(7)]
        (tmp_path / "model.json").write_text(json.dumps(config))
        with tf2torch.read(weights) as checkpoint:
            assert len(checkpoint) == 6
    (tmp_path / "model.json").write_text(text[:-20])
    assert "model.json was not used" in notes(weights)


def test_an_h5_gives_each_weight_its_innermost_layers_settings(tmp_path, keras):
    layers = keras.layers
    inner = keras.Sequential([keras.Input((4,)), net_of_one(keras)], name="outer")
    both = layers.Bidirectional(layers.GRU(2, return_sequences=True, activation="relu"))
    model = keras.Sequential([keras.Input((5, 3)), both, layers.TimeDistributed(inner), layers.LSTM(6)])
    model.save(str(tmp_path / "m.h5"))
    with tf2torch.read(tmp_path / "m.h5") as checkpoint:
        assert [t.settings["units"] for t in checkpoint.tensors.values()] == [2] * 6 + [7] * 2 + [6] * 3


def net_of_one(keras):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(7)], name="middle")


@pytest.mark.parametrize("name", ["ecg_cnn_lstm", "sentiment_bilstm", "opencap_lstm"])
def test_published_models(shared, tmp_path, name):
    trace = recorded(shared / "zoo/models" / name, tmp_path, inputs=shared / f"zoo/examples/{name}.in.npz")
    with np.load(shared / f"zoo/examples/{name}.out.npz") as expected:
        assert_outputs(trace, *expected.values())
