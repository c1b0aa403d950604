"""Make the Plan, and account for every weight of the source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint.computed import computed_notes, computed_storage, with_computed
from tf2torch.common.dtypes import DType
from tf2torch.common.text import count, group_paths, natural_key, some
from tf2torch.mapping.document import Document, Layout
from tf2torch.mapping.keeping import keep_own_values
from tf2torch.mapping.model_check import Parameter, check_model
from tf2torch.mapping.parametrisations import fill_parametrisations
from tf2torch.mapping.patterns import Pattern
from tf2torch.mapping.problems import Problem, malformed, mapping_error
from tf2torch.mapping.resolver import Resolver, Scope
from tf2torch.mapping.rules import Outcome, RuleWalker
from tf2torch.mapping.stated_biases import StatedBiases
from tf2torch.mapping.templates import CaptureError
from tf2torch.mapping.wildcards import Names
from tf2torch.plan import Plan, Target, build

_HINTS = 3


def make_plan(
    document: Document,
    checkpoint: Checkpoint,
    model: Mapping[str, Parameter] | None = None,
    dtype: DType | None = None,
    hints: tuple[str, ...] = (),
) -> Plan:
    """Raises one MappingError with all that is wrong. `hints` about the source are added to it."""
    plan = Plan()
    checkpoint = with_computed(checkpoint, document.computed.values())
    try:
        document = _with_numberings(document, checkpoint)
        resolver = Resolver(checkpoint, document.tables)
        layout = _choose_layout(document, resolver, hints)
        ignored = {t for pattern in document.ignore + layout.ignore for t in resolver.tensors(pattern)}
    except CaptureError as error:
        raise mapping_error([*document.problems, malformed(document.name, str(error))]) from None
    plan.layout, plan.target = layout.name, f"{layout.target}\n{document.target}".strip()
    if layout.name:
        plan.notes.append(f"Recognised the layout: {layout.name}.")
    walker = RuleWalker(document, resolver)
    outcome = walker.walk(layout.rules + document.rules)
    taken = {tensor for target in outcome.targets + outcome.overrides for tensor in target.value.sources()}
    biases = StatedBiases(checkpoint, taken | ignored)
    if biases.joined:
        walker = RuleWalker(document, resolver, biases.joined)
        outcome = walker.walk(layout.rules + document.rules)
    if biases.needless:
        ignored |= biases.needless
        plan.notes.append(f"Left behind {count(len(biases.needless), 'bias vector')} holding only zeros.")
    problems = [*document.problems, *outcome.problems, *_collect_targets(outcome, plan), *_counted_twice(plan)]

    used = {tensor for target in plan.targets.values() for tensor in target.value.sources()}
    problems += _folded_twice(document, used)
    folded = {part.path for storage in map(computed_storage, used) if storage for part in storage.parts}
    left_over, attempted = [], set(outcome.attempted)
    for tensor in checkpoint.tensors.values():
        if tensor in used or tensor.path in folded:
            plan.mapped.append(tensor)
        elif tensor.role != "weight":
            plan.set_aside.append(tensor)
        elif tensor in ignored:
            plan.ignored.append(tensor)
        elif tensor not in attempted:
            left_over.append(tensor)
    undecided = still_undecided(document, [*plan.targets, *outcome.attempted_keys])
    if undecided:
        problems.append(undecided_problem(document, undecided, len(left_over)))
    elif left_over:
        problems.append(_left_over(document, checkpoint, left_over, walker.why_passed_over(left_over)))
    problems += keep_own_values(plan, document, model)
    if model is not None:
        biases.supply_zeros(plan, model)
        misfits, unwritten = fill_parametrisations(plan, model)
        problems += misfits + check_model(plan, model, document.name, [*outcome.attempted_keys, *undecided, *unwritten])
    if not problems and not plan.targets:
        problems.append(Problem(document.name, ("no rule writes anything, so the output would be empty.",)))
    if problems:
        raise mapping_error(problems, hints)

    whole = (target.value for target in plan.targets.values() if target.plain is None)
    plan.notes += computed_notes(dict.fromkeys(tensor for value in whole for tensor in value.sources()))
    plan.notes += walker.ambiguities()
    if learned := [t.path for t in plan.set_aside if t.role == "preprocessing" and t not in ignored]:
        plan.notes.append(
            f"Left behind what preprocessing learned, such as a vocabulary: {some(learned, 24)}. The model needs it to "
            "read raw inputs. Map it to a module of tf2torch.nn, or list it under `ignore`."
        )
    plan.notes += dict.fromkeys(note for t in plan.targets.values() if t.remarks for note in t.remarks.notes)
    neutral = [key for key, target in plan.targets.items() if target.supplied and target.value.shape]
    if neutral:
        plan.notes.append(f"Wrote ones or zeros where TensorFlow stores no tensor: {some(neutral)}.")
    for key, target in plan.targets.items():
        # Rounding an edge would move values into another bin.
        if (
            dtype
            and target.value.dtype.kind == "float"
            and target.value.dtype != dtype
            and target.layer != "discretization"
        ):
            plan.targets[key] = replace(
                target, value=build.cast(target.value, dtype), steps=(*target.steps, f"cast: {dtype}")
            )
    return plan


def taken_and_ignored(document: Document, checkpoint: Checkpoint) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors that the mapping speaks of, whatever else is wrong with it."""
    try:
        document = _with_numberings(document, checkpoint)
        resolver = Resolver(checkpoint, document.tables)
        layout = _choose_layout(document, resolver, ())
        ignored = {t for pattern in document.ignore + layout.ignore for t in resolver.tensors(pattern)}
    except CaptureError:
        return set(), set()
    outcome = RuleWalker(document, resolver).walk(layout.rules + document.rules)
    taken = {tensor for target in outcome.targets + outcome.overrides for tensor in target.value.sources()}
    return taken | set(outcome.attempted), ignored


