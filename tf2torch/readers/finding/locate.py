"""From a local name to one source, saying so wherever a choice was made."""

import os
from pathlib import Path

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count, nearest
from tf2torch.readers.finding import folders, formats
from tf2torch.readers.finding.folders import BUNDLE_FILE, SAVED_MODEL_FILES
from tf2torch.readers.finding.formats import Found
from tf2torch.readers.finding.runs import newest_of_each_run, run_of
from tf2torch.readers.peft_folder import adapter_notes

_MAX_LISTED = 20


def open_local(source: str) -> Checkpoint:
    path = Path(os.path.expanduser(source))
    outer = next((parent for parent in path.parents if parent.is_file()), None)
    if outer and formats.identify(outer) is formats.ARCHIVE:
        from tf2torch.readers.finding.archives import open_archive

        return open_archive(outer, str(path.relative_to(outer)))
    checkpoint = locate(source).open()
    checkpoint.notes += adapter_notes(checkpoint.local)
    return checkpoint


def locate(source: str) -> Found:
    path = Path(os.path.expanduser(source))
    if path.name and path.with_name(path.name + ".index").is_file() and not source.endswith(("/", os.sep)):
        return Found(formats.BUNDLE, path.with_name(path.name + ".index"))
    if path.is_dir():
        return _folder(path)
    if path.is_file():
        return _file(path)
    if path.exists():
        raise SourceError(f"{path} is not a regular file. Save its content to a file, and name that.")
    return _complete(path)


def _folder(folder: Path) -> Found:
    from tf2torch.readers.finding.dumps import holds_dumps

    found = folders.models_in(folder)
    if not found and holds_dumps(folder):
        return Found(formats.DUMP_FOLDER, folder)
    chosen = _only(found, folder)
    # A torch file beside a dump may well be what an earlier run made of it.
    if chosen.format.family in ("torch", "archive") and holds_dumps(folder, depth=0):
        return chosen.because(f", not the NumPy files in {folder}")
    return chosen


def _file(path: Path) -> Found:
    if path.name in SAVED_MODEL_FILES:
        return Found(formats.SAVED_MODEL, path.parent)
    if part := BUNDLE_FILE.fullmatch(path.name):
        if part[2] == "meta" and not path.with_name(f"{part[1]}.index").exists():
            saves = folders.saves_among(folders.contents(path.parent))
            return saves.get(part[1]) or Found(formats.identify(path), path)
        return Found(formats.BUNDLE, path.with_name(f"{part[1]}.index"))
    if weights := folders.weights_of_tfjs_graph(path):
        return Found(formats.TFJS_WEIGHTS, weights, f", since it lists the values of {path.name}")
    kind = formats.identify(path)
    if kind is formats.ARCHITECTURE and path.name == "config.json" and folders.is_unzipped_keras(path.parent):
        return Found(formats.KERAS_ARCHIVE, path.parent)
    if path.name == "checkpoint" and kind is formats.UNKNOWN:
        saves = folders.saves_among(folders.contents(path.parent))
        return _only(newest_of_each_run(path.parent, saves), path.parent)
    # One shard alone would pass for a whole model.
    if kind.family in ("keras", "torch", "numpy", "unknown"):
        for other in sorted(path.parent.glob("*.json")):
            readable = other != path and other.is_file() and os.access(other, os.R_OK)
            manifest = Found(formats.identify(other), other) if readable else None
            if manifest and manifest.format in formats.MANIFESTS and path in folders.shards_of(manifest):
                return manifest.because(f", since {path.name} is one of its shards")
    return Found(kind, path)


def _only(found: list[Found], folder: Path) -> Found:
    if not found:
        raise SourceError(
            f"Found no checkpoint or other weights in {folder.absolute()}. Name the file or the folder that holds them."
        )
    if len(found) > 1 and any(one.format is not formats.UNKNOWN for one in found):
        raise several_models(folder, [one.label for one in found])
    return found[0]


def several_models(folder: Path, labels: list[str]) -> SourceError:
    listed = [f"  {label}" for label in labels[:_MAX_LISTED]]
    if len(labels) > _MAX_LISTED:
        listed.append("  …")
    return SourceError("\n".join([f"{folder} holds {count(len(labels), 'model')}. Name one of:", *listed]))


def _complete(path: Path) -> Found:
    """A name that does not exist may still mean one thing, as `model.ckpt` does `model.ckpt-30000`."""
    saves = folders.saves_among(folders.contents(path.parent)) if path.parent.is_dir() else {}
    if path.name in saves:
        return saves[path.name]
    if run := {prefix: one for prefix, one in saves.items() if run_of(prefix) == path.name}:
        found = newest_of_each_run(path.parent, run)[0]
        return found if found.remark else found.because(f", the only match for {path.name}")
    if path.suffix == ".ckpt" and path.with_suffix("").is_dir():
        return locate(str(path.with_suffix("")) + os.sep)
    part = BUNDLE_FILE.fullmatch(path.name)
    if part and part[1] in saves:
        return saves[part[1]].because(f", since {path.name} does not exist")
    close = nearest(path.name, list(saves) or (os.listdir(path.parent) if path.parent.is_dir() else []))
    hint = f" Nearest: {', '.join(str(path.with_name(name or '.index')) for name in close)}" if close else ""
    raise SourceError(f"{path} does not exist, as a file, a folder or a checkpoint's prefix.{hint}")
