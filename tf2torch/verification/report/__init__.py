"""The verifier's findings, for programs, terminals and browsers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from tf2torch.common.text import count
from tf2torch.verification.report.cause_names import Cause as Cause
from tf2torch.verification.report.cause_names import CodeCause

if TYPE_CHECKING:
    from tf2torch.frontends.trace import Choice

Status = Literal["ok", "mismatch", "unchecked"]


@dataclass
class Finding:
    """One torch layer, or one of the model's outputs."""

    name: str  # the torch module or output
    source: str  # the TensorFlow layer or output
    kind: str = ""  # the torch class
    status: Status = "unchecked"
    error: float | None = None  # relative L2; infinite for NaN or another shape
    floor: float | None = None  # the error that rounding alone gives here
    cause: Cause | None = None
    fix: str | None = None  # for an unknown cause, the evidence; for an unchecked layer, the reason
    place: Literal["layer", "input"] = "layer"  # "input": the layer is sound, and what feeds it is not
    difference: list[list[float]] | None = field(default=None, repr=False)  # at most 64 × 64; rows are `axes[0]`
    axes: tuple[str, str] = ("height", "width")
    probe: str = ""  # the one that showed the fault, unless the first call did

    def as_json(self) -> dict[str, Any]:
        finite = {"error": _finite(self.error), "floor": _finite(self.floor)}
        names = ("name", "source", "kind", "status", "cause", "fix", "place", "probe")
        return {**{name: getattr(self, name) for name in names}, **finite}


@dataclass
class ProbeResult:
    """How the untouched model did on one input, or on one sequence of calls."""

    description: str
    status: Literal[Status, "warning"]  # "warning": it differs where a sound port may
    error: float | None = None  # of its worst output
    detail: str = ""  # what differed, or why it was not run

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "error": _finite(self.error)}


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


@dataclass(repr=False)
class Report:
    """True if the port is right, so `assert tf2torch.verify(...)` works and shows the table when it fails."""

    source: str
    model: str
    layers: list[Finding]  # in execution order
    outputs: list[Finding]
    warnings: list[str]
    failure: str | None = None  # why the torch model could not run to its end
    interface: Sequence[str] = ()  # the call that was judged, as lines of Python
    conditions: Sequence[str] = ()  # what a pass rests on that neither names nor shapes settle
    probes: Sequence[ProbeResult] = ()
    coverage: Sequence[Choice] = ()
    proposed_interface: str | None = None  # lines for the mapping, with which the port was seen to pass
    strict: bool = False

    @property
    def ok(self) -> bool:
        return self.agrees and not (self.strict and self.gaps)

    @property
    def agrees(self) -> bool:
        """Whether it passes without `strict`."""
        compared = any(output.status == "ok" for output in self.outputs)
        probes_agree = all(probe.status != "mismatch" for probe in self.probes)
        return compared and probes_agree and not self.failure and not self.mismatches

    @property
    def gaps(self) -> list[str]:
        """What `strict` does not accept."""
        numbers = {
            "condition": len(self.conditions),
            "unchecked layer": sum(layer.status == "unchecked" for layer in self.layers),
            "unchecked output": sum(output.status == "unchecked" for output in self.outputs),
            "unchecked probe": sum(probe.status == "unchecked" for probe in self.probes),
            "uncovered choice": sum(not choice.is_covered for choice in self.coverage),
        }
        return [count(number, noun) for noun, number in numbers.items() if number]

    @property
    def mismatches(self) -> list[Finding]:
        return [finding for finding in (*self.layers, *self.outputs) if finding.status == "mismatch"]

    @property
    def weights_are_right(self) -> bool:
        """Whether it passed, or all that is wrong lies in the torch model's code or in an undeclared interface."""
        if self.agrees or self.proposed_interface:
            return True
        causes = {finding.cause for finding in self.mismatches if finding.cause}
        return not self.failure and bool(causes) and causes.issubset(get_args(CodeCause))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        from tf2torch.verification.report.text import as_text

        return as_text(self)

    __repr__ = __str__

    def as_json(self) -> dict[str, Any]:
        from tf2torch.verification.report.text import verdict

        return {
            "ok": self.ok,
            "verdict": verdict(self),
            "layers": [layer.as_json() for layer in self.layers],
            "outputs": [output.as_json() for output in self.outputs],
            "warnings": self.warnings,
            "failure": self.failure,
            "interface": list(self.interface),
            "conditions": list(self.conditions),
            "probes": [probe.as_json() for probe in self.probes],
            "coverage": [asdict(choice) for choice in self.coverage],
            "proposed_interface": self.proposed_interface,
            "strict": self.strict,
        }

    def as_html(self) -> str:
        """One self-contained page."""
        from tf2torch.verification.report.page import as_page

        return as_page(self)

    def _repr_html_(self) -> str:
        from tf2torch.verification.report.page import as_frame

        return as_frame(self)
