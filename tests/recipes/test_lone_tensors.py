"""A recipe takes a layer of one tensor under any name."""

import numpy as np
import pytest
from safetensors.torch import load_file

import tf2torch


@pytest.fixture
def migrated(tmp_path):
    def run(tensors, *rules):
        np.savez(tmp_path / "source.npz", **tensors)
        (tmp_path / "m.yaml").write_text("version: 1\nrules:\n" + "".join(f"  - {rule}\n" for rule in rules))
        summary = tf2torch.migrate(tmp_path / "source.npz", tmp_path / "m.yaml", tmp_path / "out.safetensors")
        return {key: value.numpy() for key, value in load_file(summary.output).items()}

    return run


@pytest.mark.parametrize("rule", ["from: layer1, to: m1", 'from: "layer{n}", to: "m{n}"'])
@pytest.mark.parametrize(
    ("recipe", "name", "shape", "expected"),
    [
        ("prelu", "weights", (1, 1, 1, 32), np.ravel),
        ("dense", "projection", (3, 4), np.transpose),
        ("conv", "filter", (3, 2, 4, 5), lambda kernel: kernel.transpose(3, 2, 0, 1)),
        ("embedding", "table", (7, 3), np.asarray),
        ("rms_norm", "gain", (6,), np.asarray),
    ],
)
def test_any_name_will_do(migrated, rng, rule, recipe, name, shape, expected):
    stored = rng.normal(size=shape).astype("float32")
    written = migrated({f"layer1/{name}": stored}, f"{{{rule}, layer: {recipe}}}")
    np.testing.assert_array_equal(written["m1.weight"], expected(stored))


def test_a_pattern_still_passes_over_layers_of_another_kind(migrated, rng):
    tensors = {"a/alpha": rng.normal(size=4), "b/weights": rng.normal(size=(1, 1, 1, 4))}
    written = migrated(tensors, *(f'{{from: "{{n}}", to: "{{n}}", layer: {kind}}}' for kind in ("prelu", "conv")))
    assert {key: value.shape for key, value in written.items()} == {"a.weight": (4,), "b.weight": (4, 1, 1, 1)}


@pytest.mark.parametrize(
    ("recipe", "name", "shape"), [("rms_norm", "beta", (4,)), ("conv", "depthwise_kernel", (3, 3, 4, 1))]
)
def test_a_name_that_means_another_weight_is_refused(migrated, rng, recipe, name, shape):
    with pytest.raises(tf2torch.MappingError, match="does not fit"):
        migrated({f"layer/{name}": rng.normal(size=shape)}, f"{{from: layer, to: m, layer: {recipe}}}")
