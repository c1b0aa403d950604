import numpy as np
import pytest

import tf2torch
from tf2torch.frontends.trace import Trace


@pytest.mark.parametrize("name", ["net.weights.json", "renamed.json"])
def test_sharded_keras_weights_record_as_the_single_file_does(tmp_path, name):
    keras = pytest.importorskip("keras", minversion="3.10")

    def build():
        return keras.Sequential([keras.Input((40,)), keras.layers.Dense(40), keras.layers.Dense(40)])

    trained, rng = build(), np.random.default_rng(0)
    trained.set_weights([rng.normal(size=weight.shape) for weight in trained.weights])
    trained.save_weights(tmp_path / "whole.weights.h5")
    trained.save_weights(tmp_path / "net.weights.json", max_shard_size=8e-6)
    assert len(list(tmp_path.glob("net_*.weights.h5"))) > 1
    index = (tmp_path / "net.weights.json").rename(tmp_path / name)

    whole, sharded = (
        Trace(tf2torch.record(source, tmp_path / f"{source.name}.trace", tf_model=build()))
        for source in (tmp_path / "whole.weights.h5", index)
    )
    assert len(sharded.weights) == 4
    assert [w.fingerprint for w in sharded.weights.values()] == [w.fingerprint for w in whole.weights.values()]
