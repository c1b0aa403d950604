"""Name what can make the resumed steps differ, although the source cannot show whether it does."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from tf2torch.common.text import some
from tf2torch.optimizers.kinds import tensorflow_defaults
from tf2torch.optimizers.stored_run import Run

if TYPE_CHECKING:
    import torch

_TORCH_DEFAULTS = {"alpha": 0.99, "eps": 1e-8, "weight_decay": 0.01}


def doubts(
    run: Run, given: Sequence[dict[str, Any]], model: torch.nn.Module, trained: Collection[torch.Tensor]
) -> list[str]:
    """`given` is each group's settings as the user built it."""
    notes = _forgotten_settings(run, given) + _embeddings(run, given, model, trained)
    if not run.slots:
        notes.append(
            "SGD without momentum keeps no slots to show which weights it trained. "
            "Call requires_grad_(False) on any that were frozen."
        )
    return notes


def _forgotten_settings(run: Run, given: Sequence[dict[str, Any]]) -> list[str]:
    notes, usual = [], tensorflow_defaults(run.kind, run.family)
    unlike = [
        f"{name}={value:g}, where {run.family} has {usual[name]:g}"
        for name, value in _TORCH_DEFAULTS.items()
        if name not in run.settings and usual.get(name, value) != value and any(g[name] == value for g in given)
    ]
    if unlike:
        notes.append(f"Check these, which are torch's defaults and not TensorFlow's: {'; '.join(unlike)}.")
    if "momentum_buffer" in run.slots and not _has_momentum(run, given) and "momentum" not in run.settings:
        notes.append(
            f"With momentum=0, the stored momentum buffers are dropped. {run.title} keeps them either way, "
            "so give the torch optimizer `momentum` if TensorFlow had any."
        )
    return notes


def _has_momentum(run: Run, given: Sequence[dict[str, Any]]) -> bool:
    return any(run.settings.get("momentum", group.get("momentum")) for group in given)


def _embeddings(
    run: Run, given: Sequence[dict[str, Any]], model: torch.nn.Module, trained: Collection[torch.Tensor]
) -> list[str]:
    """A lookup has a sparse gradient in TensorFlow, unless the table is also used whole, which no file shows."""
    import torch

    tables = [
        f"{name}.weight".lstrip(".")
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.weight in trained
    ]
    skips_rows = run.family in ("TF1", "legacy Keras") and _has_momentum(run, given)
    if run.family == "Keras 3" and run.kind != "SGD":
        habit = "squares the gradient of each lookup apart, and torch their sum. Rows that recur in a batch"
    elif skips_rows or (run.family, run.kind) == ("TF1", "RMSprop"):
        habit = "updates only the rows that are looked up, and torch all. Rows that a batch lacks"
    else:
        return []
    return [f"In {some(tables)}, {run.title} {habit} will take other steps."] if tables else []
