"""JSON files that describe a source or list its shards."""

import json
import re
from pathlib import Path
from typing import Any

from tf2torch.common.errors import SourceError
from tf2torch.readers.guards import explain_impostor

MAX_JSON_SIZE = 256 << 20


def parse_json(data: bytes | str, path: object, list_key: str = "") -> dict[str, Any]:
    """With `list_key`, a bare list is taken to stand under that key."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a key appears twice")
        return found

    try:
        document = json.loads(data, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is cut off or corrupt: its JSON is invalid ({error}). Fetch it again.") from None
    if list_key and isinstance(document, list):
        return {list_key: document}
    if not isinstance(document, dict):
        raise SourceError(f"{path} is corrupt: its JSON is not an object. Fetch it again.")
    return document


def check_json_size(label: object, size: int) -> None:
    if size > MAX_JSON_SIZE:
        raise SourceError(
            f"{label} has {size:,} bytes, over the limit of {MAX_JSON_SIZE >> 20} MiB for JSON. "
            "It is corrupt, or describes no model. Fetch it again."
        )


def read_json(path: Path, list_key: str = "") -> dict[str, Any]:
    if impostor := explain_impostor(path):
        raise SourceError(impostor)
    check_json_size(path, path.stat().st_size)
    return parse_json(path.read_bytes(), path, list_key)


def shard_names(path: Path) -> list[str]:
    """The files that a Hugging Face index, a Keras `.weights.json` or a TF.js model names. Not yet checked."""
    document = read_json(path, list_key="weightsManifest")
    weight_map, groups = document.get("weight_map"), document.get("weightsManifest")
    entries = list(weight_map.values()) if isinstance(weight_map, dict) else []
    entries += [group.get("paths") for group in groups if isinstance(group, dict)] if isinstance(groups, list) else []
    names = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
    unique = list(dict.fromkeys(name for name in names if isinstance(name, str)))
    # Keras 3.10 can leave shards out of its map.
    numbered = [found for name in unique if (found := re.fullmatch(r"(.*)_(\d{5})\.weights\.h5", name))]
    if last := max(numbered, key=lambda found: found[2], default=None):
        unique += [f"{last[1]}_{number:05d}.weights.h5" for number in range(int(last[2]))]
    return list(dict.fromkeys(unique))
