"""Mutate one file of a valid source, then use the source as a user would."""

import contextlib
import io
import json
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import hypothesis
from hypothesis import strategies as st

import tf2torch
from tf2torch.listing import keys
from tf2torch.readers import table

# Each target is a folder of seeds; every subfolder of it is one valid source.
TARGETS = (
    "bundle", "v1_checkpoint", "graph_def", "tflite", "tfjs", "hdf5", "keras",
    "safetensors", "torch", "archive", "mapping", "npy", "npz", "pickle", "architecture",
)  # fmt: skip
_READ_LIMIT = 1 << 24

_WORDS = [
    b"\x00",
    b"\x01",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\xff\xff\xff\x7f",
    b"\xff" * 4,
    b"\xff" * 9 + b"\x01",
    b"\0" * 8,
]
_WORDS += [word.encode() for word in ("{", "}", "[", "]", '"', "*", "**", "/", "..", "-1", "9" * 30, ": ", "\n", ", ")]
_JSON_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    2**70,
    "",
    "..",
    "/",
    "\0",
    "\ud800",
    [],
    {},
    [[]],
    [-1],
    [2**40] * 3,
    {"": None},
]
_EDITS = st.lists(
    st.tuples(
        st.sampled_from(["overwrite"] * 4 + ["nudge"] * 3 + ["json"] * 4 + ["insert", "delete", "repeat", "cut"]),
        st.sampled_from(_WORDS) | st.binary(min_size=1, max_size=4),
        st.randoms(use_true_random=True),  # seeded by Hypothesis, and uniform, where its own integers favour zero
    ),
    min_size=1,
    max_size=3,
)


class _AnyChecksum(int):
    """Lets mutations through to the code behind TensorFlow's checksums."""

    def __eq__(self, other):
        return True

    def __ne__(self, other):
        return False


def _mutate(data: bytes, edits) -> bytes:
    for kind, word, rng in edits:
        at = rng.randrange(len(data) or 1)
        if kind == "json" and data.lstrip().startswith((b"{", b"[")):
            with contextlib.suppress(ValueError):
                data = json.dumps(_replace_one_value(json.loads(data), rng)).encode()
        elif kind == "nudge" and data:
            data = data[:at] + bytes([(data[at] + rng.choice([-2, -1, 1, 2, 8])) % 256]) + data[at + 1 :]
        else:
            start, length = rng.randrange(len(data) or 1), rng.randrange(1, 40)
            data = data[:at] + {
                "insert": word + data[at:],
                "delete": data[at + length :],
                "repeat": data[start : start + length] + data[at:],
                "cut": b"",
            }.get(kind, word + data[at + len(word) :])
    return data


def _replace_one_value(document, rng):
    places, pending = [], [document]
    while pending:
        holder = pending.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] if isinstance(holder[key], dict | list) else []
    for holder, key in rng.sample(places, min(len(places), 1)):
        holder[key] = rng.choice(_JSON_VALUES)
    return document


def _mutate_file(data: bytes, edits, inside: bool) -> bytes:
    """With `inside`, keep the container sound, so that the parser of its content is reached."""
    if inside and data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
            parsed = [name for name in old.namelist() if name.endswith((".pkl", "config.json", ".h5", ".npy"))]
            chosen = edits[0][2].choice(parsed or old.namelist())
            for name in old.namelist():
                new.writestr(name, _mutate(old.read(name), edits) if name == chosen else old.read(name))
        return result.getvalue()
    if inside and data.startswith(b"\x93NUMPY") and b"|O" not in data[:64]:
        return _mutate(data[:128], edits) + data[128:]
    if inside and data[8:9] == b"{":
        end = 8 + int.from_bytes(data[:8], "little")
        header = _mutate(data[8:end], edits)
        return len(header).to_bytes(8, "little") + header + data[end:]
    return _mutate(data, edits)


def _exercise(folder: Path) -> bool:
    """True if the input was refused."""
    try:
        if (folder / "mapping.yaml").exists():
            tf2torch.migrate(folder, folder / "mapping.yaml", dry_run=True)
            return False
        with tf2torch.readers.open_source(named if (named := folder / "named.json").exists() else folder) as checkpoint:
            tensors = keys.matching(checkpoint, None)
            keys.as_lines(checkpoint, tensors, depth=None, everything=True, fold=True)
            json.dumps(keys.as_json(checkpoint, tensors))
            for path in checkpoint:
                if checkpoint.tensors[path].size < _READ_LIMIT:
                    checkpoint[path]
    except tf2torch.Tf2TorchError:
        return True
    return False


def fuzz(target: str, seeds: Path, scratch: Path, *, examples: int, seed: int, guard=lambda run: run()) -> list[bool]:
    pattern = {"mapping": "*/mapping.yaml", "architecture": "*/*.json"}.get(target, "*/**/*")
    files = sorted(path for path in (seeds / target).glob(pattern) if path.is_file())
    outcomes = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(st.sampled_from(files), _EDITS, st.sampled_from([True, True, False]))
    def run(file, edits, inside):
        source = seeds / target / file.relative_to(seeds / target).parts[0]
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.copytree(source, scratch)
        (scratch / file.relative_to(source)).write_bytes(_mutate_file(file.read_bytes(), edits, inside))
        outcomes.append(guard(lambda: _exercise(scratch)))

    with mock.patch.object(table, "unmask", _AnyChecksum):
        run()
    return outcomes
