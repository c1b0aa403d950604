"""Whether a migration is verified, and what its result allows: weights that may be wrong are held back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tf2torch.api.arguments import PathLike, recorded, working_model
from tf2torch.api.planning import plan_to_verify
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import with_ema
from tf2torch.common.errors import MappingError, Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.frontends.torch.spec import Arguments
from tf2torch.mapping import Document

if TYPE_CHECKING:
    from torch import nn

    from tf2torch.frontends.trace import Trace
    from tf2torch.verification.report import Report

_HISTORY = {
    "failed": "FAILED verification when it was inferred",
    "pending": "was inferred, and has not passed verification",
    "skipped": "was inferred, and never compared with TensorFlow",
}


class Verdict(NamedTuple):
    ok: bool = True
    may_write: bool = True
    verified: bool = False
    text: str = ""


def verified(
    document: Document, checkpoint: Checkpoint, model: nn.Module, run: Trace, ema: bool, strict: bool
) -> Report:
    """Fill the model as the mapping says, and compare it with the recorded run."""
    from tf2torch.frontends.torch.filling import fill
    from tf2torch.verification.comparison import compare

    plan = plan_to_verify(document, checkpoint, model, ema)
    fill(model, list(plan.targets.values()))
    weights = with_ema(checkpoint) if ema else checkpoint
    return compare(model.eval(), weights, plan, run, None, strict, document.interface)


def verdict_on(report: Report, mapping: object) -> Verdict:
    if report.ok:
        return Verdict(verified=True)
    if report.agrees:
        return held_back(f"--strict does not accept {' and '.join(report.gaps)}. Settle that, or leave it out.")
    if report.proposed_interface:
        text = (
            "The weights are right, but the torch model is not called as TensorFlow's is. If that is intended, accept "
            f"the `interface` lines above in {mapping}, and check them with `tf2torch verify`."
        )
        return Verdict(ok=False, text=text)
    if not report.weights_are_right:
        again = f"migrate with --model and --mapping {mapping}, which verifies again"
        return held_back(f"Correct the torch model or the mapping, and {again}.")
    return Verdict(ok=False, text="The weights are right, but the torch model needs the changes named above.")


def held_back(remedy: str) -> Verdict:
    return Verdict(ok=False, may_write=False, text=f"No weights were written. {remedy}")


def unverified_warning(document: Document) -> str:
    """Empty unless the mapping records that it has not passed."""
    if not document.verification:
        return ""
    return f"UNVERIFIED: {document.name} {_HISTORY[document.verification]}, so these weights may be wrong."


@dataclass
class Verification:
    """The check before migrating with a given mapping. It is due on demand, or if the mapping has not passed."""

    document: Document
    model: nn.Module | str | None  # None if no model may be run
    model_args: Arguments
    trace: PathLike | None
    options: RecordingOptions
    ema: bool
    strict: bool
    is_demanded: bool
    report: Report | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self._says_how_to_run and not self._is_due:
            raise Tf2TorchError(
                "With --mapping, a trace and options for recording serve only to verify. "
                "Leave them out, or pass --verify and --model."
            )

    @property
    def _says_how_to_run(self) -> bool:
        return self.trace is not None or self.options.any_given

    @property
    def _is_due(self) -> bool:
        return self.model is not None and (self.is_demanded or bool(self.document.verification))

    def decide(self, checkpoint: Checkpoint) -> Verdict:
        document, warning = self.document, unverified_warning(self.document)
        if not self._is_due:
            return Verdict(text=f"{warning} To check them, pass --verify and --model." if warning else "")
        try:
            self.report = self._run(checkpoint)
        except Tf2TorchError as error:
            if self.is_demanded or self._says_how_to_run or isinstance(error, MappingError):
                raise
            return Verdict(text=f"{warning} It could not be verified now: {' '.join(str(error).split())}")
        verdict = verdict_on(self.report, document.name)
        if verdict.verified and document.verification:
            return verdict._replace(text=f"It passes now, so you may delete `verification` from {document.name}.")
        return verdict

    def _run(self, checkpoint: Checkpoint) -> Report:
        assert self.model is not None
        # Recording comes first, so that no torch model is built in memory for a source that cannot be run.
        with recorded(with_ema(checkpoint) if self.ema else checkpoint, self.trace, self.options) as run:
            model = working_model(self.model, self.model_args)
            report = verified(self.document, checkpoint, model, run, self.ema, self.strict)
        report.warnings += checkpoint.notes
        return report
