"""NumPy dumps: .npy, .npz, pickles of arrays, and folders of them. No code in them is run."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind, Tensor
from tf2torch.common.errors import SourceError
from tf2torch.common.text import some
from tf2torch.readers.finding.dumps import DUMP_NAME, dumps_in
from tf2torch.readers.finding.locate import several_models
from tf2torch.readers.name_roles import assign_roles_by_name
from tf2torch.readers.numpy.contents import alias_layer_lists
from tf2torch.readers.numpy.dump import Dump, read_dump

_RUNTIME_SCALE = (
    "StyleGAN and ProGAN scale their weights as they run (equalised learning rate). "
    "These are the stored values, so the torch model must scale them in the same way."
)


def open_dump(path: Path) -> Checkpoint:
    with ExitStack() as stack:
        return _checkpoint(path, read_dump(path, stack), [path], stack)


def open_dump_folder(folder: Path) -> Checkpoint:
    """The files are the parts of one model, each under its own name, unless they look like whole models."""
    files, links = dumps_in(folder)
    with ExitStack() as stack:
        dumps = {path: read_dump(path, stack) for path in files}
        filled = [path for path in files if dumps[path].entries] or files[:1]
        bundles = [path for path in filled if any(entry.route for entry in dumps[path].entries)]
        layouts = [{(entry.route, entry.shape) for entry in dumps[path].entries} for path in bundles]
        if len(bundles) > 1 and set.intersection(*layouts):
            raise several_models(folder, [str(path) for path in bundles])
        if len(filled) == 1 or (len(bundles) == 1 and len(layouts[0]) >= len(filled) - 1):
            chosen = (bundles or filled)[0]
            checkpoint = _checkpoint(chosen, dumps[chosen], [chosen], stack)
            if others := [str(path) for path in (*files, *links) if path != chosen]:
                checkpoint.notes.insert(0, f"Opened {chosen}, not {some(others)}.")
            return checkpoint
        top, whole = Path(os.path.commonpath(filled)), Dump()
        for path in filled:
            whole.add(dumps[path], (*path.parent.relative_to(top).parts, _stem(path)))
        checkpoint = _checkpoint(top, whole, filled, stack)
        checkpoint.notes.insert(0, f"Opened {top} as one model, from {some(str(p.relative_to(top)) for p in filled)}.")
        if empty := [str(path) for path in files if not dumps[path].entries]:
            checkpoint.notes.append(f"Skipped files that hold no arrays: {some(empty)}.")
        if links:
            checkpoint.notes.append(f"Did not follow links to folders: {some(map(str, links))}.")
        return checkpoint


def _stem(path: Path) -> str:
    return path.stem if DUMP_NAME.fullmatch(path.name) else path.name


def _checkpoint(location: Path, dump: Dump, files: list[Path], stack: ExitStack) -> Checkpoint:
    if not dump.entries:
        held = f"a pickle that would run {some(dump.foreign)}" if dump.foreign else "Python's own values"
        raise SourceError(
            f"{location} holds no NumPy arrays, only {held}. tf2torch never runs code from a file. "
            "Save the weights as arrays, with `np.savez`."
        )
    keys = ["/".join(entry.route) or _stem(location) for entry in dump.entries]
    uses = Counter(key.removesuffix(":0") for key in keys)
    tensors = []
    for key, entry in zip(keys, dump.entries, strict=True):
        path = key.removesuffix(":0") if uses[key.removesuffix(":0")] == 1 else key
        tensors.append(Tensor(path, entry.shape, entry.dtype, entry.storage, key=key if key != path else ""))
    # An array that cannot be read stays a weight, so that a mapping has to account for it.
    notes = assign_roles_by_name([tensor for tensor in tensors if tensor.dtype.kind != "opaque"])
    notes += alias_layer_lists(tensors)
    if unreadable := [tensor.path for tensor in tensors if tensor.dtype.kind == "opaque"]:
        notes.append(f"Listed, but of a type that cannot be read: {some(unreadable)}.")
    if dump.skipped:
        skipped = some(("/".join(route) for route in dump.skipped), limit=20)
        notes.append(f"Skipped what is not a plain NumPy array: {skipped}.")
    if dump.foreign:
        notes.append(f"{location} holds Python objects ({some(dump.foreign)}). No code was run to read their arrays.")
    if dump.has_networks:
        notes.append(_RUNTIME_SCALE)
    checkpoint = Checkpoint(location, SourceKind.NUMPY, tensors, files=files, notes=notes)
    checkpoint.cleanups.append(stack.pop_all().close)
    return checkpoint
