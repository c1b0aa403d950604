"""What a migration did, for programs and for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.text import count, printable, size_text, some
from tf2torch.plan import Plan, Target

if TYPE_CHECKING:
    from tf2torch.api.verdicts import Verdict
    from tf2torch.inference.result import Inference
    from tf2torch.verification.report import Report


@dataclass(frozen=True, repr=False)
class Summary:
    """True unless a verification failed or a mapping is incomplete. `str(summary)` is what the command prints."""

    source: str
    output: Path | None  # None if nothing was written
    keys: tuple[str, ...]
    nbytes: int
    mapped: tuple[str, ...]  # source paths
    ignored: tuple[str, ...]
    set_aside: Mapping[str, str]  # source path to role
    notes: tuple[str, ...]
    plan: tuple[str, ...]  # a line for each key: its shape, its source and how it is made; dry runs only
    ok: bool = True
    verdict: str = ""  # what to know about a mapping that has not passed verification
    inference: Inference | None = None  # if the mapping was inferred; on the first rank only
    verified: bool = False  # the torch model with these weights was compared with TensorFlow, and passed
    report: Report | None = None  # of that comparison, passed or not; on the first rank only

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return as_text(self)

    __repr__ = __str__

    def _lines(self) -> list[str]:
        said = {*(self.inference.notes if self.inference is not None else ())}
        said.update(self.report.warnings if self.report is not None else ())
        return [
            f"Source     {self.source}",
            f"Mapped     {count(len(self.mapped), 'tensor')} to {count(len(self.keys), 'key')}, "
            f"{size_text(self.nbytes)}",
            f"Ignored    {count(len(self.ignored), 'weight')}" + (f": {some(self.ignored)}" if self.ignored else ""),
            f"Set aside  {self._set_aside_text()}",
            f"Verified   {self._verified_text()}",
            *([f"Wrote      {self.output}"] if self.output else []),
            *(note for note in dict.fromkeys(self.notes) if note not in said),
        ]

    def _verified_text(self) -> str:
        if self.verified:
            return "yes"
        return "no: not compared with TensorFlow" if self.ok else "no: FAILED"

    def _set_aside_text(self) -> str:
        roles = Counter(self.set_aside.values())
        state = some(path for path, role in self.set_aside.items() if role == "state")
        parts = [f"{n:,} {role}" + (f" ({state})" if role == "state" else "") for role, n in sorted(roles.items())]
        return count(len(self.set_aside), "tensor") + (f": {', '.join(parts)}" if parts else "")


def as_text(summary: Summary, with_plan: bool = False) -> str:
    lines = []
    if summary.ok or summary.keys:  # otherwise the weights were held back
        lines = summary._lines()
        if with_plan:
            lines = [*summary.plan, "", *lines, "Dry run: nothing was written."]
    if summary.verdict:
        lines.append(summary.verdict)
    text = "\n".join(map(printable, lines))
    before = summary.report if summary.inference is None else summary.inference
    return text if before is None else f"{before}\n\n{text}"


def nothing_written(checkpoint: Checkpoint) -> Summary:
    return Summary(checkpoint.location, None, (), 0, (), (), {}, (), ())


def with_verdict(summary: Summary, verdict: Verdict, report: Report | None) -> Summary:
    return replace(summary, ok=verdict.ok, verdict=verdict.text, verified=verdict.verified, report=report)


def summarise(checkpoint: Checkpoint, plan: Plan, output: Path | None, with_plan: bool = False) -> Summary:
    return Summary(
        source=checkpoint.location,
        output=output,
        keys=tuple(plan.targets),
        nbytes=plan.nbytes,
        mapped=tuple(tensor.path for tensor in plan.mapped),
        ignored=tuple(tensor.path for tensor in plan.ignored),
        set_aside={tensor.path: tensor.role for tensor in plan.set_aside},
        notes=tuple(plan.notes),
        plan=tuple(map(_plan_line, plan.targets.values())) if with_plan else (),
    )


def _plan_line(target: Target) -> str:
    steps = ", ".join(step if len(step) <= 72 else step[:71] + "…" for step in target.steps) or "copy"
    return printable(f"{target.key}  {target.value.shape} {target.value.dtype}  <-  {target.origin}  [{steps}]")
