import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf2torch
from tests.support import (
    ROOT,
    assert_same_bits,
    assert_same_tensors,
    migrated,
    random_tensors,
    save_named,
    save_objects,
    write_mapping,
)


@pytest.fixture
def stored(tmp_path, rng):
    def save(shapes):
        tensors = random_tensors(rng, shapes)
        return save_named(tmp_path / "m", tensors), tensors

    return save


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ('rearrange: "a b -> b a"', lambda w: w.T),
        ('rearrange: "... a b -> ... 1 (b a)"', lambda w: w.T.reshape(1, -1)),
        (
            'rearrange: {pattern: "a (h d) -> h a d", sizes: {h: 2}}',
            lambda w: w.reshape(4, 2, 3).swapaxes(0, 1),
        ),
        ("flip: [0, -1]", lambda w: w[::-1, ::-1]),
        ("select: {axis: 1, indices: [5, 0, 0]}", lambda w: w[:, [5, 0, 0]]),
        ("select: {axis: 0, drop: [0, -1], size: 4}", lambda w: w[1:3]),
        ("select: {axis: -1, start: 1}", lambda w: w[:, 1:]),
        ("cast: float16", lambda w: w.astype("float16")),
        ("scale: -2.5e-1", lambda w: w * np.float32(-0.25)),
        ("add: 1", lambda w: w + np.float32(1)),
        (
            "pad: {axis: 0, before: 1, after: 2, value: 7}",
            lambda w: np.pad(w, [(1, 2), (0, 0)], constant_values=7),
        ),
        ("split: {axis: 1, sizes: [2, 4]}}, {concat: 1", lambda w: w),
        ("split: {axis: 1, parts: 2}}, {stack: 0", lambda w: np.stack(np.split(w, 2, 1))),
    ],
)
def test_op(stored, op, expected):
    prefix, tensors = stored({"w": (4, 6)})
    assert_same_bits(migrated(prefix, f"rules: [{{from: w, to: w, ops: [{{{op}}}]}}]")["w"], expected(tensors["w"]))


def test_as_makes_a_layer_of_loose_tensors(stored):
    prefix, tensors = stored({"Variable": (3,), "Variable_1": (4, 3)})
    result = migrated(prefix, "rules: [{from: [Variable, Variable_1], as: [bias, kernel], to: fc, layer: dense}]")
    assert_same_tensors(result, {"fc.weight": tensors["Variable_1"].T, "fc.bias": tensors["Variable"]})
    with pytest.raises(tf2torch.MappingError, match="`as`"):
        migrated(prefix, "rules: [{from: [Variable, Variable_1], as: [kernel], to: fc, layer: dense}]")


def test_layers_join_and_split(stored):
    prefix, t = stored({f"l{i}/{p}/{n}": s for i in (0, 1) for p in "qk" for n, s in [("w", (3, 2)), ("b", (2,))]})
    result = migrated(
        prefix,
        """
        rules:
          - {from: ["l{i}/q", "l{i}/k"], to: "qk.{i}", layer: dense, ops: [{concat: 0}]}
          - {from: l1/q, to: [top, bottom], layer: dense, ops: [{split: 0}]}
          - {from: l0/k, to: part, layer: dense, ops: {weight: [{flip: 1}]}, omit: bias}
        """,
    )
    assert_same_bits(result["qk.1.weight"], np.concatenate([t["l1/q/w"].T, t["l1/k/w"].T]))
    assert_same_bits(result["qk.0.bias"], np.concatenate([t["l0/q/b"], t["l0/k/b"]]))
    assert_same_bits(result["bottom.weight"], t["l1/q/w"].T[1:])
    assert_same_bits(result["part.weight"], t["l0/k/w"].T[:, ::-1])
    assert "part.bias" not in result


