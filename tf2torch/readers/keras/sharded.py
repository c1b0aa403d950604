"""`NAME.weights.json` with its shards, `NAME_00000.weights.h5` and so on."""

import re
from contextlib import ExitStack
from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import SourceError
from tf2torch.readers.guards import inside
from tf2torch.readers.keras.config import as_dict
from tf2torch.readers.keras.faults import corrupt, reading
from tf2torch.readers.keras.hdf5 import Contents, scan_file
from tf2torch.readers.keras.positional import name_tensors
from tf2torch.readers.manifests import read_json

_NUMBERED = re.compile(r"(.*)_([0-9]{5})\.weights\.h5")
_FIX = "Copy every shard next to the .weights.json file."


def open_sharded_weights(path: Path) -> Checkpoint:
    with ExitStack() as stack:
        shards, notes = scan_shards(path, stack)
        tensors, naming_notes, optimizers = name_tensors(path, list(shards.values()))
        checkpoint = Checkpoint(
            path,
            SourceKind.SHARDED_KERAS_WEIGHTS,
            tensors,
            files=[path, *shards],
            notes=notes + naming_notes,
            optimizers=optimizers,
        )
        checkpoint.cleanups.append(stack.pop_all().close)
        return checkpoint


def scan_shards(index: Path, stack: ExitStack) -> tuple[dict[Path, Contents], list[str]]:
    record = read_json(index)
    places = _places(index, record.get("weight_map"))
    total = as_dict(record.get("metadata")).get("total_size")
    expected = total if isinstance(total, int | float) else None
    names = {name for files in places.values() for name in files}
    # Keras 3.10 leaves shards out of the map, so the numbers count as well.
    last_numbers = {found[1]: int(found[2]) for name in sorted(names) if (found := _NUMBERED.fullmatch(name))}
    shards: dict[Path, Contents] = {}

    def add(name: str) -> None:
        path = inside(index.parent, name)
        with reading(index):
            if not path.is_file():
                raise SourceError(f"{path} is missing. {_FIX}")
        if path not in shards:
            shards[path] = scan_file(path, stack)

    def size() -> int:
        return sum(tensor.nbytes for shard in shards.values() for tensor in shard.tensors.values())

    notes = []
    for name in sorted(names):
        add(name)
    for stem, last in last_numbers.items():
        for number in range(last):
            add(_shard_name(stem, number))
        while inside(index.parent, name := _shard_name(stem, last := last + 1)).is_file():
            if expected is not None and size() >= expected:
                notes.append(f"{name} is not read: the index is complete without it, so it is from another save.")
                break
            add(name)

    if expected is not None and size() < expected:
        raise SourceError(f"{index} expects {expected} bytes of weights, but its shards hold {size()}. {_FIX}")
    for group, files in places.items():
        for name in files:
            if group.strip("/") not in shards[inside(index.parent, name)].groups:
                raise corrupt(index, f"it places {group} in {name}, which does not hold it")
    return shards, notes


def _shard_name(stem: str, number: int) -> str:
    return f"{stem}_{number:05d}.weights.h5"


def _places(index: Path, weight_map: object) -> dict[str, list[str]]:
    places = {group: files if isinstance(files, list) else [files] for group, files in as_dict(weight_map).items()}
    if not places or not all(isinstance(name, str) for files in places.values() for name in files):
        raise SourceError(
            f"{index} has no `weight_map` of file names, so it is not an index of Keras shards. "
            "Name the .weights.json file that `model.save_weights` wrote."
        )
    return places
