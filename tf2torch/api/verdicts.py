"""Whether a migration is verified, and what its result allows: weights that may be wrong are held back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tf2torch.common.errors import MappingError, Tf2TorchError
from tf2torch.mapping import Document

if TYPE_CHECKING:
    from tf2torch.verification.report import Report

_HISTORY = {
    "failed": "FAILED verification when it was inferred",
    "pending": "was inferred, and has not passed verification",
    "skipped": "was inferred from names and shapes, with no model run",
}


class Verdict(NamedTuple):
    ok: bool = True
    may_write: bool = True
    verified: bool = False
    text: str = ""


def verdict_on(report: Report, mapping: object) -> Verdict:
    if report.ok:
        return Verdict(verified=True)
    if not report.weights_are_right:
        return held_back(f"Fix the torch model or {mapping}", mapping)
    return Verdict(ok=False, text="The weights are right, but the torch model needs the changes named above.")


def held_back(remedy: str, mapping: object) -> Verdict:
    advice = f"{remedy}, then migrate with --mapping {mapping} and --model, which verifies it if a model can be run."
    return Verdict(ok=False, may_write=False, text=f"No weights were written. {advice}")


def unverified_warning(document: Document) -> str:
    """Empty unless the mapping records that it has not passed."""
    if not document.verification:
        return ""
    return f"UNVERIFIED: {document.name} {_HISTORY[document.verification]}, so these weights may be wrong."


class Verification:
    """The check before migrating with a given mapping. `run` verifies, and is None if nothing can or may be run."""

    def __init__(self, document: Document, run: Callable[[], Report] | None, is_demanded: bool) -> None:
        self._document, self._run, self._is_demanded = document, run, is_demanded
        self.report: Report | None = None

    @property
    def is_due(self) -> bool:
        return self._run is not None and (self._is_demanded or self._document.verification in ("failed", "pending"))

    def decide(self) -> Verdict:
        document, warning = self._document, unverified_warning(self._document)
        if self._run is None or not self.is_due:
            return Verdict(text=warning and f"{warning} To check them, pass --verify and --model.")
        try:
            self.report = self._run()
        except Tf2TorchError as error:
            if self._is_demanded or isinstance(error, MappingError):
                raise
            return Verdict(text=f"{warning} It could not be verified now: {error}")
        verdict = verdict_on(self.report, document.name)
        if verdict.verified and document.verification:
            return verdict._replace(text=f"It passes now, so you may delete `verification` from {document.name}.")
        return verdict