@pytest.mark.parametrize(
    ("rule", "pairs"),
    [
        ('{from: "b_{i:int}/w", to: "b.{2*i+1}"}', {"b_000/w": "b.1", "b_012/w": "b.25"}),
        ('{from: "dense{i:suffix}/w", to: "fc{i}"}', {"dense/w": "fc0", "dense_3/w": "fc3"}),
        ('{from: "{n:names}/w", to: "{names[n]}"}', {"on/w": "yes", "010/w": "0"}),
        ('{from: "{n}/w", to: "{n}"}', {"010/w": "010", "no/w": "no", "层/w": "层"}),
        ('{from: "top/{rest:**}", to: "{rest}"}', {"top/a/b/c": "a.b.c", "top/d": "d"}),
        ('{from: "**/{left|right}/{n}", to: "{n}"}', {"x/y/left/a": "a", "right/b": "b"}),
        ('{from: "{i}/x_{i}", to: "{i}"}', {"1/x_1": "1"}),
        ("{from: {n}, to: {n}}", {"w": "w"}),
        (
            "{from: 010, to: on}, {from: no, to: 0}, {from: null, to: 1.10}",
            {"010": "on", "no": "0", "null": "1.10"},
        ),
    ],
)
def test_captures(stored, rule, pairs):
    prefix, tensors = stored(dict.fromkeys([*pairs, "b_norm/x/w", "1/x_2"], (2,)))
    mapping = f"ignore: [b_norm/**, 1/x_2]\ntables: {{names: {{on: yes, 010: 0}}}}\nrules: [{rule}]"
    assert_same_tensors(migrated(prefix, mapping), {key: tensors[path] for path, key in pairs.items()})


def test_block_that_uses_itself(stored):
    prefix, tensors = stored({"n/w": (1,), "n/in/w": (1,), "n/in/in/core": (1,)})
    mapping = """
        blocks:
          level: [{from: w, to: w}, {from: in, to: low, block: level}, {from: core, to: core}]
        rules: [{from: n, to: net, block: level}]
        """
    keys = ["net.w", "net.low.w", "net.low.low.core"]
    assert_same_tensors(migrated(prefix, mapping), dict(zip(keys, tensors.values(), strict=True)))


def test_constants(stored):
    prefix, tensors = stored({"w": (2, 3)})
    mapping = """
        rules:
          - {from: w, to: w}
          - {from: w, to: zeros, ops: [{fill: 0}]}
          - {to: steps, constant: 7}
          - {to: mean, constant: {value: [0.5, 1], shape: [2, 1], dtype: float16}}
        """
    made = {"zeros": np.zeros((2, 3), "f4"), "steps": np.int64(7), "mean": np.float16([[0.5], [1]])}
    assert_same_tensors(migrated(prefix, mapping), tensors | made)


def test_include_override_and_layouts(stored, tmp_path):
    prefix, tensors = stored({"new/a": (2,), "new/b": (2,)})
    base = """
        layouts:
          - {name: old, when: old, rules: [{from: "old/{n}", to: "{n}"}]}
          - {name: new, when: new, rules: [{from: "new/{n}", to: "{n}"}]}
        rules: [{from: absent, to: c, optional: true}]
        """
    write_mapping(tmp_path, base, "base.yaml")
    result = migrated(prefix, "include: base.yaml\nrules: [{from: new/b, to: b, ops: [{flip: 0}], override: yes}]")
    assert_same_tensors(result, {"a": tensors["new/a"], "b": tensors["new/b"][::-1]})


def test_captures_pick_layers_by_kind_and_leave_state(stored):
    shapes = {"a/kernel": (2, 3), "b/kernel": (1, 2, 3), "scale": (), "global_step": ()}
    mapping = "rules:\n" + "\n".join(
        f'- {{from: "{{n}}", to: "{{n}}"{more}}}' for more in (", layer: dense", ", layer: conv", "")
    )
    assert sorted(migrated(stored(shapes)[0], mapping)) == ["a.weight", "b.weight", "scale"]


