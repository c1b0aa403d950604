"""`.h5` and `.weights.h5`, told apart by what they hold, with the architecture inside them or beside them."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py  # type: ignore[import-untyped, unused-ignore]

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count, natural_key, printable, some
from tf2torch.readers.keras import architecture, named, positional
from tf2torch.readers.keras.config import parse_config
from tf2torch.readers.keras.hdf5 import Contents, scan_file
from tf2torch.readers.keras.preprocessing import list_learned
from tf2torch.readers.manifests import parse_json

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".hd5", ".he5", ".keras", ".weights", ".model", "")


def open_hdf5(path: Path, described_by: Path | None = None) -> Checkpoint:
    with ExitStack() as stack:
        contents = scan_file(path, stack)
        stored, config, files, remarks = (
            architecture.stored_layers(contents),
            _own_config(contents),
            [path],
            list[str](),
        )
        if config is None and described_by is None and any(stored.weights.values()):
            described_by, remarks = architecture.find_architecture(path, stored)
        if described_by:
            config = {**architecture.read_architecture(described_by), "json_file": described_by.name}
            files.append(described_by)
            remarks.append(f"Found the architecture of {path.name} in {described_by.name}.")
        if (group := named.weights_group(contents)) is not None:
            kind, (tensors, notes, optimizers) = SourceKind.KERAS_HDF5, named.name_tensors(contents, group)
        elif positional.is_positional(contents):
            kind, (tensors, notes, optimizers) = SourceKind.KERAS_WEIGHTS, positional.name_tensors(path, [contents])
        else:
            raise SourceError(
                f"{path} is an HDF5 file, but holds no Keras weights (it holds "
                f"{printable(some(contents.tensors)) or 'no datasets'}). Name a file that `model.save` or "
                "`model.save_weights` wrote."
            )
        if config:
            for tensor, layer in architecture.layers_of(config, stored):
                tensor.settings = layer.options
            learned, missing = list_learned(config, tensors)
            tensors, notes = tensors + learned, notes + missing
        checkpoint = Checkpoint(
            path, kind, tensors, files=files, notes=remarks + notes, optimizers=optimizers, architecture=config
        )
        checkpoint.cleanups.append(stack.pop_all().close)
        return checkpoint


def open_architecture(path: Path) -> Checkpoint:
    """The weights beside this `.json` that it describes."""
    config = architecture.read_architecture(path)
    fitting, faults = {}, []
    for file in sorted(path.parent.iterdir(), key=lambda file: natural_key(file.name)):
        if file.suffix.lower() in _SUFFIXES and file.is_file() and h5py.is_hdf5(file):
            try:
                with ExitStack() as stack:
                    stored = architecture.stored_layers(scan_file(file, stack))
                    fault = architecture.misfit(config, stored) if any(stored.weights.values()) else "it has no layers"
            except SourceError as error:
                fault = str(error).rstrip(".")
            if fault:
                faults.append(f"  {file.name}: {fault}.")
            else:
                fitting[file] = architecture.lists_same_layers(config, stored)
    if not fitting:
        heading = f"{path} is an architecture without weights, and no .h5 file beside it holds them."
        advice = f"Put the weights that were saved with it beside it, or name them and pass --tf-model {path}."
        raise SourceError("\n".join([heading, *faults, advice]))
    best = [file for file, same_layers in fitting.items() if same_layers] or list(fitting)
    if len(best) > 1:
        names = some(file.name for file in best)
        raise SourceError(f"{path} describes {count(len(best), 'file')} of weights. Name one of: {names}.")
    return open_hdf5(best[0], path)


def _own_config(contents: Contents) -> dict[str, Any] | None:
    """Empty if the file has one that cannot be read."""
    if not (text := contents.text("", "model_config")):
        return None
    try:
        config = parse_json(text, "model_config")
        parse_config(config)  # refuses one that nests too deep
    except SourceError:
        return {}
    return {**config, "keras_version": contents.text("", "keras_version"), "backend": contents.text("", "backend")}
