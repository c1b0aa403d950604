"""Which models a folder holds."""

import os
import re
from pathlib import Path

from tf2torch.common.errors import SourceError
from tf2torch.common.text import natural_key, some
from tf2torch.readers.finding import formats
from tf2torch.readers.finding.formats import Found
from tf2torch.readers.finding.runs import newest_of_each_run
from tf2torch.readers.transformers_folder import TENSORFLOW_NAMES

MAX_DEPTH = 4
BUNDLE_FILE = re.compile(r"(.*)\.(index|meta|data-\d{5}-of-\d{5})", re.DOTALL)
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
V1_SHARD = re.compile(r"-\d{5}-of-\d{5}$")
_ONE_OF_SEVERAL = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.safetensors$")
_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.h5$)")
# Not worth opening, however many of them lie beside a model.
UNRELATED = re.compile(
    r"checkpoint|(keras_metadata|fingerprint)\.pb|events\.out\..*|.*\.(py|pyc|ipynb|md|txt|csv|tsv|ya?ml|config|log"
    r"|png|jpe?g|gif|wav|mp3|mp4|html?|xml|np[yz]|tfrecords?|onnx|msgpack|ot|partial|whl|jar|[dx]\w\wx)",
    re.IGNORECASE | re.DOTALL,
)
_WEIGHT_SUFFIXES = (".h5", ".hdf5", ".keras", ".pb", ".tflite", ".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_HUB_NAMES = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin")
_ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_TENSORFLOW = ("checkpoint", "keras", "export")


def models_in(folder: Path, depth: int = MAX_DEPTH) -> list[Found]:
    """TensorFlow sources come before torch ones, which are often our own earlier output."""
    if is_unzipped_keras(folder):
        return [Found(formats.KERAS_ARCHIVE, folder)]
    files = contents(folder)
    found = newest_of_each_run(folder, saves_among(files)) if saves_among(files) else []
    found += _without_shards([one for one in files if one.format.family != "checkpoint"])
    if any(one.format.family == "checkpoint" for one in found):
        # A graph or a SavedModel beside a checkpoint is an export of it, as in the model zoos.
        found = _prefer(found, ("checkpoint", "keras"))
    is_hub_model = (folder / "config.json").is_file() and any(
        one.path.name in (*_HUB_NAMES, *TENSORFLOW_NAMES) for one in found
    )
    here = {one.format.family for one in found}
    if here.isdisjoint(_TENSORFLOW):
        found = _torch_models(folder, found)
    if depth and not is_hub_model and not any(one.format is formats.SAVED_MODEL for one in found):
        below = _models_below(folder, depth)
        if found:  # an adapter is no second model
            below = [one for one in below if one.path.name not in _ADAPTER_NAMES]
        if "checkpoint" in here:  # a training folder, with its exports and its best saves below it
            found = [_passing_over(one, [b for b in below if b.format.family in _TENSORFLOW]) for one in found]
        else:
            found += below
    for families in (_TENSORFLOW, ("torch",), ("archive",), ("manifest",)):
        if any(one.format.family in families for one in found):
            return _prefer(found, families)
    return found


def is_unzipped_keras(folder: Path) -> bool:
    return (folder / "model.weights.h5").is_file() and (folder / "metadata.json").is_file()


def weights_of_tfjs_graph(path: Path) -> Path | None:
    """Early TF.js converters emptied a graph's constants, and listed their values in a file beside it."""
    if path.name == "tensorflowjs_model.pb" and (manifest := path.with_name("weights_manifest.json")).is_file():
        return manifest
    return None