def test_shared_layer_matches_once_per_use_and_keras_numbering_once(tmp_path):
    layer = tf_keras.layers.Dense(2)
    model = tf_keras.Sequential([tf_keras.Input((2,)), tf_keras.layers.ReLU(), layer])
    prefix = save_objects(tmp_path / "m", model=model, uses=[layer, layer])
    mapping = 'rules: [{from: "{top:model|uses}/{n}", to: "{top}.{n}", layer: dense, omit: bias}]\nignore: "**/bias"'
    assert sorted(migrated(prefix, mapping)) == [
        "model.layer_with_weights-0.weight",
        "uses.0.weight",
        "uses.1.weight",
    ]


def test_ignore_does_not_leak_through_a_reference_to_the_model(tmp_path):
    net = tf.Module()
    net.w, net.head = tf.Variable([1.0]), tf.Module()
    net.head.w, net.head.model, net.kept = tf.Variable([2.0]), net, tf.Variable([3.0])
    with pytest.raises(tf2torch.MappingError, match=r"1 weight of the source is not mapped:\s+net/w "):
        migrated(save_objects(tmp_path / "m", net=net), "ignore: [net/head/**]\nrules: [{from: net/kept, to: k}]")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_files_as_editors_save_them(stored, tmp_path, encoding, newline):
    prefix, _ = stored({"größe/w": (2,)})
    text = "---\nversion: 1\nrules:\n  - &a {from: größe/w, to: 重み}\n  - {<<: *a, to: b}\n"
    (tmp_path / "é.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert tf2torch.migrate(prefix, tmp_path / "é.yaml", dry_run=True).keys == ("重み", "b")


def test_released_sample_still_gives_its_result(stored):
    shapes = {"model/stem/conv/kernel": (3, 3, 2, 4), "model/blocks/0/dense/kernel": (4, 2), "cls/bias": (2,)}
    shapes |= {f"model/stem/norm/{name}": (4,) for name in ("gamma", "beta", "moving_mean", "moving_variance")}
    shapes |= {"model/position": (5, 4), "model/head/kernel": (1, 1, 4, 5), "model/gate/kernel": (2, 4)}
    prefix, t = stored(shapes | {f"attn/{name}/kernel": (4, 4) for name in "qkv"})
    result = migrated(prefix, f"include: {ROOT / 'tests/samples/mapping-v1.yaml'}")
    assert len(result) == 13
    assert_same_bits(result["head.weight"], t["model/head/kernel"].transpose(3, 2, 0, 1)[::-1][1:4])
    assert_same_bits(result["attn.qkv.weight"], np.concatenate([t[f"attn/{n}/kernel"] for n in "qkv"], 1).T)
    assert_same_bits(result["layers.1.fc.weight"], t["model/blocks/0/dense/kernel"].T)
    assert_same_bits(result["right.weight"], 2 * t["model/gate/kernel"].T[2:])


def test_a_path_that_is_also_another_layers_name_gets_a_note(tmp_path):
    first, second = tf_keras.layers.Dense(1, name="b"), tf_keras.layers.Dense(1, name="a")
    second(first(tf.ones((1, 1))))
    mapping = write_mapping(tmp_path, 'rules: [{from: "{n}", to: "{n}", layer: dense}]')
    (note,) = tf2torch.migrate(save_objects(tmp_path / "m", a=first, b=second), mapping, dry_run=True).notes
    assert "also another layer's name: a (also a/" in note


def test_a_wildcard_passes_over_layers_of_slots(tmp_path, rng):
    model = tf_keras.Sequential([tf_keras.layers.Dense(3, name="fc", input_shape=(2,))])
    model.compile("adam", "mse")
    model.train_on_batch(rng.normal(size=(4, 2)), rng.normal(size=(4, 3)))
    model.save(tmp_path / "m.h5")
    result = migrated(tmp_path / "m.h5", 'rules: [{from: "**{n:fc|out}", to: "{n}", layer: dense}]')
    assert set(result) == {"fc.weight", "fc.bias"}
    np.testing.assert_array_equal(result["fc.weight"], model.get_weights()[0].T)
