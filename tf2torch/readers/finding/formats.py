"""Every format that can be read, and how its content gives it away."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import SourceError
from tf2torch.readers import table
from tf2torch.readers.guards import explain_impostor

Family = Literal["checkpoint", "keras", "export", "torch", "archive", "manifest", "numpy", "architecture", "unknown"]
SPLITS = "tensor_parallel.json"  # marks a folder with a file for each rank
_HEAD = 4096
_LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_TFJS_MODEL = re.compile(rb'"weightsManifest"|"modelTopology"|"format"\s*:\s*"(graph|layers)-model"')
_WEIGHT_GROUPS = re.compile(
    rb'\[\s*\{\s*("paths"\s*:\s*\[[^\]]*($|\]\s*,\s*"weights")'
    rb'|"weights"\s*:\s*\[\s*\{\s*"(name|shape|dtype|quantization)")'
)


class Format(NamedTuple):
    family: Family
    reader: str  # module:function, imported only if the format is met

    def open(self, path: Path) -> Checkpoint:
        module, _, function = self.reader.partition(":")
        opened: Checkpoint = getattr(import_module(f"tf2torch.readers.{module}"), function)(path)
        return opened


BUNDLE = Format("checkpoint", "bundle:open_bundle")
V1_CHECKPOINT = Format("checkpoint", "v1_checkpoint:open_v1_checkpoint")
SAVED_MODEL = Format("export", "saved_model:open_saved_model")
GRAPH = Format("export", "graph_def:open_graph_def")
TFLITE = Format("export", "tflite:open_tflite")
TFJS = Format("export", "tfjs:open_tfjs")
TFJS_WEIGHTS = Format("manifest", "tfjs:open_tfjs")  # a list of weights, with no model around it
HDF5 = Format("keras", "keras:open_hdf5")
KERAS_ARCHIVE = Format("keras", "keras:open_keras_archive")
KERAS_SHARDS = Format("keras", "keras:open_sharded_weights")
ARCHITECTURE = Format("architecture", "keras.single_file:open_architecture")
HDF5_SHARDS = Format("keras", "sharded:open_index")
TORCH_SHARDS = Format("torch", "sharded:open_index")
LOOSE_SAFETENSORS = Format("torch", "sharded:open_loose_safetensors")
RANK_FILES = Format("torch", "sharded:refuse_rank_files")
SAFETENSORS = Format("torch", "safetensors:open_safetensors")
TORCH_FILE = Format("torch", "torch:open_torch_file")
DUMP = Format("numpy", "numpy:open_dump")
DUMP_FOLDER = Format("numpy", "numpy:open_dump_folder")
ARCHIVE = Format("archive", "finding.archives:open_archive")
UNKNOWN = Format("unknown", "finding.formats:refuse")
MANIFESTS = (TFJS, TFJS_WEIGHTS, KERAS_SHARDS, HDF5_SHARDS, TORCH_SHARDS)


def identify(path: Path) -> Format:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    return next((found for recognise in _RECOGNISERS if (found := recognise(path, head))), UNKNOWN)


def refuse(path: Path) -> Checkpoint:
    raise SourceError(
        explain_impostor(path)
        or f"{path} is in no format that tf2torch reads, or it is cut off or corrupt. It reads checkpoints, "
        "SavedModels, Keras files, frozen graphs, TFLite, TF.js, NumPy dumps, safetensors and torch files."
    )


def _by_signature(path: Path, head: bytes) -> Format | None:
    if head.startswith(b"\x93NUMPY"):
        return DUMP
    if head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") < 1 << 32:
        return SAFETENSORS
    # The weights in a .keras zip may happen to start at one of these offsets too.
    if not head.startswith(b"PK") and any(head.startswith(b"\x89HDF\r\n\x1a\n", at) for at in (0, 512, 1024, 2048)):
        return ARCHIVE if head[257:262] == b"ustar" else HDF5
    if head[4:8] == b"TFL3":
        return TFLITE
    if head.startswith(b"\x80") and _LEGACY_TORCH_MAGIC in head[:32]:
        return TORCH_FILE
    if head.startswith((b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ\x00")) or head[257:262] == b"ustar":
        return ARCHIVE
    return V1_CHECKPOINT if table.is_table(path) else None


def _by_zip_members(path: Path, head: bytes) -> Format | None:
    if not head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return None
    from tf2torch.readers.zips import open_zip

    try:
        with open_zip(path) as archive:
            names = archive.namelist()
    except SourceError:
        return ARCHIVE  # whose reader says what is wrong
    if "model.weights.h5" in names and {"config.json", "metadata.json"} & set(names):
        return KERAS_ARCHIVE
    if any(name.split("/")[1:] == ["data.pkl"] for name in names):
        return TORCH_FILE
    # An .npz is a zip of .npy files, so only its name tells it from a zipped folder of them.
    arrays, suffix = [name.endswith(".npy") for name in names], path.suffix.lower()
    return DUMP if any(arrays) and (suffix == ".npz" or (all(arrays) and suffix != ".zip")) else ARCHIVE


def _by_json_keys(path: Path, head: bytes) -> Format | None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if _WEIGHT_GROUPS.match(text):
        return TFJS_WEIGHTS
    if not text.startswith(b"{"):
        return None
    if _TFJS_MODEL.search(head):
        return TFJS
    if b'"weight_map"' not in head and not path.name.endswith((".index.json", ".weights.json")):
        return ARCHITECTURE if b'"class_name"' in head and b'"config"' in head else None
    if path.name.endswith(".weights.json") or re.search(rb'"weight_map"\s*:\s*\{\s*"/', head):
        return KERAS_SHARDS
    return HDF5_SHARDS if b'.h5"' in head else TORCH_SHARDS


def _by_graph_nodes(path: Path, head: bytes) -> Format | None:
    from tf2torch.readers.graph_def import looks_like_graph_def

    return GRAPH if looks_like_graph_def(head) else None


def _by_opcodes(path: Path, head: bytes) -> Format | None:
    """Pickles before protocol 2 have no signature, but other files do not start with a run of valid opcodes."""
    if re.match(rb"\x80[\2-\5]", head):
        return DUMP
    if not head.startswith((b"(", b"]", b"}", b"c")):
        return None
    from tf2torch.readers.pickles.opcodes import starts_a_pickle

    return DUMP if starts_a_pickle(path) else None


_RECOGNISERS: tuple[Callable[[Path, bytes], Format | None], ...] = (
    _by_signature,
    _by_zip_members,
    _by_json_keys,
    _by_graph_nodes,
    _by_opcodes,
)


class Found(NamedTuple):
    format: Format
    path: Path
    remark: str = ""  # why this one, if there was a choice

    @property
    def label(self) -> str:
        has_prefix = self.format is BUNDLE and self.path.name != ".index"
        return str(self.path).removesuffix(".index") if has_prefix else str(self.path)

    def open(self) -> Checkpoint:
        checkpoint = self.format.open(self.path)
        if self.remark:
            checkpoint.notes.insert(0, f"Opened {self.label}{self.remark}.")
        return checkpoint

    def because(self, remark: str) -> Found:
        return self._replace(remark=self.remark + remark)
