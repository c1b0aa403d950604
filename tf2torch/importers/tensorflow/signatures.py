"""Choose among a model's signatures."""

from collections.abc import Iterable

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import did_you_mean, some


def choose_signature(names: Iterable[str], wanted: str | None) -> str | None:
    known = sorted(name for name in names if not name.startswith("__saved_model"))
    if wanted is not None and wanted not in known:
        advice = did_you_mean(wanted, known) if known else "It has none: leave out --signature."
        raise Tf2TorchError(f"The model has no signature `{wanted}`. {advice}")
    if wanted or not known:
        return wanted
    if usual := [name for name in ("serving_default", "serve", "default", "predict") if name in known]:
        return usual[0]
    if len(known) > 1:
        raise Tf2TorchError(f"The model has several signatures. Pass --signature with one of: {some(known, 24)}.")
    return known[0]
