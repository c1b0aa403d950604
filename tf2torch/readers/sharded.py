"""One model in several files, as Hugging Face folders hold it."""

import re
from pathlib import Path

from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.view import check_tensor_count
from tf2torch.common.errors import SourceError
from tf2torch.common.text import natural_key, some
from tf2torch.readers.finding import formats
from tf2torch.readers.guards import inside
from tf2torch.readers.manifests import read_json
from tf2torch.readers.migration_record import check_against_record, recorded_checksums
from tf2torch.readers.safetensors import open_safetensors

_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


def open_index(index: Path) -> Checkpoint:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise SourceError(f"{index} is corrupt: its `weight_map` does not map keys to file names.")
    check_tensor_count(index, len(weight_map))
    checkpoint = _join(index, [inside(index.parent, name) for name in dict.fromkeys(weight_map.values())])
    # Shards of a Keras model are indexed by variable name, which is not their path.
    missing = [key for key in weight_map if key not in checkpoint.tensors] if checkpoint.separator == "." else []
    if missing:
        raise SourceError(f"{index} lists {some(missing)}, which its shards do not hold. Fetch the folder again.")
    return checkpoint


def open_loose_safetensors(folder: Path) -> Checkpoint:
    files = (path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    shards = [path for path in files if formats.identify(path) is formats.SAFETENSORS]
    for stem, ending, total in {found.group(1, 3, 4) for path in shards if (found := _NUMBERED.fullmatch(path.name))}:
        first = 0 if (folder / f"{stem}00000{ending}").exists() else 1
        shards += [folder / f"{stem}{number:05d}{ending}" for number in range(first, first + int(total))]
    return _join(folder, sorted(set(shards), key=lambda path: natural_key(path.name)))


def refuse_rank_files(folder: Path) -> Checkpoint:
    names = some(sorted(path.name for path in folder.glob("*.safetensors")))
    raise SourceError(f"{folder} holds a file for each tensor-parallel rank, not one whole model. Name one: {names}.")


def are_parts_of_one_model(paths: list[Path]) -> bool:
    """Files that share no key can be told apart by nothing else."""
    try:
        keys = [key for path in paths for key in open_safetensors(path, {}).tensors]
    except SourceError:
        return True  # opening them together says what is wrong
    return len(keys) == len(set(keys))


def _join(location: Path, paths: list[Path]) -> Checkpoint:
    total = 0
    shards, checksums = [], recorded_checksums(paths[0]) if paths else {}
    for path in paths:
        if not path.is_file():
            raise SourceError(f"The shard {path} is missing. Fetch every file of the folder.")
        kind = formats.identify(path)
        if kind not in (formats.SAFETENSORS, formats.TORCH_FILE, formats.HDF5):
            formats.refuse(path)
        shards.append(open_safetensors(path, checksums) if kind is formats.SAFETENSORS else kind.open(path))
        total += len(shards[-1].tensors)
        check_tensor_count(location, total)
    if not shards:
        raise SourceError(f"{location} lists no shards, so it holds no weights.")
    listing = {path: list(shard.tensors.values()) for path, shard in zip(paths, shards, strict=True)}
    check_against_record(listing, whole=True)
    checkpoint = Checkpoint(
        location,
        f"{shards[0].kind} in {len(shards)} shards" if len(shards) > 1 else shards[0].kind,
        [tensor for shard in shards for tensor in shard.tensors.values()],
        files=[location, *paths],
        separator=shards[0].separator,
        notes=dict.fromkeys(note for shard in shards for note in shard.notes),
    )
    if shards[0].source_kind.is_torch:  # Keras cannot load HDF5 shards through such an index
        checkpoint.source_kind = shards[0].source_kind
    checkpoint.cleanups += [shard.close for shard in shards]
    return checkpoint
