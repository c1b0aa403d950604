"""`migrate` without a mapping: where the inferred one is kept, and whether weights may be written with it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tf2torch.api.summary import Summary, nothing_written, with_verdict
from tf2torch.api.verdicts import Verdict, held_back, verdict_on
from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import Tf2TorchError
from tf2torch.distributed.team import Team
from tf2torch.frontends.torch.settings import has_transformers_config
from tf2torch.inference.result import Inference
from tf2torch.mapping import Document
from tf2torch.writers.inferred_mapping import InferredMapping, as_document, sealed
from tf2torch.writers.output import Destination, Output

if TYPE_CHECKING:
    from torch import nn


def default_name(model: nn.Module, given: object) -> str:
    """A stock container's class says nothing about the model, so the file or module of its SPEC names it."""
    if not type(model).__module__.startswith("torch."):
        return type(model).__name__.lower()
    if not isinstance(given, str):
        return "model"
    home = given.rpartition(":")[0] or given
    return Path(home).stem if home.endswith(".py") else home.rpartition(".")[2]


class _Decision(NamedTuple):
    file: Path  # of the mapping
    content: bytes
    verdict: Verdict


class OneStep:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: nn.Module,
        place: Destination,
        inputs: list[Path],
        force: bool,
        dry_run: bool,
    ) -> None:
        self._checkpoint, self._path = checkpoint, place.path
        self._output = Output(place, inputs, config={} if has_transformers_config(model) else None)
        self._mapping = InferredMapping(place.path, place.is_folder, inputs)
        self._may_replace, self._dry_run = force or dry_run, dry_run
        self._inference: Inference | None = None  # on the first rank only

    def run(self, team: Team, infer: Callable[[], Inference], write: Callable[[Document], Summary]) -> Summary:
        team.led(self._check_changes)
        file, content, verdict = team.led(lambda: self._decide(infer()))
        if not verdict.may_write:
            summary = nothing_written(self._checkpoint)
        else:
            try:
                summary = write(as_document(file, content))
            except Tf2TorchError as error:
                if self._inference is not None and self._inference.output:
                    vars(error).setdefault("__notes__", []).append(f"The inferred mapping was saved as {file}.")
                raise
            if team.leads and not self._dry_run and file.read_bytes() != content:
                self._mapping.save(file, content)  # only now, so that a failure leaves earlier weights their mapping
                summary = replace(summary, notes=(*summary.notes, f"Replaced {file} with the mapping that was used."))
        report = None if self._inference is None else self._inference.report
        return replace(with_verdict(summary, verdict, report), inference=self._inference)

    def _check_changes(self) -> None:
        changes = self._output.changes(self._may_replace)
        changes.written.append(self._mapping.place())
        if os.path.lexists(self._mapping.usual):
            changes.advice = self._name_is_taken()
        changes.check()

    def _name_is_taken(self) -> str:
        usual = self._mapping.usual
        return f"{usual} exists. Pass --mapping {usual} to use it, or --force to infer {self._mapping.place()} anew."

    def _decide(self, inference: Inference) -> _Decision:
        self._inference, report = inference, inference.report
        is_held_back = not inference.complete or (report is not None and not report.weights_are_right)
        if file := self._mapping.holding(inference.text):
            content = file.read_bytes()
        elif os.path.lexists(self._mapping.usual) and not self._may_replace:
            raise Tf2TorchError(self._name_is_taken())  # it is not the mapping that has just been verified
        else:
            # If earlier weights stay, so does their mapping.
            file = self._mapping.place(not (is_held_back and self._path.exists()))
            content = sealed(inference.text.encode())
            if not self._dry_run and (is_held_back or not file.exists()):
                self._mapping.save(file, content)
                inference.output = file
        if not inference.complete:
            by_hand = f"complete the mapping, and migrate with --model and --mapping {file}"
            verdict = held_back(f"Change the torch model and run this again with --force. Or {by_hand}.")
        elif report is None:
            verdict = Verdict(
                text="UNVERIFIED: no model was run, so check the mapping before you rely on these weights."
            )
        else:
            verdict = verdict_on(report, file)
        return _Decision(file, content, verdict)
