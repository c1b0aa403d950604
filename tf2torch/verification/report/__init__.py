"""The verifier's findings, for programs, terminals and browsers."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Status = Literal["ok", "mismatch", "unchecked"]
# A fix for one of these changes the torch model's code, and none of its weights.
CodeCause = Literal[
    "epsilon", "padding", "stride", "dilation", "pooling", "activation", "resize", "depth_to_space", "lrn"
]
Cause = Literal[
    CodeCause, "layout", "flatten_order", "swapped_weights", "gate_order", "forget_bias", "reset_after", "heads",
    "groups", "wiring", "input", "training_mode", "weights", "unknown",
]  # fmt: skip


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

    def as_json(self) -> dict[str, Any]:
        numbers = {"error": self.error, "floor": self.floor}
        finite = {name: n if n is not None and math.isfinite(n) else None for name, n in numbers.items()}
        names = ("name", "source", "kind", "status", "cause", "fix", "place")
        return {**{name: getattr(self, name) for name in names}, **finite}


@dataclass(repr=False)
class Report:
    """True if the port is right, so `assert tf2torch.verify(...)` works and shows the table when it fails."""

    source: str
    model: str
    layers: list[Finding]  # in execution order
    outputs: list[Finding]
    warnings: list[str]
    failure: str | None = None  # why the torch model could not run to its end

    @property
    def ok(self) -> bool:
        compared = any(layer.status == "ok" for layer in self.layers)
        return compared and not self.failure and not self.mismatches

    @property
    def mismatches(self) -> list[Finding]:
        return [finding for finding in (*self.layers, *self.outputs) if finding.status == "mismatch"]

    @property
    def weights_are_right(self) -> bool:
        """Whether it passed, or every cause that was found lies in the torch model's code alone."""
        causes = {finding.cause for finding in self.mismatches if finding.cause}
        return self.ok or (not self.failure and bool(causes) and causes.issubset(get_args(CodeCause)))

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
        }

    def as_html(self) -> str:
        """One self-contained page."""
        from tf2torch.verification.report.page import as_page

        return as_page(self)

    def _repr_html_(self) -> str:
        from tf2torch.verification.report.page import as_frame

        return as_frame(self)