def recognises(document: Document, checkpoint: Checkpoint) -> bool:
    """Whether the mapping is about this kind of model, though it may not account for every weight."""
    signs = [layout.when for layout in document.layouts] or [rule.sources[:1] for rule in document.rules[:1]]
    try:
        resolver = Resolver(checkpoint, _with_numberings(document, checkpoint).tables)
        return any(all(map(resolver.exists, patterns)) for patterns in signs)
    except CaptureError:
        return False


def _with_numberings(document: Document, checkpoint: Checkpoint) -> Document:
    resolver, tables = Resolver(checkpoint, document.tables), dict(document.tables)
    for name, pattern in document.numberings.items():
        matches = next(resolver.matches(pattern, Scope()), [])
        if any(len(match.captures) != 1 for match in matches):
            raise CaptureError(f"the numbering `{name}` needs exactly one capture, as in block{{id}}_conv.")
        captured = sorted({value for match in matches for value in match.captures.values()}, key=natural_key)
        tables[name] = {value: str(number) for number, value in enumerate(captured)}
    return replace(document, tables=tables)


def _choose_layout(document: Document, resolver: Resolver, hints: tuple[str, ...]) -> Layout:
    if not document.layouts:
        return Layout("", "", [], [], [])
    lines = ["the source has none of the layouts that this mapping knows."]
    for layout in document.layouts:
        absent = [pattern.text for pattern in layout.when if not resolver.exists(pattern)]
        if not absent:
            return layout
        lines.append(f"  {layout.name} ({layout.where}) needs {absent[0]}")
    checkpoint = resolver.checkpoint
    weights = [path for path, tensor in checkpoint.tensors.items() if tensor.role == "weight"]
    lines.append("The source holds:" if weights else "The source holds no weights.")
    lines += [f"  {line}" for line in group_paths(weights, checkpoint.separator, 5)]
    lines.append("Choose another mapping, or write one from `tf2torch tree`.")
    raise mapping_error([*document.problems, Problem(document.name, tuple(lines))], hints)


def _collect_targets(outcome: Outcome, plan: Plan) -> list[Problem]:
    problems = []
    replaced = {target.key for target in outcome.overrides}
    order = dict.fromkeys(target.key for target in outcome.targets + outcome.overrides)
    chosen: dict[str, Target] = {}
    for target in [t for t in outcome.targets if t.key not in replaced] + outcome.overrides:
        first = chosen.setdefault(target.key, target)
        if first is not target:
            outcome.attempted += target.value.sources()
            fault = f"{target.key} is written twice: from {target.origin}, and from {first.origin} ({first.where})."
            fix = (
                "Use every capture of `from` in `to`."
                if first.where == target.where
                else "Change one of the rules, or give the one that should win `override: true`."
            )
            problems.append(Problem(target.where, (fault, fix), "written twice", target.key))
    plan.targets = {key: chosen[key] for key in order}
    return problems


