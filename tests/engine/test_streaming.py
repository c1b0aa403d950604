"""The engine against plain NumPy, with budgets so small that every tensor is cut into tiles."""

import subprocess
import sys
import zipfile
import zlib
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tf2torch
from tests.support import assert_same_bits, flip_bit, save_named, write_mapping
from tf2torch import engine
from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.dtypes import DTYPES
from tf2torch.engine.run import reads_for, tiles
from tf2torch.plan import Target, build, kernels
from tf2torch.plan.arithmetic import checked_cast
from tf2torch.plan.blocked_copy import contiguous, copy_into
from tf2torch.plan.expr import Held
from tf2torch.readers.shared_checksum import CoveredStorage, SharedChecksum
from tf2torch.readers.storage import RawStorage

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


EDGES = [
    0,
    1,
    0x7FFF,
    0x8000,
    0x18000,
    0x33000000,
    0x477FEFFF,
    0x477FF000,
    0x7F7F7FFF,
    0x7F7F8000,
    0x7F800000,
    0x7F800001,
]


@pytest.mark.usefixtures("either_kernels")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@settings(max_examples=150)
@given(st.integers(1, 700), st.sampled_from(EDGES) | st.integers(0, 2**31 - 1), st.booleans(), st.integers(0, 2**32))
def test_casts_give_numpys_bits_or_refuse_an_overflow(dtype, size, odd_one, is_negative, seed):
    rng = np.random.default_rng(seed)
    bits = rng.integers(0, 0x477F0000 if dtype == "float16" else 0x7F7F0000, size, "uint32")
    bits[::3] &= 0xFFFFF000 if dtype == "float16" else 0xFFFF8000  # ties, and values that need no rounding
    bits |= rng.integers(0, 2, size, "uint32") << 31
    bits[rng.integers(size)] = odd_one | is_negative << 31
    values, new = bits.view("float32"), DTYPES[dtype]
    with np.errstate(all="ignore"):
        expected = values.astype(new.numpy)
        overflows = (np.isfinite(values) & np.isinf(expected)).any()
    value = build.cast(Held(values.shape, DTYPES["float32"], "w", values), new)
    for to_file in (False, True):
        found = []
        sink = engine.Visitor(lambda key, box, part, found=found: found.append(part.tobytes()))
        with pytest.raises(tf2torch.CheckError, match="would overflow") if overflows else nullcontext():
            engine.run([Target("t", value)], sink, to_file=to_file)
        assert found == ([] if overflows else [expected.tobytes()])


@pytest.mark.parametrize("stored_as", ["float32", ml_dtypes.bfloat16])
def test_bfloat16_is_written_without_ml_dtypes(tmp_path, rng, stored_as):
    if kernels.compiled is None:
        pytest.skip("installed without a C compiler")
    shapes = {"fc/kernel": (300, 700), "fc/bias": (700,)}
    tensors = {key: rng.normal(size=shape).astype("float32").astype(stored_as) for key, shape in shapes.items()}
    mapping = write_mapping(tmp_path, "rules: [{from: fc, to: fc, layer: dense}]")
    script = "import sys; sys.modules.update(ml_dtypes=None); from tf2torch.cli import run; run()"
    arguments = ["migrate", save_named(tmp_path / "m", tensors), "--mapping", mapping, "-o", tmp_path / "out.pt"]
    subprocess.run([sys.executable, "-c", script, *arguments, "--dtype", "bfloat16"], check=True)
    found = torch.load(tmp_path / "out.pt")
    for key, array in (("fc.weight", tensors["fc/kernel"].T), ("fc.bias", tensors["fc/bias"])):
        assert found[key].dtype == torch.bfloat16
        assert_same_bits(found[key].view(torch.int16).numpy(), array.astype(ml_dtypes.bfloat16).view("int16"))


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_batches_of_small_tensors_keep_values_and_checksums(tmp_path, rng, output):
    shapes, dtypes = [(), (0, 3), (3,), (5, 7), (40, 50), (130, 130)], ["float32", "int8", "float64", "float16"]
    tensors = {f"t{n}": (rng.normal(size=shapes[rng.integers(6)]) * 9).astype(rng.choice(dtypes)) for n in range(1200)}
    tensors["t500"] = rng.normal(size=4)
    source = save_named(tmp_path / "m", tensors)
    mapping = write_mapping(
        tmp_path, 'rules: [{from: "t{i}0", to: "t{i}0"}, {from: "t{i}{j:1|2|3}", to: "t{i}{j}"}]\nignore: ["*"]'
    )
    tf2torch.migrate(source, mapping, tmp_path / output)
    found = tf2torch.read(tmp_path / output)
    assert len(found) == 4 * 119
    for key, array in found.items():
        assert_same_bits(array, np.asarray(tensors[key]))
    assert output != "out.pt" or zipfile.ZipFile(tmp_path / output).testzip() is None
    data = tmp_path / "m.data-00000-of-00001"
    flip_bit(data, data.read_bytes().index(tensors["t500"].tobytes()))
    with pytest.raises(tf2torch.SourceError, match="t500: checksum mismatch"):
        tf2torch.migrate(source, mapping, tmp_path / output, force=True)


@pytest.mark.parametrize("damaged", [None, "large", "small", "ignored", "between"])
def test_a_postponed_checksum_covers_every_byte(tmp_path, rng, damaged):
    spans = {"large": (100, 400_000), "small": (400_100, 50), "ignored": (400_150, 300_000), "next": (700_200, 300_000)}
    data, path = rng.bytes(1_000_300), tmp_path / "file"
    path.write_bytes(data)
    shared = SharedChecksum(path, 10, len(data) - 20, zlib.crc32, zlib.crc32(data[10:-10]))
    if damaged:
        flip_bit(path, spans.get(damaged, (700_150,))[0] + 7)
    targets = []
    for name, (offset, size) in spans.items():
        storage = CoveredStorage(RawStorage(path, offset, (size,), DTYPES["uint8"]), shared)
        if name != "ignored":
            targets.append(Target(name, build.source(Tensor(name, (size,), DTYPES["uint8"], storage))))
    found = {}
    with pytest.raises(tf2torch.SourceError, match="checksum mismatch") if damaged else nullcontext():
        engine.run(targets, engine.Visitor(lambda key, box, part: found.update({key: part.tobytes()})), to_file=True)
    assert damaged or found == {t.key: data[spans[t.key][0] : sum(spans[t.key])] for t in targets}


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
