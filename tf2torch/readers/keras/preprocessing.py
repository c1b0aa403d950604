"""What Keras' preprocessing layers learned. It lies in the config, in `assets/`, or among the variables."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.preprocessing import LOOKUP_LAYERS, special_tokens
from tf2torch.common.text import printable, some
from tf2torch.readers.keras.config import as_dict
from tf2torch.readers.storage import learned

Settings = dict[str, Any]
_KINDS = (*LOOKUP_LAYERS, "Discretization", "Normalization")
_INNER = "_lookup_layer"  # TextVectorization stores everything a second time there


class StoredPlace(NamedTuple):
    """A layer's group in an archive."""

    key: str
    scope: str
    name: str
    settings: Settings | None


def list_learned(
    config: object,
    tensors: Sequence[Tensor],
    places: Sequence[StoredPlace] = (),
    assets: Mapping[str, Callable[[], bytes]] | None = None,
) -> tuple[list[Tensor], list[str]]:
    """New tensors, and notes on what is missing or is left unread. `assets` goes by paths below `assets/`."""
    layers, unread = list(_layers(config)), dict(assets or {})
    listing = _Listing(tensors)
    for place in places:
        namesakes = [layer for layer in layers if layer[1].get("name") == place.name and place.settings is None]
        own = [layer for layer in layers if layer[1] is place.settings] or namesakes
        files = [unread.pop(f"{place.key}{inner}/vocabulary.txt".lstrip("/"), None) for inner in ("", f"/{_INNER}")]
        kind, settings = own[0] if len(own) == 1 else ("", {})
        if kind or any(files):
            listing.add(place.scope, kind, settings, next(filter(None, files), None))
    for kind, settings in layers:
        if settings not in listing.seen:
            listing.add(str(settings.get("name")), kind, settings, None)
    notes = []
    if listing.missing:
        notes.append(
            f"The file does not hold what {printable(some(listing.missing))} learned, or holds it damaged. "
            "Export the adapted model as a SavedModel, which always does."
        )
    if unread:
        notes.append(f"Its assets are not tensors, and are not migrated: {some(f'assets/{name}' for name in unread)}.")
    return listing.added, notes


def _layers(config: object) -> Iterator[tuple[str, Settings]]:
    """Also those that a custom layer or a Pipeline has among its settings."""
    pending = [config]
    for entry in pending:
        if isinstance(entry, list):
            pending += (item for item in entry if isinstance(item, dict | list))
        elif isinstance(entry, dict):
            is_keras = str(entry.get("module") or "keras").startswith(("keras", "tf_keras"))
            if entry.get("class_name") in _KINDS and is_keras:
                yield entry["class_name"], as_dict(entry.get("config"))
            else:
                pending += entry.values()


class _Listing:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._stored = {tensor.path: tensor for tensor in tensors}
        self.added: list[Tensor] = []
        self.seen: list[Settings] = []
        self.missing: list[str] = []

    def add(self, scope: str, kind: str, settings: Settings, asset: Callable[[], bytes] | None) -> None:
        self.seen.append(settings)
        try:
            if kind == "Normalization":
                found = {name: (_plain(settings.get(name)), "float32") for name in ("mean", "variance")}
            elif kind == "Discretization":
                found = {"bin_boundaries": (self._edges(scope, settings), "float32")}
            else:
                if not kind and asset:
                    kind, settings = _guessed(_lines(asset()))
                found = self._lookup(scope, kind, settings, asset)
            for name, (values, dtype) in found.items():
                path = f"{scope}/{name}".lstrip("/")
                if values is not None and path not in self._stored:
                    self._stored[path] = learned(path, values, dtype, settings)
                    self.added.append(self._stored[path])
        except (ArithmeticError, LookupError, TypeError, ValueError):
            self.missing.append(scope)

    def _lookup(
        self, scope: str, kind: str, settings: Settings, asset: Callable[[], bytes] | None
    ) -> dict[str, tuple[Any, str]]:
        is_text, special = kind != "IntegerLookup", special_tokens(settings)
        given: list[Any] = _lines(asset()) if asset else _plain(settings["vocabulary"])
        if not isinstance(given, list):  # nothing, or the path of a file on another machine
            raise ValueError
        given = given if is_text else list(map(int, given))
        has_special = given[: len(special)] == special
        tokens = given[len(special) :] if has_special else given
        # The asset has a token on each line, so one with a line break in it cannot be read back.
        if asset and settings.get("vocabulary_size") not in (None, len(special) + len(tokens)):
            raise ValueError
        if weights := _plain(settings.get("idf_weights")):
            weights = [sum(weights) / len(weights)] * (0 if has_special else len(special)) + weights
            size = min(settings["max_tokens"], 1 << 24) if settings.get("pad_to_max_tokens") else 0
            weights += [0] * (size - len(weights))
        if stored := self._stored.get(f"{scope}/idf_weights"):
            stored.settings = settings
        if is_text:
            tokens = [str.encode(token, "utf-8", "surrogateescape") for token in tokens]
        return {"vocabulary": (tokens, "string" if is_text else "int64"), "idf_weights": (weights, "float32")}

    def _edges(self, scope: str, settings: Settings) -> Any:
        """tf-keras stores a summary of the data, as values and their counts, and takes its quantiles on loading."""
        if (edges := _plain(settings.get("bin_boundaries"))) is not None:
            return edges
        import numpy as np

        summary = next(filter(None, (self._stored.get(f"{scope}/{name}") for name in ("vars/0", "summary"))), None)
        if summary is None:
            raise ValueError
        values, counts = summary.read()
        if len(values) < settings["num_bins"]:
            return values[:-1]
        step, totals = 1 / settings["num_bins"], counts.cumsum()
        return np.interp(step + np.arange(0, 1, step), totals / totals[-1], values)[:-1]


def _lines(data: bytes) -> list[str]:
    text = data.decode("utf-8", "surrogateescape")
    return text.split("\r\n" if text.count("\r\n") == text.count("\n") else "\n")


def _guessed(lines: list[str]) -> tuple[str, Settings]:
    """For a layer that no config describes: its special tokens, if they are Keras' defaults."""
    is_integer = "-1" in lines[:2] and all(re.fullmatch(r"-?\d+", line) for line in lines)
    unknown = "-1" if is_integer else "[UNK]"
    has_mask = lines[0] != unknown and lines[1:2] == [unknown]
    buckets = next((at for at, line in enumerate(lines[has_mask:]) if line != unknown), len(lines) - has_mask)
    token = int if is_integer else str
    settings = {"mask_token": token(lines[0]) if has_mask else None, "oov_token": token(unknown)}
    return "IntegerLookup" if is_integer else "StringLookup", settings | {"num_oov_indices": buckets}


def _plain(value: Any, depth: int = 0) -> Any:
    """Keras wraps arrays, tuples and bytes in dicts."""
    if depth > 64:
        raise ValueError
    if isinstance(value, dict):
        return _plain(value.get("config", value.get("value", value.get("items"))), depth + 1)
    return [_plain(item, depth + 1) for item in value] if isinstance(value, list) else value
