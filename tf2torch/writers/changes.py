"""The one place that decides whether a run may create, replace and remove what it means to."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from tf2torch.common.errors import Tf2TorchError
from tf2torch.readers.migration_record import WEIGHTS, record_of
from tf2torch.writers import atomic

_ELSEWHERE = "choose another name with -o"


@dataclass
class Changes:
    """All that a run will do to the user's files. Writers touch nothing else."""

    output: Path
    inputs: Sequence[Path]
    force: bool
    written: list[Path]
    removed: list[Path] = field(default_factory=list)
    theirs: list[Path] = field(default_factory=list)  # side files that are in the way, and not our unedited output
    occupied: bool = False  # the output is a folder, with something in it
    advice: str = ""  # a further way on

    @classmethod
    def to_file(cls, path: Path, inputs: Iterable[Path], force: bool) -> Changes:
        return cls(path, list(inputs), force, [path])

    @property
    def replaced(self) -> list[Path]:
        return [path for path in self.written if os.path.lexists(path)]

    @property
    def needs_force(self) -> bool:
        return bool(self.occupied or self.advice or self.replaced or self.removed)

    def check(self) -> None:
        """Raise unless every change is allowed. `force` allows no change to an input or to an edited side file."""
        with atomic.explaining(self.output):
            touched = [*self.written, *self.removed]
            for path in touched:
                _require_replaceable(path)
            records = [record_of(file) for file in self.inputs if file.absolute().parent.name == WEIGHTS]
            inputs = [*self.inputs, *filter(os.path.isfile, records), *(_imported_code() if self.needs_force else ())]
            if used := among(touched, inputs):
                raise self.refusal(
                    f"{_names(used)}: part of the source or another input of this run, which is never overwritten. "
                    "Choose another name with -o."
                )
        if self.theirs:
            raise self.refusal(
                f"{_names(self.theirs)}: edited, or not written by tf2torch, so not even --force replaces it. "
                f"Move it away, or {_ELSEWHERE}."
            )
        if self.needs_force and not self.force:
            raise self.unforced()

    def unforced(self) -> Tf2TorchError:
        if self.occupied:
            cause = f"{self.output} already exists and is not empty. "
            cause += f"Pass --force to write the model there (other files stay), or {_ELSEWHERE}."
        elif self.replaced:
            cause = f"{self.replaced[0]} already exists. Pass --force to replace it, or {_ELSEWHERE}."
        else:
            cause = ""
        return self.refusal(f"{cause} {self.advice}".strip())

    def writing(self) -> AbstractContextManager[Path]:
        """Yield a new file that becomes the output. Files and imports may have appeared meanwhile, so check again."""
        return atomic.atomic_file(self.output, self.check)

    def listing(self) -> list[str]:
        replaced = self.replaced
        created = [path for path in self.written if path not in replaced]
        kinds = {"create": created, "replace": replaced, "remove": self.removed}
        return [f"  {verb:7}  {path}" for verb, paths in kinds.items() for path in paths]

    def refusal(self, cause: str) -> Tf2TorchError:
        says_all = self.written == [self.output] and not self.removed
        return Tf2TorchError(cause if says_all else "\n".join([f"{cause} This run would:", *self.listing()]))


def files_named(*arguments: object) -> list[Path]:
    """The files behind a run's arguments: paths, SPECs and transformers models. Anything else names none."""
    files = []
    for given in arguments:
        if isinstance(given, os.PathLike):
            files.append(os.fspath(given))
        elif not isinstance(given, str):
            home = getattr(getattr(given, "config", None), "name_or_path", None)
            files += map(str, files_named(f"hf:{home}") if home else ())
        elif given.startswith("hf:"):
            files += [given[3:], os.path.join(given[3:], "config.json")]
        else:
            code = given.rpartition(":")[0]
            files.append(code if code.endswith(".py") else given)
    return [Path(os.path.expanduser(file)) for file in files]


def among(paths: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    """The paths that are one of the others, under any spelling or through any link."""
    known = {_identity(other) for other in others}
    return [path for path in paths if _identity(path) in known]


def _identity(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        if status.st_ino:  # some network disks number no file
            return status.st_dev, status.st_ino
    return os.path.realpath(path)


def _imported_code() -> Iterator[Path]:
    """A model's code is whatever its SPEC imports, so every imported file counts as an input."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            file = object.__getattribute__(module, "__dict__").get("__file__")  # this wakes no lazy module
            if isinstance(file, str):
                yield Path(file)


def _require_replaceable(path: Path) -> None:
    with suppress(FileNotFoundError):
        # /dev/stdout is a link, and may lead to a regular file.
        if not stat.S_ISREG(path.stat().st_mode) or os.path.realpath(path.parent) == "/dev":
            raise Tf2TorchError(f"{path} exists and is not a regular file. Choose another name with -o.")


def _names(paths: Iterable[Path]) -> str:
    return ", ".join(map(str, paths))