def _counted_twice(plan: Plan) -> list[Problem]:
    absorbed = {tensor: t for t in plan.targets.values() if t.remarks for tensor in t.remarks.absorbed}
    if not absorbed:
        return []
    fix = "Add `omit: bias` to this rule."
    return [
        Problem(
            t.where, (f"{tensor.path} is written as {t.key}, and also folded in by {fold.where}.", fix), "fold", t.key
        )
        for t in plan.targets.values()
        for tensor in t.value.sources()
        if (fold := absorbed.get(tensor)) and not (t.remarks and tensor in t.remarks.absorbed)
    ]


def _folded_twice(document: Document, used: set[Tensor]) -> list[Problem]:
    paths = {tensor.path for tensor in used}
    fix = "Remove its rule, or that entry of `computed`."
    return [
        Problem(document.name, (f"{part.path} is written by a rule, and also folded into {storage.how.weight}.", fix))
        for storage in filter(None, map(computed_storage, used))
        for part in storage.parts
        if part.path in paths
    ]


def _left_over(
    document: Document, checkpoint: Checkpoint, tensors: list[Tensor], passed_over: Iterable[str]
) -> Problem:
    lines = [f"{count(len(tensors), 'weight')} of the source {'is' if len(tensors) == 1 else 'are'} not mapped:"]
    for line in group_paths([tensor.path for tensor in tensors], checkpoint.separator):
        if tensor := checkpoint.tensors.get(line):
            line += f"  {tensor.shape}" + (f"  named {tensor.name}" if tensor.name not in ("", line) else "")
            line += "" if tensor.dtype.itemsize else "  (not a plain tensor, so it can only be ignored)"
        lines.append(f"  {line}")
    lines += islice(passed_over, _HINTS)
    lines += islice(_ignore_hints(document.ignore, tensors, checkpoint.separator), _HINTS)
    lines.append("Add rules for them, or list them under `ignore` to leave them behind.")
    return Problem(document.name, tuple(lines), "not mapped")


def _ignore_hints(patterns: list[Pattern], tensors: list[Tensor], separator: str) -> Iterator[str]:
    paths, names = Names(t.path for t in tensors), Names(separator + t.name for t in tensors if t.name)
    for pattern in patterns:
        prefix = pattern.text.rstrip("*").removesuffix(separator) + separator
        in_paths = any(path.startswith(prefix) for path in paths.candidates(prefix))
        if not in_paths and not any(separator + prefix in name for name in names.candidates(separator + prefix)):
            continue
        if pattern.text == f"{prefix}**":
            yield f"These are the model's own weights, though stored under {prefix}. To ignore them, use their names."
        else:
            yield f'`ignore` has {pattern.text}; to ignore all below it, write "{prefix}**".'


_SHOWN = 12


def still_undecided(document: Document, keys: Iterable[str]) -> list[str]:
    """The entries of `undecided` with none of these keys at or under them. The model itself is ""."""
    entries = dict.fromkeys("" if target == "." else target for target in document.undecided)
    for key in keys:
        if not entries:
            break
        parts = key.split(".")
        for depth in range(len(parts) + 1):
            entries.pop(".".join(parts[:depth]), None)
    return list(entries)


def undecided_problem(document: Document, targets: list[str], unmapped: int) -> Problem:
    """Unmapped weights are only counted, since most of them are the candidates."""
    lines = [f"{count(len(targets), 'target')} {'is' if len(targets) == 1 else 'are'} undecided:"]
    lines += [f"  {target or 'the model itself'}" for target in targets[:_SHOWN]]
    if len(targets) > _SHOWN:
        lines.append(f"  and {len(targets) - _SHOWN:,} more")
    if unmapped:
        lines.append(f"{count(unmapped, 'weight')} of the source {'has' if unmapped == 1 else 'have'} no rule yet.")
    lines += [
        "For each target, uncomment one of its candidates in the mapping or write a rule,",
        "or run `tf2torch map` again with `--hint FROM=TO`.",
    ]
    return Problem(document.name, tuple(lines), "undecided")
