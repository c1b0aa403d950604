"""From the output's name and options to the right writer."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch import engine
from tf2torch.common.errors import Tf2TorchError
from tf2torch.distributed.team import Team
from tf2torch.plan import Target
from tf2torch.readers import journal
from tf2torch.writers import atomic
from tf2torch.writers.changes import Changes
from tf2torch.writers.context import Context
from tf2torch.writers.safetensors import SafetensorsFile
from tf2torch.writers.staging import Staging

# Each kind of output imports its own writer, since start-up is a good part of a migration's time.
if TYPE_CHECKING:
    from tf2torch.mapping.splits import TensorParallel
    from tf2torch.writers.folder import Folder
    from tf2torch.writers.folder_changes import FolderChanges
    from tf2torch.writers.torch_file import TorchFile

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_MISTAKEN_SUFFIXES = {
    *(".safetensor", ".safetenors", ".torch", ".pt2", ".pte", ".onnx", ".gguf", ".msgpack"),
    *(".keras", ".h5", ".hdf5", ".pb", ".pbtxt", ".tflite", ".pkl", ".pickle", ".npy", ".npz"),
    *(".tar", ".gz", ".tgz", ".zip", ".json", ".yaml", ".yml", ".py", ".trace"),
}
# Lightning upgrades what older versions wrote. From 2.0 on, the state dict needs no upgrade.
_LIGHTNING_ENTRIES = {"pytorch-lightning_version": "2.0.0", "epoch": 0, "global_step": 0}
_DEFAULT_SHARD_SIZE = 5 * 10**9


def _parse_size(given: int | str | None) -> int:
    if given is None:
        return _DEFAULT_SHARD_SIZE
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?\s*", str(given).upper())
    size = found and int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))
    if not size:
        raise Tf2TorchError(f"--max-shard-size {given} is not a size. Write it as 500MB, 2GiB or a number of bytes.")
    return size


class Destination:
    """Where the user wants the weights, and in which layout. Options that do not fit together are refused."""

    def __init__(
        self,
        output: str | os.PathLike[str] | None,
        wrap: str | None,
        extra: Mapping[str, Any] | None,
        max_shard_size: int | str | None,
        with_context: bool,
        tensor_parallel: int | None,
        resume: bool,
        default_name: str,
    ) -> None:
        if "://" in str(output):
            raise Tf2TorchError(f"Cannot write to the URL {output}. Write to a local path, and upload that.")
        flags = {
            "--with-context": with_context,
            "--max-shard-size": max_shard_size is not None,
            "--tensor-parallel": tensor_parallel is not None,
            "--resume": resume,
        }
        given = [flag for flag, is_given in flags.items() if is_given]
        if output is None:
            output = default_name if given else f"{default_name}.safetensors"
        self.path, self.wrap, self.extra = Path(os.path.expanduser(output)), wrap, extra or {}
        self.max_shard_size, self.tensor_parallel = max_shard_size, tensor_parallel
        self.with_context, self.resume = with_context, resume
        if self.with_context and self.path.suffix == ".ckpt":
            self.path = self.path.with_suffix("")  # as in NeMo, NAME.ckpt stands for the folder NAME
        self._suffix = self.path.suffix.lower()
        self.is_folder = self._suffix not in (".safetensors", *TORCH_SUFFIXES)
        if self._suffix in _MISTAKEN_SUFFIXES and not (self.resume and os.path.isdir(Staging(self.path).root)):
            raise Tf2TorchError(f"{self.path} would be a folder. End a file's name with .safetensors, .pt or .ckpt.")
        if given and not self.is_folder:
            raise Tf2TorchError(f"{given[0]} writes a folder. Name one, as in -o {self.path.with_suffix('')}.")
        if self.tensor_parallel is not None:
            if not isinstance(self.tensor_parallel, int) or self.tensor_parallel < 1:
                raise Tf2TorchError(f"--tensor-parallel {self.tensor_parallel} is not a whole number from 1 up.")
            if with_context or max_shard_size is not None:
                raise Tf2TorchError(f"--tensor-parallel writes one file for each rank. Leave out {given[0]}.")
        if self.wrap is not None and self._suffix not in TORCH_SUFFIXES:
            raise Tf2TorchError("--wrap needs a .pt, .pth, .bin or .ckpt output: safetensors cannot nest.")
        if self.wrap is None and self._suffix == ".ckpt":
            self.wrap = "state_dict"
        if not isinstance(self.extra, Mapping):
            raise Tf2TorchError("""--extra takes a dict, such as {"epoch": 0}.""")
        if self.extra and self.wrap is None:
            raise Tf2TorchError("--extra adds entries beside the state dict, so it needs --wrap KEY.")
        if self.wrap in self.extra:
            raise Tf2TorchError(f"--extra has the key `{self.wrap}`, where the state dict goes. Rename one of them.")
        self.shard_size = _parse_size(self.max_shard_size)

    @property
    def is_lightning(self) -> bool:
        return self._suffix == ".ckpt" and self.wrap == "state_dict"

    @property
    def is_safetensors(self) -> bool:
        return self.is_folder or self._suffix == ".safetensors"


@dataclass(frozen=True)
class Output:
    """A destination, with all that is written there beside the tensors."""

    place: Destination
    inputs: list[Path]  # of the run, which it must never replace
    config: dict[str, Any] | None = None
    lightning: dict[str, Any] = field(default_factory=dict)  # the entries that hold the hyperparameters
    parallel: TensorParallel | None = None
    context: Context | None = None
    optimizer: tuple[str, dict[str, Any]] | None = None  # the state dict's key, and the entries beside it
    companions: Mapping[str, Path | bytes] = field(default_factory=dict)  # of a folder: files to copy, or contents

    @property
    def folder_changes(self) -> FolderChanges:
        from tf2torch.writers.folder_changes import FolderChanges

        mappings = self.context.mappings if self.context else {"mapping.yaml": b""}
        context = mappings if self.place.with_context else None
        return FolderChanges(self.place.path, self.inputs, self.config is not None, context, self.companions)

    def changes(self, force: bool, targets: Sequence[Target] | None = None, ranks: int = 1) -> Changes:
        """What writing will do. Only with the targets are the names of a folder's shards known."""
        if not self.place.is_folder:
            return Changes.to_file(self.place.path, self.inputs, force)
        journal.restore(self.place.path)
        with atomic.explaining(self.place.path):
            Staging(self.place.path).check(self.inputs)
            made = self._folder(targets or [])
            names = None if targets is None else made.names(made.shards(ranks))
            return made.changes.decide(names, force or self.place.resume)

    def rehearse(self, targets: Sequence[Target], ranks: int) -> None:
        """Refuse what the format cannot hold."""
        for part in (
            [shard.targets for shard in self._folder(targets).shards(ranks)] if self.place.is_folder else [targets]
        ):
            self._file(part)

    def nbytes(self, targets: Sequence[Target]) -> int:
        ranks, cuts = (self.parallel.ranks, self.parallel.cuts) if self.parallel else (1, {})
        return sum(target.value.nbytes * (1 if target.key in cuts else ranks) for target in targets)

    def write(self, targets: Sequence[Target], force: bool, team: Team, facts: dict[str, Any]) -> list[str]:
        """Returns notes. A run that resumes this one must have the same `facts`."""
        if self.place.is_folder:
            from tf2torch.writers.folder_job import FolderJob

            job = FolderJob(self._folder(targets), self.place.path, team, facts, force, self.place.resume)
            job.run()
            return job.notes
        if team.leads:
            layout = self._file(targets)
            with self.changes(force).writing() as temporary, layout.writing(temporary) as sink:
                engine.run(targets, sink, team.tick, to_file=True)
        return ["Rank 0 wrote this file alone. To share the work, name a folder with -o."] if team.size > 1 else []

    def _folder(self, targets: Sequence[Target]) -> Folder:
        from tf2torch.writers.folder import Folder

        return Folder(targets, self.place.shard_size, self.parallel, self.config, self.context, self.folder_changes)

    def _file(self, targets: Sequence[Target]) -> SafetensorsFile | TorchFile:
        if self.place.is_safetensors:
            return SafetensorsFile(targets)
        from tf2torch.writers.torch_file import TorchFile

        entries = _LIGHTNING_ENTRIES | self.lightning if self.place.is_lightning else {}
        wrap, state = self.optimizer or (self.place.wrap, {})
        return TorchFile(targets, wrap, {**entries, **state, **self.place.extra})
