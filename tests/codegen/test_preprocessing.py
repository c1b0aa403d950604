"""Models that take raw text and features: what they learned is carried or named, and their ports agree."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch

import tf2torch
from tests.codegen.support import assert_close, assert_tidy, imported, ported
from tests.support import randomise
from tf2torch import nn
from tf2torch.codegen.converters.regexes import python_pattern, python_replacement
from tf2torch.codegen.registry import Unsupported
from tf2torch.nn.strings import regex_replace

TAXI = Path(__file__).parents[3] / "shared/corpus/savedmodel_tf1/tfx_taxi_sharded_2019"
CORPUS = ["the cat sat", "The Dog ran!", "café naïve 猫 the"]
TEXTS = np.array([["the CAT, sat"], ["CAFÉ café\tunheard 猫"], ["dog<br />the"], ["x " * 9]], object)
ROWS = {
    "color": np.array([["red"], ["blå"], [""], ["pink"]], object),
    "city": np.array([["b"], [""], ["Zürich"], ["a"]], object),
    "code": np.array([[77], [-5], [1000], [4]]),
    "age": np.array([[20], [39.5], [44], [90]], "float32"),
}


def with_random_weights(model):
    rng = np.random.default_rng(0)
    for layer in model.layers:
        if type(layer).__name__ in ("Dense", "Embedding"):
            randomise(layer, rng)
    return model


def text_model(keras, **settings):
    layers, text = keras.layers, keras.Input((1,), dtype="string", name="text")
    (words := layers.TextVectorization(name="words", **settings)).adapt(CORPUS)
    x = words(text)
    if "output_mode" not in settings:
        x = layers.GlobalAveragePooling1D()(layers.Embedding(words.vocabulary_size(), 3, name="emb")(x))
    return with_random_weights(keras.Model(text, layers.Dense(2, name="fc")(x)))


def tabular_model(keras):
    layers, ages = keras.layers, np.random.default_rng(0).normal(40, 10, (99, 1))
    inputs = {name: keras.Input((1,), name=name, dtype=tf.as_dtype(x.dtype).name) for name, x in ROWS.items()}
    color, city, code, age = inputs.values()

    def adapted(layer, data):
        layer.adapt(data)
        return layer

    cities = layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=3, mask_token="")
    features = [
        adapted(layers.StringLookup(output_mode="one_hot"), ["red", "green", "blå"])(color),
        layers.Flatten()(layers.Embedding(6, 2)(cities(city))),
        adapted(layers.IntegerLookup(output_mode="multi_hot", num_oov_indices=2), [3, 77, 1000])(code),
        layers.CategoryEncoding(4)(adapted(layers.Discretization(num_bins=4), ages)(age)),
        adapted(layers.Normalization(), ages)(age),
        layers.Hashing(7, salt=3, output_mode="one_hot")(city),
        layers.HashedCrossing(5, output_mode="one_hot")((color, code)),
    ]
    return with_random_weights(keras.Model(inputs, layers.Dense(2)(layers.Concatenate()(features))))


def saved(model, path):
    if path.suffix or not type(model).__module__.startswith("keras."):
        model.save(path)
    else:
        model.export(path, verbose=False)
    return path


def only(outputs):
    (value,) = outputs.values()
    return value


@pytest.mark.parametrize("name", ["m.keras", "exported"])
def test_a_tabular_model_ports(keras, name, tmp_path):
    source = saved(model := tabular_model(keras), tmp_path / name)
    if (keras.__name__, name) == ("tf_keras", "m.keras"):  # its own loader loses the bin edges
        result = tf2torch.port(source, tmp_path / "net")
        assert result and "unknown tokens" in str(result.report)
    else:
        result = ported(source)
    assert_close(only(imported(result.folder).predict(ROWS)), model({k: tf.constant(x) for k, x in ROWS.items()}))
    assert_tidy(result.folder)
    assert not (result.folder / "preprocessing.json").exists()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("m.keras", {"output_sequence_length": 4}),
        ("m.keras", {"output_mode": "tf_idf", "ngrams": 2}),
        ("exported", {}),
        ("exported", {"output_mode": "tf_idf", "ngrams": 2}),
        ("exported", {"split": "character", "output_sequence_length": 9}),
    ],
)
def test_a_text_model_ports(keras, name, settings, tmp_path):
    model = text_model(keras, **settings)
    port = ported(saved(model, tmp_path / name))
    assert_close(only(port.predict(TEXTS)), model(tf.constant(TEXTS)))
    assert_close(port.load()(TEXTS.tolist()).detach(), model(tf.constant(TEXTS)))
    assert not (port.folder / "preprocessing.json").exists()


@pytest.mark.parametrize("name", ["m.keras", "exported"])
def test_a_feature_space_with_labels_ports(name, tmp_path):
    import keras

    kinds = {"color": "string_categorical", "code": "integer_hashed", "age": "float_normalized"}
    space = keras.utils.FeatureSpace(kinds, crosses=[("color", "code")], output_mode="concat")
    space.adapt(tf.data.Dataset.from_tensor_slices(rows := {key: ROWS[key] for key in kinds}))
    scores = keras.layers.Dense(3)(space.get_encoded_features())
    names = keras.layers.StringLookup(vocabulary=["x", "é", "z"], invert=True, num_oov_indices=0)
    model = with_random_weights(keras.Model(space.get_inputs(), [scores, names(keras.ops.argmax(scores, -1))]))
    ours = list(ported(saved(model, tmp_path / name)).predict(rows).values())
    theirs = model({key: tf.constant(x) for key, x in rows.items()})
    assert_close(ours[0], theirs[0])
    assert ours[1].tolist() == theirs[1].numpy().tolist()


def test_a_function_that_standardises_is_ported_from_its_ops(keras, tmp_path):
    def clean(text):
        text = tf.strings.regex_replace(tf.strings.lower(text), "<br />", " ")
        return tf.strings.join(["the", tf.strings.strip(tf.strings.regex_replace(text, "[[:punct:]]", ""))], " ")

    model = text_model(keras, standardize=clean, output_sequence_length=6)
    port = ported(saved(model, tmp_path / "exported"))
    assert_close(only(port.predict(TEXTS)), model(tf.constant(TEXTS)))


@pytest.mark.parametrize(
    ("pattern", "rewrite"),
    [(r"\s+", "_"), (r"[^\s\w]", ""), ("a*", "-"), ("b$", "!"), (r"([?.¿])", r" \1 \\"), (r"[][]|\x{732b}", r"<\0>")],
)
def test_regular_expressions_mean_what_they_do_in_tensorflow(pattern, rewrite):
    texts = ["", "baac b\n", "¿qué? [猫] \x0b\xa0a.b"]
    actual = regex_replace(texts, python_pattern(pattern), python_replacement(rewrite))
    assert actual.tolist() == tf.strings.regex_replace(texts, pattern, rewrite).numpy().tolist()
    with pytest.raises(Unsupported):
        python_pattern(r"\p{Greek}" + pattern)


class Net(torch.nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.tokens = nn.TextVectorization(output_sequence_length=4, **settings)
        self.emb, self.fc = torch.nn.Embedding(10, 3), torch.nn.Linear(3, 2)

    def forward(self, text):
        return self.fc(self.emb(self.tokens(text)).mean(1))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    import keras

    model, folder = text_model(keras, output_sequence_length=4), tmp_path_factory.mktemp("text")
    rules = "{from: emb, to: emb, layer: embedding}, {from: fc, to: fc, layer: dense}"
    (folder / "without.yaml").write_text(f"version: 1\nrules: [{rules}]")
    (folder / "with.yaml").write_text(f"version: 1\nrules: [{rules}, {{from: words, to: tokens, layer: vocabulary}}]")
    saved(model, folder / "m.keras"), saved(model, folder / "exported")
    return model, folder


@pytest.mark.parametrize("name", ["m.keras", "exported"])
def test_a_vocabulary_is_carried_or_named(classifier, name, tmp_path):
    model, folder = classifier
    left = tf2torch.migrate(folder / name, folder / "without.yaml", tmp_path / "a.safetensors")
    assert any("words/vocabulary" in note for note in left.notes)
    carried = tf2torch.load_into(net := Net(), folder / name, folder / "with.yaml")
    assert not any("vocabulary" in note for note in carried.notes)
    assert net.tokens.get_vocabulary() == model.get_layer("words").get_vocabulary()
    inferred = tf2torch.infer_mapping(folder / name, Net())
    assert inferred and inferred.report.ok and "vocabulary" in inferred.text


def test_a_tflite_file_shows_its_vocabulary(classifier, tmp_path):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(classifier[1] / "exported"))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    (tmp_path / "m.tflite").write_bytes(converter.convert())
    with tf2torch.read(tmp_path / "m.tflite") as source:
        assert [t.shape for t in source.tensors.values() if t.role == "preprocessing"] == [(8,), (8,)]


class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.StringLookup(output_mode="multi_hot"), nn.StringLookup(output_mode="multi_hot")
        self.bins, self.norm = nn.Discretization(output_mode="one_hot"), nn.Normalization(1)
        self.fc = torch.nn.Linear(10, 2)

    def forward(self, color, city, age):
        return self.fc(torch.cat([self.a(color), self.b(city), self.bins(age), self.norm(age)], 1))


def test_map_asks_which_vocabulary_is_which(tmp_path):
    import keras

    layers, inputs = keras.layers, [keras.Input((1,), name=name, dtype="string") for name in ("color", "city")]
    features = [
        layers.StringLookup(vocabulary=words, output_mode="multi_hot", name=f"{x.name}_ids")(x)
        for x, words in zip(inputs, (["red", "blå"], ["a", "b"]), strict=True)
    ]
    inputs.append(age := keras.Input((1,), name="age"))
    features.append(layers.Discretization([30.0, 40.0], output_mode="one_hot")(age))
    features.append(layers.Normalization(mean=[40.0], variance=[90.0])(age))
    model = keras.Model(inputs, layers.Dense(2)(layers.Concatenate()(features)))
    source = saved(with_random_weights(model), tmp_path / "m.keras")
    assert tf2torch.infer_mapping(source, Table()).undecided == ("a", "b")
    assert not tf2torch.infer_mapping(source, Table(), hints=["city_ids=a"])
    assert tf2torch.infer_mapping(source, Table(), hints=["color_ids=a"]).report.ok


def test_a_module_that_numbers_its_tokens_otherwise_is_refused(classifier):
    net = Net()
    net.tokens = nn.StringLookup()
    with pytest.raises(tf2torch.Tf2TorchError, match="first token has the index 2"):
        tf2torch.load_into(net, classifier[1] / "m.keras", classifier[1] / "with.yaml")


def test_probes_find_what_plain_words_would_not(classifier, tmp_path):
    folder, trace = classifier[1], tmp_path / "m.trace"
    tf2torch.record(folder / "m.keras", trace)

    def verified(**settings):
        return tf2torch.verify(folder / "m.keras", folder / "with.yaml", Net(**settings), trace=trace)

    assert verified()
    assert not verified(standardize="lower")
    assert not verified(standardize=lambda text: re.sub(r"[!-/:-@\[-`{-~]", "", text.lower()))  # also lowers É
    assert not verified(split=str.split)  # also splits at a no-break space
    assert tf2torch.verify(folder / "exported", folder / "with.yaml", Net(), inputs=TEXTS)


def test_a_vocabulary_that_the_file_lacks_is_not_made_up(classifier, tmp_path):
    with zipfile.ZipFile(classifier[1] / "m.keras") as whole, zipfile.ZipFile(tmp_path / "m.keras", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: -8 if name.startswith("assets") else None])
    with tf2torch.read(tmp_path / "m.keras") as source:
        assert "does not hold what words learned" in source.notes[0]
    with pytest.raises(tf2torch.Tf2TorchError, match="does not hold its vocabulary"):
        ported(tmp_path / "m.keras")


class Records(tf.Module):
    """Parses tf.Example, and has a table from a file, one with values of its own, and a mutable one."""

    def __init__(self, file, odd=False):
        rng, lookup, self.odd = np.random.default_rng(0), tf.lookup, odd
        lines = lookup.TextFileInitializer(str(file), tf.string, -2, tf.int64, -1)
        self.words = lookup.StaticVocabularyTable(lines, 2)
        self.prices = lookup.StaticHashTable(lookup.KeyValueTensorInitializer(["b", "a"], [0.5, 7.0]), 1.0)
        self.codes = lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
        self.codes.insert(tf.constant([9, 4], tf.int64), tf.constant([1, 2], tf.int64))
        self.table, self.kernel = (tf.Variable(rng.normal(size=s).astype("float32")) for s in ((5, 2), (6, 2)))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def __call__(self, records):
        spec = {"word": tf.io.VarLenFeature(tf.string), "shop": tf.io.FixedLenFeature([1], tf.string)}
        x = tf.io.parse_example(records, spec | {"code": tf.io.FixedLenFeature([], tf.int64)})
        words = tf.nn.safe_embedding_lookup_sparse(self.table, self.words.lookup(x["word"]))
        prices = tf.cast(tf.strings.length(x["shop"]), tf.float32) if self.odd else self.prices.lookup(x["shop"])
        features = tf.concat([words, prices, tf.one_hot(self.codes.lookup(x["code"]), 3)], 1)
        return {"y": features @ self.kernel}


@pytest.mark.parametrize("odd", [False, True])
def test_a_model_that_parses_examples_starts_behind_the_parser(odd, tmp_path):
    (file := tmp_path / "words.txt").write_text("cat\nnaïve\ndog\n", encoding="utf-8")
    tf.saved_model.save(model := Records(file, odd), tmp_path / "m")
    rows, records = [("naïve", "a", 4), ("owl", "zzz", 5), ("dog", "b", 9)], []
    for word, shop, code in rows:
        features = (record := tf.train.Example()).features.feature
        features["word"].bytes_list.value.append(word.encode())
        features["shop"].bytes_list.value.append(shop.encode())
        features["code"].int64_list.value.append(code)
        records.append(record.SerializeToString())
    result = tf2torch.port(tmp_path / "m", tmp_path / "net")
    assert result
    given = {"word": [[row[0]] for row in rows], "code": [row[2] for row in rows]}
    if odd:
        given[result.fed_tensors[0]] = [[len(row[1])] for row in rows]
        assert ["a", "b"] in json.loads((result.folder / "preprocessing.json").read_text()).values()
    else:
        given["shop"] = [[row[1]] for row in rows]
    assert_close(imported(result.folder).predict(given)["y"], model(tf.constant(records))["y"])


@pytest.mark.skipif(not TAXI.exists(), reason="needs ../shared")
def test_the_taxi_model_loses_nothing(tmp_path):
    with tf2torch.read(TAXI) as source:
        learned = {path: source[path] for path, tensor in source.tensors.items() if tensor.role == "preprocessing"}
    for file in (TAXI / "assets").iterdir():
        assert file.read_bytes().splitlines() in [values.tolist() for values in learned.values()]
    assert sorted(values.size for values in learned.values() if values.dtype != object) == [*[1] * 6, 9, 10, 12, 12]
    result = tf2torch.port(TAXI, tmp_path / "net")
    assert result and not result.fed_tensors
    written = "".join((result.folder / name).read_text() for name in ("mapping.yaml", "preprocessing.json"))
    assert all(path.removesuffix("/vocabulary") in written for path in learned)


def test_a_file_that_tf_keras_cannot_reload(tmp_path):
    import tf_keras

    color, age = tf_keras.Input((1,), dtype="string", name="color"), tf_keras.Input((1,), name="age")
    lookup = tf_keras.layers.StringLookup(output_mode="one_hot")
    bins = tf_keras.layers.Discretization(num_bins=3, output_mode="one_hot")
    lookup.adapt(["red", "blå"])
    bins.adapt(np.arange(10, 80, dtype="float32"))
    joined = tf_keras.layers.Concatenate()([lookup(color), bins(age)])
    model = with_random_weights(tf_keras.Model([color, age], tf_keras.layers.Dense(2)(joined)))
    model.save(tmp_path / "m.keras")
    result, rows = tf2torch.port(tmp_path / "m.keras", tmp_path / "port"), {n: ROWS[n] for n in ("color", "age")}
    assert result and result.report, result
    (actual,) = imported(tmp_path / "port").predict(rows).values()
    np.testing.assert_allclose(actual, model([tf.constant(values) for values in rows.values()]), rtol=1e-5)


def test_an_id_that_no_float_can_hold(tmp_path):
    import keras

    code, age = keras.Input((1,), dtype="int64", name="code"), keras.Input((1,), name="age")
    lookup = keras.layers.IntegerLookup(vocabulary=[7, 2**40 + 1], output_mode="multi_hot")
    joined = keras.layers.Concatenate()([keras.layers.Normalization(mean=40, variance=90)(age), lookup(code)])
    model = with_random_weights(keras.Model({"code": code, "age": age}, keras.layers.Dense(2)(joined)))
    model.export(tmp_path / "saved", verbose=False)
    result = tf2torch.port(tmp_path / "saved", tmp_path / "port")
    assert result and result.report, result
    assert "float" not in result.report.interface[0]