def contents(folder: Path) -> list[Found]:
    """What each file here is. A bundle appears once, as its index, even if that is missing."""
    names = sorted((entry.name for entry in os.scandir(folder) if entry.is_file()), key=natural_key)
    parts = [part for name in names if (part := BUNDLE_FILE.fullmatch(name)) and not name.startswith("._")]
    prefixes = [part[1] for part in parts if part[2] == "index"]
    prefixes = prefixes or list(dict.fromkeys(part[1] for part in parts if part[2].startswith("data")))
    found = [Found(formats.BUNDLE, folder / f"{prefix}.index") for prefix in prefixes]
    if any(name in SAVED_MODEL_FILES for name in names):
        found.append(Found(formats.SAVED_MODEL, folder))
    for name in names:
        skipped = name.startswith(".") or name in SAVED_MODEL_FILES or BUNDLE_FILE.fullmatch(name)
        if weights_of_tfjs_graph(folder / name):
            continue
        if not skipped and not UNRELATED.fullmatch(name) and os.access(folder / name, os.R_OK):
            kind = formats.identify(folder / name)
            is_model = kind.family not in ("numpy", "architecture", "unknown")
            if is_model or (kind is formats.UNKNOWN and name.endswith(_WEIGHT_SUFFIXES)):
                found.append(Found(kind, folder / name))
    return found


def saves_among(files: list[Found]) -> dict[str, Found]:
    """Checkpoints by their prefix."""
    saves = {V1_SHARD.sub("", one.path.name): one for one in reversed(files) if one.format is formats.V1_CHECKPOINT}
    return saves | {one.path.name.removesuffix(".index"): one for one in files if one.format is formats.BUNDLE}


def shards_of(manifest: Found) -> list[Path]:
    from tf2torch.readers.manifests import shard_names

    try:
        return [manifest.path.parent / name for name in shard_names(manifest.path)]
    except SourceError:
        return []  # opening it says what is wrong


def _without_shards(files: list[Found]) -> list[Found]:
    shards = {shard for one in files if one.format in formats.MANIFESTS for shard in shards_of(one)}
    # transformers 4 may leave a first shard empty, and then does not list it.
    series = {_SHARD_NUMBER.sub("", str(shard)) for shard in shards if _SHARD_NUMBER.search(shard.name)}
    return [one for one in files if one.path not in shards and _SHARD_NUMBER.sub("", str(one.path)) not in series]


def _torch_models(folder: Path, found: list[Found]) -> list[Found]:
    """A Hugging Face folder is one model, though it may hold it twice and a trainer's state beside it."""
    torch = {one.path.name: one for one in found if one.format.family == "torch"}
    others = [one for one in found if one.format.family != "torch"]
    loose = [one.path for one in torch.values() if one.format is formats.SAFETENSORS]
    if loose and (folder / formats.SPLITS).is_file():
        return [*others, Found(formats.RANK_FILES, folder)]
    are_several = len(loose) > 1 or any(_ONE_OF_SEVERAL.search(path.name) for path in loose)
    if are_several and not any(one.format is formats.TORCH_SHARDS for one in torch.values()):
        from tf2torch.readers.sharded import are_parts_of_one_model

        if are_parts_of_one_model(loose):
            remark = f" as one model, from {some(path.name for path in loose)}"
            return [*others, Found(formats.LOOSE_SAFETENSORS, folder, remark)]
    for name in (*_HUB_NAMES, *_ADAPTER_NAMES):
        if name in torch:
            return [*others, _passing_over(torch[name], [one for one in torch.values() if one.path.name != name])]
    return found


def is_searched(entry: os.DirEntry[str]) -> bool:
    if not entry.is_dir(follow_symlinks=False) or entry.name.startswith((".", "__")):
        return False
    return os.access(entry.path, os.R_OK | os.X_OK) and not os.path.exists(os.path.join(entry.path, "pyvenv.cfg"))


def _models_below(folder: Path, depth: int) -> list[Found]:
    found = {entry.name: models_in(Path(entry.path), depth - 1) for entry in os.scandir(folder) if is_searched(entry)}
    if found.get("checkpoint") and found.get("saved_model"):  # the TF2 model zoo ships the same weights in both
        exported = found.pop("saved_model")
        found["checkpoint"] = [_passing_over(one, exported) for one in found["checkpoint"]]
    return [one for name in sorted(found, key=natural_key) for one in found[name]]


def _prefer(found: list[Found], families: tuple[str, ...]) -> list[Found]:
    others = [one for one in found if one.format.family not in (*families, "unknown")]
    return [_passing_over(one, others) for one in found if one.format.family in families]


def _passing_over(chosen: Found, others: list[Found]) -> Found:
    return chosen.because(f", not {some(one.label for one in others)}") if others else chosen
