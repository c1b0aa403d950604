"""The preprocessing modules equal both generations of Keras exactly, on random settings and awkward text."""

import pickle
import random

import numpy as np
import pytest
import tensorflow as tf
import torch
from safetensors.torch import load, save

from tf2torch import nn

PIECES = [*"abAB z!?'_-[]\\\t\n\r\x0b\x0c\x00\x1c\x85\xa0éÉßİ猫。😀\u2003\u0301", "the", "The ", " cat", "[UNK]", "  "]
MODES = ["int", "one_hot", "multi_hot", "count"]
TRIALS = 40


def text(rng, most=3):
    return "".join(rng.choices(PIECES, k=rng.randint(0, most)))


def drawn(draw, shape, dtype=object):
    return np.array([draw() for _ in range(int(np.prod(shape)))], dtype).reshape(shape)


def shape_for(rng, keras, mode):
    shapes = [(5,), (4, 1)]
    if mode != "one_hot" or keras.__name__ == "keras":
        shapes.append((3, 4))
    if mode == "int" or keras.__name__ == "keras":
        shapes.append((2, 3, 2))
    return rng.choice(shapes)


def assert_same(keras, kind, settings, *inputs, **call):
    """Also after the state has gone through safetensors, into a module that was built without it."""
    given = [tf.constant(x) for x in inputs]
    expected = np.asarray(getattr(keras.layers, kind)(**settings)(given if len(given) > 1 else given[0], **call))
    module = getattr(nn, kind)(**settings)
    empty = getattr(nn, kind)(
        **{key: value for key, value in settings.items() if key not in ("vocabulary", "idf_weights", "bin_boundaries")}
    )
    empty.load_state_dict(load(save(module.state_dict())))
    ours = [x.tolist() if x.dtype == object else torch.from_numpy(x) for x in inputs]
    for one in (module, pickle.loads(pickle.dumps(empty))):
        actual = np.asarray(one(ours if len(ours) > 1 else ours[0], **{k: torch.tensor(v) for k, v in call.items()}))
        if expected.dtype == object:
            actual = np.array([item.encode() for item in actual.flat], object).reshape(actual.shape)
        assert actual.shape == expected.shape and (actual == expected).all(), (settings, inputs)


def vocabulary_settings(rng, tokens, special, mode):
    settings = {"vocabulary": [*special, *tokens] if rng.random() < 0.5 else tokens, "output_mode": mode}
    if mode == "tf_idf":
        settings["idf_weights"] = [rng.random() for _ in settings["vocabulary"]]
    if mode != "int" and rng.random() < 0.3:
        settings |= {"pad_to_max_tokens": True, "max_tokens": len(tokens) + 9}
    return settings


@pytest.mark.parametrize("kind", ["StringLookup", "IntegerLookup"])
def test_lookups(keras, kind):
    rng, is_text = random.Random(0), kind == "StringLookup"
    for trial in range(TRIALS):
        mode, buckets = [*MODES, "tf_idf"][trial % 5], rng.choice([0, 1, 2, 7])
        mask, unknown = rng.choice([None, "", "é"] if is_text else [None, 0, 5]), "[UNK]" if is_text else -1
        pool = [text(rng) if is_text else rng.choice([rng.randint(-9, 9), rng.getrandbits(62)]) for _ in range(16)]
        # Keras keeps its vocabulary in a NumPy array, which drops a trailing NUL.
        tokens = [t for t in dict.fromkeys(pool[:8]) if t not in (mask, unknown) and not str(t).endswith("\0")]
        special = [mask] * (mask is not None and mode == "int") + [unknown] * buckets
        settings = vocabulary_settings(rng, tokens, special, mode) | {"mask_token": mask, "num_oov_indices": buckets}
        if keras.__name__ == "keras" and rng.random() < 0.5:
            settings |= {"salt": rng.choice([None, 3, [1, 2]])} | ({} if is_text else {"oov_method": "farmhash"})
        choices = [*(pool if buckets else tokens), *([] if mask is None else [mask] * 2)]
        x = drawn(lambda: rng.choice(choices), shape_for(rng, keras, mode), object if is_text else "int64")  # noqa: B023
        assert_same(keras, kind, settings, x)
        if mode == "int":
            assert_same(keras, kind, settings | {"invert": True}, np.arange(-1, 20))


