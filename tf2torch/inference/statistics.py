"""Keras' Normalization on the input, against the buffers in which a torch model keeps the same statistics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import permutations

from tf2torch.inference.parts import Destination, Origin
from tf2torch.inference.proposal import Proposal, Question, RuleText
from tf2torch.inference.reshaping import reshapings

_REASON = "It may hold the mean, the variance or the deviation of {}, and no recorded value shows which"


def map_statistics(
    origin: Origin, buffers: Sequence[Destination], is_right: Callable[[list[RuleText]], bool], proposal: Proposal
) -> None:
    """Their defaults would hide that the buffers were never filled, so they get a proven rule or a question."""
    mean, variance = origin.loose["running_mean"], origin.loose["running_var"]
    forms: list[tuple[str, list[dict[str, object]]]] = [(mean, []), (variance, []), (variance, [{"power": 0.5}])]

    def rule(buffer: Destination, form: int) -> RuleText:
        path, ops = forms[form]
        ops = [*ops, *next(iter(reshapings(origin.shape, buffer.shape, may_permute=True)), [])]
        return {"from": path, "to": buffer.members[0], **({"ops": ops} if ops else {})}

    options = [[rule(a, 0), rule(b, form)] for a, b in permutations(buffers[:3], 2) for form in (1, 2)]
    proven = next((rules for rules in options if len(buffers) == 2 and is_right(rules)), None)
    if proven:
        proposal.rules[:0] = proven
        return
    for buffer in buffers:
        candidates = [rule(buffer, form) for form in range(len(forms))]
        proposal.questions.append(Question(buffer.members[0], _REASON.format(origin.name), candidates))
