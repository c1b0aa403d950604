"""What an unfinished folder was begun with. Whether its shards are right is never taken from here."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import printable
from tf2torch.readers.manifests import read_json

VERSION = 1
_START_OVER = "Leave out --resume to start over."


@dataclass
class ResumeManifest:
    facts: dict[str, Any]  # digests of the inputs, and the options
    force: bool
    shards: dict[str, list[str]]  # the keys in each file

    def save(self, path: Path) -> None:
        temporary = path.with_suffix(".new")
        temporary.write_text(json.dumps({"version": VERSION, **asdict(self)}) + "\n")
        temporary.replace(path)

    def require_same(self, facts: dict[str, Any], output: Path) -> None:
        changed = [name for name in self.facts | facts if self.facts.get(name) != facts.get(name)]
        if changed:
            options = [name for name in changed if name.startswith("option ")]
            earlier = ", ".join(_as_flag(name.removeprefix("option "), self.facts.get(name)) for name in options)
            repeat = f"To continue it, run {earlier}. " if options == changed else ""
            raise Tf2TorchError(
                f"Cannot resume {output}: the {' and the '.join(changed)} changed since it was begun. "
                f"{repeat}{_START_OVER}"
            )


def _as_flag(flag: str, value: Any) -> str:
    if not value:
        return f"without {flag}"
    return f"with {flag}" if value is True else printable(f"with {flag} {value}")


def load(path: Path) -> ResumeManifest | None:
    if not path.is_file():
        return None
    try:
        stored = read_json(path)
    except Tf2TorchError:
        stored = {}
    match stored:
        case {"version": int(version)} if version != VERSION:
            raise Tf2TorchError(f"{path} has version {version}, which needs a newer tf2torch. {_START_OVER}")
        case {"version": int(), "facts": dict(facts), "force": bool(force), "shards": dict(shards)} if all(
            isinstance(keys, list) and all(isinstance(key, str) for key in keys) for keys in shards.values()
        ):
            return ResumeManifest(facts, force, shards)
    raise damaged(path)


def damaged(path: Path) -> Tf2TorchError:
    return Tf2TorchError(f"{path} is damaged. {_START_OVER}")