def test_text_vectorization(keras):
    rng = random.Random(1)
    for trial in range(2 * TRIALS):
        mode, split = ["int", "multi_hot", "count", "tf_idf"][trial % 4], rng.choice(["whitespace", "character", None])
        mode = "one_hot" if split is None and trial % 8 == 1 and keras.__name__ == "keras" else mode
        settings = {
            "standardize": rng.choice(["lower_and_strip_punctuation", "lower", "strip_punctuation", None]),
            "split": split,
            "ngrams": None if mode == "one_hot" else rng.choice([None, None, 2, (1, 3), (2,)]),
        }
        shape = rng.choice([(6,), (6, 1)] if split else [(6, 1)] if mode == "one_hot" else [(6,), (3, 4)])
        x = drawn(lambda: text(rng, 12 if split else 2), shape)  # noqa: B023
        seen = keras.layers.TextVectorization(**settings)._preprocess(tf.constant(x))
        found = [token.decode() for token in np.ravel(getattr(seen, "flat_values", seen))]
        tokens = [t for t in dict.fromkeys(["the", *found[::2]]) if t not in ("", "[UNK]") and not t.endswith("\0")]
        settings |= vocabulary_settings(rng, tokens, ["", "[UNK]"][mode != "int" :], mode)
        if mode == "int":
            settings["output_sequence_length"] = rng.choice([None, 2, 30])
        assert_same(keras, "TextVectorization", settings, x)


def test_bytes_that_are_not_utf8(keras):
    x = np.array([b"A\xff b\xe7\x8c", b"\xc3 \xf0\x9f\x98!a"], object)
    for split in ("whitespace", "character"):
        assert_same(keras, "TextVectorization", {"vocabulary": ["a", "b", "\ufffd"], "split": split}, x)
    assert_same(keras, "Hashing", {"num_bins": 1000}, x)


def test_hashing(keras):
    rng = random.Random(2)
    for trial in range(TRIALS):
        mode, is_text = MODES[trial % 4], rng.random() < 0.6
        shape, bins = shape_for(rng, keras, mode), rng.choice([1, 2, 17, *([2**40] if mode == "int" else [])])
        words = drawn(lambda: text(rng, rng.choice([1, 9, 90])), shape)
        numbers = drawn(lambda: rng.choice([0, -3, rng.getrandbits(63)]), shape, "int64")
        settings = {"num_bins": bins, "output_mode": mode, "salt": rng.choice([None, None, 7, [133, 2**40]])}
        settings["mask_value"] = rng.choice([None, "" if is_text else 0])
        assert_same(keras, "Hashing", settings, words if is_text else numbers)
        if mode in MODES[:2] and shape in ((5,), (4, 1)):
            crossed = rng.sample([words, numbers, words[::-1]], rng.choice([2, 3]))
            assert_same(keras, "HashedCrossing", {"num_bins": bins, "output_mode": mode}, *crossed)


def test_discretization_and_category_encoding(keras):
    rng = random.Random(3)
    for trial in range(TRIALS):
        mode = MODES[trial % 4]
        edges, shape = sorted(rng.choice([1.0, rng.gauss(0, 3)]) for _ in range(5)), shape_for(rng, keras, mode)
        dtype = rng.choice(["float32", "float32", "int64"])
        odd = [np.nan, np.inf, -np.inf] if dtype == "float32" else []
        x = drawn(lambda: rng.choice([*edges, *odd, rng.gauss(0, 3)]), shape, dtype)  # noqa: B023
        assert_same(keras, "Discretization", {"bin_boundaries": edges, "output_mode": mode}, x)
        if mode != "int":
            ids = drawn(lambda: rng.randrange(8 if keras.__name__ == "keras" else 6), shape, "int64")
            call = {"count_weights": drawn(lambda: rng.randrange(9) / 4, shape, "float32")} if trial % 8 == 3 else {}
            assert_same(keras, "CategoryEncoding", {"num_tokens": 6, "output_mode": mode}, ids, **call)


@pytest.mark.parametrize("invert", [False, True])
def test_normalization(keras, invert):
    x = np.random.default_rng(0).normal(5, 30, (50, 4)).astype("float32")
    x[:, 0] = 2  # its variance is zero
    layer, module = keras.layers.Normalization(invert=invert), nn.Normalization(4, invert)
    layer.adapt(x)
    module.load_state_dict({name: torch.tensor(np.ravel(getattr(layer, name))) for name in ("mean", "variance")})
    np.testing.assert_array_equal(module(torch.from_numpy(x + 1)), layer(x + 1))


def test_another_vocabulary_replaces_the_first():
    module = nn.StringLookup(vocabulary=["a", "b"])
    assert module(["b"]).tolist() == [2]
    module.load_state_dict(nn.StringLookup(vocabulary=["b", "a"]).state_dict())
    assert module(["b"]).tolist() == [1] and module.get_vocabulary() == ["[UNK]", "b", "a"]


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="has no vocabulary"):
        nn.TextVectorization()(["a"])
    with pytest.raises(ValueError, match="not in the vocabulary"):
        nn.StringLookup(vocabulary=["a"], num_oov_indices=0)(["b"])
    with pytest.raises(TypeError, match="Expected strings"):
        nn.StringLookup(vocabulary=["a"])([1])
