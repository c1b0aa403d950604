"""Write a folder with any number of ranks, or continue one. The first rank alone prepares and publishes it."""

from __future__ import annotations

import filecmp
from contextlib import suppress
from pathlib import Path
from typing import Any

from tf2torch.common.errors import CheckError, SourceError, Tf2TorchError
from tf2torch.common.text import count, some
from tf2torch.distributed.team import RankLostError, Team
from tf2torch.writers import atomic, progress_file, shards
from tf2torch.writers.changes import Changes
from tf2torch.writers.folder import Folder
from tf2torch.writers.folder_changes import is_occupied
from tf2torch.writers.progress_file import ResumeManifest
from tf2torch.writers.shards import Shard, State, check, stored_in
from tf2torch.writers.staging import Staging


class FolderJob:
    def __init__(self, folder: Folder, path: Path, team: Team, facts: dict[str, Any], force: bool, resume: bool):
        self.notes: list[str] = []
        self._folder, self._path, self._team, self._facts = folder, path, team, facts
        self._force, self._resume = force, resume
        self._staging = Staging(path)
        self._continues = False  # an earlier run's work is at stake
        self._wrote = False
        self._repairs = False  # the output's own files may be replaced, though --force was not given

    def run(self) -> None:
        team = self._team
        try:
            with team.together(), atomic.explaining(self._path):
                team.share(None)  # every rank has chosen the staging folder before the first one creates it
                everything = self._shards(team.led(self._begin))
                kept = self._write([shard for shard in everything if shard.rank == team.rank], everything)
                team.led(lambda: self._publish(everything, kept))
        except BaseException as error:
            with suppress(OSError):
                self._clean_up(error)
            raise
        finally:
            self._staging.unlock()

    def _begin(self) -> dict[str, list[str]] | None:
        """The keys in each file, if an earlier run has settled that."""
        staging, folder = self._staging, self._folder
        staging.lock()
        self._continues = self._resume and staging.progress.is_file()
        earlier = progress_file.load(staging.progress) if self._resume else None
        if earlier:
            earlier.require_same(self._facts, self._path)
            self._force |= earlier.force
        else:
            if staging.has_shards():
                self.notes.append("Started over, in place of an interrupted run. --resume would have continued it.")
            staging.clear()
            found = self._recognise() if self._resume else None
            cut = found or folder.shards(self._team.size)
            changes = self._changes(cut)
            if found is None and is_occupied(staging.final) and not self._force:
                if self._resume and (present := self._present()):
                    raise _differs(self._path, [path.name for path in present], changes)
                raise changes.unforced()
            begun = ResumeManifest(self._facts, self._force, _listing(cut))
            begun.save(staging.progress)
            earlier = begun if found else None
        folder.weights_in(staging.new).mkdir(parents=True, exist_ok=True)
        return earlier.shards if earlier else None

    def _changes(self, cut: list[Shard]) -> Changes:
        """Without --force a resumed run may still mend its own output, so that is judged apart from this."""
        changes = self._folder.changes.decide(self._folder.names(cut), force=True)
        changes.check()
        return changes

    def _present(self) -> list[Path]:
        return [self._staging.final / path.relative_to(self._path) for path in self._folder.changes.earlier_shards()]

    def _recognise(self) -> list[Shard] | None:
        """The shards of an output that was published, whether or not it is still complete."""
        present = self._present()
        keys = {path.name: set(stored) for path in present if (stored := stored_in(path))}
        if present:
            for cut in self._folder.possible_cuts(present[0].name):
                if all(keys.get(name, set(listed)) == set(listed) for name, listed in _listing(cut).items()):
                    return cut
        return None

    def _shards(self, listed: dict[str, list[str]] | None) -> list[Shard]:
        if not self._staging.progress.is_file():
            raise Tf2TorchError(f"{self._path} is not the folder that rank 0 sees. Write to a shared disk.")
        if listed is None:
            return self._folder.shards(self._team.size)
        if (found := self._folder.shards_as_listed(listed, self._team.size)) is None:
            raise progress_file.damaged(self._staging.progress)
        return found

    def _write(self, own: list[Shard], everything: list[Shard]) -> list[Path]:
        """Returns the files of the output that are right as they are."""
        team, folder, context = self._team, self._folder, self._folder.context
        staged, final = folder.weights_in(self._staging.new), folder.weights_in(self._staging.final)
        in_staging = check(own if self._resume else [], staged, context, team)
        unfinished = [shard for shard in own if in_staging.get(shard.name, State.RIGHT) is not State.RIGHT]
        for shard in unfinished:
            (staged / shard.name).unlink(missing_ok=True)
        in_final = check(unfinished, final, context, team)
        for theirs in team.share((in_staging, in_final)):
            in_staging, in_final = in_staging | theirs[0], in_final | theirs[1]
        right = {name for found in (in_staging, in_final) for name, state in found.items() if state is State.RIGHT}
        if self._resume:
            team.led(lambda: self._guard_output(in_final, everything))
            self._note_resumed(len(right), len(everything), [in_staging] if self._force else [in_staging, in_final])

        done = sum(shard.nbytes for shard in own if shard.name in right)
        left = [shard for shard in own if shard.name not in right]
        self._wrote = True
        shards.write(left, staged, context, lambda written: team.tick(done + written))
        for checksums in team.share(context.checksums if context else {}):
            if context:
                context.checksums.update(checksums)
        return [final / name for name, state in in_final.items() if state is State.RIGHT]

    def _guard_output(self, states: dict[str, State], everything: list[Shard]) -> None:
        """Without --force, `--resume` mends what is plainly a damaged copy of this output, and replaces no model."""
        final, index = self._folder.weights_in(self._staging.final), self._folder.index_name(len(everything))
        present = self._present()
        if self._force or not present:
            return
        known = {final / name for name in states}
        other = [name for name, state in states.items() if state is State.OTHER]
        other += [path.name for path in present if path not in known]
        opens = set(states.values()) <= {State.RIGHT, State.OTHER} and (not index or (final / index).is_file())
        if other and (opens or State.RIGHT not in states.values() or not known.issuperset(present)):
            raise _differs(self._path, other, self._changes(everything))
        self._repairs = True

    def _note_resumed(self, kept: int, total: int, found: list[dict[str, State]]) -> None:
        wrong = [name for states in found for name, state in states.items() if state is State.OTHER]
        self.notes.append(f"Resumed: kept {kept:,} of {count(total, 'shard')}, after comparing them with the source.")
        self.notes += [f"Wrote again what held other values: {some(sorted(wrong))}."] if wrong else []

    def _publish(self, everything: list[Shard], kept: list[Path]) -> None:
        staging, folder = self._staging, self._folder
        for shard in everything:
            paths = [folder.weights_in(root) / shard.name for root in (staging.new, staging.final)]
            if not (paths[0].is_file() or paths[1] in kept):
                raise Tf2TorchError(f"Rank 0 cannot see {paths[0]}. Write to a disk that all ranks share.")
        folder.describe(staging.new, everything)
        changes = self._changes(everything)
        if not self._force and changes.occupied:
            if not (self._repairs or self._continues):
                raise changes.unforced()
            if changed := self._changed_beside_shards():
                raise _differs(self._path, changed, changes)
        staging.publish(changes, set(kept))
        if changes.removed:
            self.notes.append(f"Removed with the earlier model: {', '.join(map(str, changes.removed))}.")
        staging.remove()

    def _changed_beside_shards(self) -> list[str]:
        """A config or a context that the user may have edited."""
        new, final = self._staging.new, self._staging.final
        files = [*new.rglob("config.json"), *new.rglob("*.yaml")]
        pairs = [(file, final / file.relative_to(new)) for file in files]
        return [old.name for file, old in pairs if old.is_file() and not filecmp.cmp(file, old, shallow=False)]

    def _clean_up(self, error: BaseException) -> None:
        """Keep finished shards for `--resume`, unless the input was at fault."""
        staging, team = self._staging, self._team
        if not staging.progress.is_file():
            staging.remove()
            return
        all_stopped = team.size == 1 or team.failed
        at_fault = isinstance(error, SourceError | CheckError)
        if not self._continues and all_stopped and (at_fault or not staging.has_shards()):
            staging.remove()
        elif self._wrote or isinstance(error, RankLostError | KeyboardInterrupt):
            hint = f"{self._path} is not complete. Add --resume to continue from the shards in {staging.root}."
            error.__notes__ = [hint]


def _listing(cut: list[Shard]) -> dict[str, list[str]]:
    return {shard.name: [target.key for target in shard.targets] for shard in cut}


def _differs(path: Path, names: list[str], changes: Changes) -> Tf2TorchError:
    return changes.refusal(
        f"Cannot resume {path}: this source, mapping and options do not give {some(sorted(names))}. "
        "What is there is damaged, or belongs to another model. Add --force to replace it."
    )
