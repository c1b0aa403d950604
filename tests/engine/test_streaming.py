"""The engine against plain NumPy, with budgets so small that every tensor is cut into tiles."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tf2torch
from tests.support import assert_same_bits, flip_bit, save_named, write_mapping
from tf2torch import engine
from tf2torch.common import boxes
from tf2torch.common.dtypes import DTYPES
from tf2torch.engine.run import reads_for, tiles
from tf2torch.plan import Target, build, kernels
from tf2torch.plan.arithmetic import checked_cast
from tf2torch.plan.blocked_copy import contiguous, copy_into

DTYPE = st.sampled_from(["float32", "float16", "float64", "int8", "int64", "complex128", ml_dtypes.bfloat16])


def stored(folder, array):
    return build.source(tf2torch.read(save_named(folder / "m", {"w": array})).tensors["w"])


def streamed(value, budget):
    result, writes = np.zeros(value.shape, value.dtype.numpy), np.zeros(value.shape, int)

    def store(key, box, values):
        result[boxes.index(box)] = values
        writes[boxes.index(box)] += 1

    engine.run([Target("t", value)], engine.Visitor(store), budget=budget, workers=2)
    assert (writes == 1).all()
    return result


def draw_shape_of_size(data, size):
    shape = []
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def draw_op(data, value, array):
    axis = data.draw(st.integers(0, array.ndim - 1))
    size = array.shape[axis]
    match data.draw(st.sampled_from(["permute", "reshape", "flip", "select", "stride", "concat", "cast"])):
        case "permute":
            order = data.draw(st.permutations(range(array.ndim)))
            return build.permute(value, order), array.transpose(order)
        case "reshape":
            shape = draw_shape_of_size(data, array.size)
            return build.reshape(value, shape), array.reshape(shape)
        case "flip":
            return build.flip(value, axis), np.flip(array, axis)
        case "select":
            indices = data.draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=9))
            return build.take(value, axis, indices), array.take(indices, axis)
        case "stride":
            indices = range(data.draw(st.integers(0, size - 1)), size, data.draw(st.integers(1, 3)))
            return build.take(value, axis, indices), array.take(indices, axis)
        case "concat":
            joined = np.concatenate([np.flip(array, 0), array], axis)
            return build.concat([build.flip(value, 0), value], axis), joined
    if array.dtype.kind == "c":
        return value, array
    return build.cast(value, DTYPES["float16"]), array.astype("float32").astype("float16")


@settings(max_examples=250)
@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=4),
    DTYPE,
    st.sampled_from([256, 2048, 1 << 20]),
    st.data(),
)
def test_any_chain_of_ops_equals_numpy(tmp_path_factory, shape, dtype, budget, data):
    array = (np.random.default_rng(0).normal(size=shape) * 30).astype("float32").astype(dtype)
    value = stored(tmp_path_factory.mktemp("engine"), array)
    for _ in range(data.draw(st.integers(0, 4))):
        value, array = draw_op(data, value, array)
    assert_same_bits(streamed(value, budget), array)


@pytest.fixture(params=["compiled", "numpy"])
def either_kernels(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernels, "compiled", None)
    elif kernels.compiled is None:
        pytest.skip("installed without a C compiler")


@pytest.mark.usefixtures("either_kernels")
def test_float16_rounds_as_torch_does(rng):
    halves = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [1e-40]], dtype="float32")
    values *= rng.choice([-1, 1], len(values)).astype("float32")
    assert_same_bits(checked_cast(values, DTYPES["float32"], DTYPES["float16"]), torch.tensor(values).half().numpy())


@pytest.mark.usefixtures("either_kernels")
@settings(max_examples=150)
@given(st.lists(st.sampled_from([1, 3, 9, 32, 65, 130, 517]), min_size=2, max_size=5), DTYPE, st.data())
def test_blocked_copy_equals_numpy(shape, dtype, data):
    while np.prod(shape) > 1_000_000:
        shape[np.argmax(shape)] //= 4
    array = np.frombuffer(np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype)
    view = array.reshape(shape).transpose(data.draw(st.permutations(range(len(shape)))))
    cuts = st.sampled_from([slice(None), slice(None), slice(None, None, -1), slice(-40, None), slice(None, None, 2)])
    view = view[tuple(data.draw(cuts) for _ in shape)]
    assert_same_bits(contiguous(view), np.ascontiguousarray(view))
    # Into part of a larger array, as a concatenation does.
    axis = data.draw(st.integers(0, view.ndim - 1))
    expected = np.concatenate([np.zeros_like(view), view], axis)
    joined = np.zeros(expected.shape, dtype)
    copy_into(np.split(joined, 2, axis)[1], view)
    assert_same_bits(joined, expected)


@pytest.mark.parametrize("budget", [1 << 18, 1 << 26], ids=["in tiles", "whole"])
def test_checksum_holds_however_a_tensor_is_read(tmp_path, rng, budget):
    array = rng.normal(size=(700, 1100)).astype("float32")
    value = build.permute(stored(tmp_path, array), (1, 0))
    assert_same_bits(streamed(value, budget), array.T)
    flip_bit(tmp_path / "m.data-00000-of-00001", 2_000_000)
    value = build.permute(build.source(tf2torch.read(tmp_path / "m").tensors["w"]), (1, 0))
    with pytest.raises(tf2torch.SourceError, match="w: checksum mismatch"):
        streamed(build.take(value, 1, range(5)), budget)  # the bad byte is outside what is kept


@pytest.mark.parametrize("shape", [(32768, 32768), (3, 3, 8192, 8192), (2, 500_000_000), (500_000_000, 2)])
def test_tiles_of_a_huge_kernel_fit_the_budget(shape):
    tensor = tf2torch.checkpoint.Tensor("w", shape, DTYPES["float32"], None)
    value = build.permute(build.source(tensor), range(len(shape))[::-1])
    cut = tiles(value, 64 << 20)
    assert sum(map(boxes.volume, cut)) == tensor.size
    assert all(sum(4 * boxes.volume(box) for _, box in reads_for(value, tile, 64 << 20)) <= 64 << 20 for tile in cut)


def test_small_tensors_from_and_into_many_files(tmp_path, rng):
    tensors = {f"t{n}": rng.normal(size=(3, 5)).astype("float32") for n in range(40)}
    mapping = write_mapping(tmp_path, 'rules: [{from: "{name}", to: "{name}"}]')
    tf2torch.migrate(save_named(tmp_path / "m", tensors), mapping, tmp_path / "one", max_shard_size=60)
    tf2torch.migrate(tmp_path / "one", mapping, tmp_path / "two.pt")
    for key, value in torch.load(tmp_path / "two.pt").items():
        assert_same_bits(value.numpy(), tensors.pop(key))
    assert not tensors


@pytest.mark.parametrize("count", [3, 2000])
@pytest.mark.parametrize(("shape", "axis"), [((4_000_000, 256), 0), ((30_000, 30_000), 0), ((4096, 250_000), 1)])
def test_a_selection_from_a_huge_table_fits_the_budget(rng, shape, axis, count):
    tensor = tf2torch.checkpoint.Tensor("w", shape, DTYPES["float32"], None)
    value = build.take(build.source(tensor), axis, rng.choice(shape[axis], count, replace=False).tolist())
    for tile in tiles(value, 64 << 20):
        # Tiles are sized on three samples, so others may be somewhat larger.
        assert sum(4 * boxes.volume(box) for _, box in reads_for(value, tile, 64 << 20)) <= 96 << 20


@pytest.mark.parametrize("axis", [0, 1])
def test_positions_that_are_read_apart(tmp_path, rng, axis):
    array = rng.normal(size=(40, 30_000) if axis else (30_000, 40)).astype("float32")
    chosen = [29_000, 3, 14_000, 4, 3, 29_999, 14_010]
    value = build.take(stored(tmp_path, array), axis, chosen)
    assert len(value.needs(boxes.whole(value.shape))) == 3
    assert_same_bits(streamed(value, 1 << 20), array.take(chosen, axis))
