"""Walk a mapping's rules and blocks over a checkpoint, gathering targets and problems."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tf2torch.checkpoint import Node, Tensor
from tf2torch.common.text import some
from tf2torch.mapping.conversion import convert, fitting_recipes, join_keys
from tf2torch.mapping.document import Document, Rule
from tf2torch.mapping.patterns import Match, Pattern
from tf2torch.mapping.problems import Problem, malformed, mapping_error
from tf2torch.mapping.resolver import Resolver, Scope
from tf2torch.mapping.stated_biases import with_bias
from tf2torch.mapping.templates import CaptureError, Captures, Template
from tf2torch.plan import Target
from tf2torch.plan.build import ShapeError
from tf2torch.recipes import RECIPES, Misfit, StoredLayer
from tf2torch.recipes.registry import as_one_layer, with_usual_name

MAX_BLOCK_DEPTH = 100
MAX_REPEATS = 100_000  # of rules in blocks that meet the same place of the source again
_EXPLAINED = 40  # searching for near paths is slow, and a report shows only so many


@dataclass(slots=True)
class Outcome:
    targets: list[Target] = field(default_factory=list)
    overrides: list[Target] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    unmatched: list[tuple[Rule, Pattern, Scope, Captures]] = field(default_factory=list)
    matched: set[Rule] = field(default_factory=set)
    # What a failed rule was after. These are not reported a second time as left over or missing.
    attempted: list[Tensor] = field(default_factory=list)
    attempted_keys: list[str] = field(default_factory=list)

    def add(self, other: Outcome) -> None:
        self.targets += other.targets
        self.overrides += other.overrides
        self.problems += other.problems
        self.unmatched += other.unmatched
        self.matched |= other.matched
        self.attempted += other.attempted
        self.attempted_keys += other.attempted_keys


class RuleWalker:
    def __init__(self, document: Document, resolver: Resolver, biases: Mapping[Tensor, Tensor] | None = None) -> None:
        self._biases = biases or {}
        self._document = document
        self._resolver = resolver
        self._has_names = any(tensor.name for tensor in resolver.checkpoint.tensors.values())
        self._taken: list[Match] = []
        self._passed_over: list[tuple[Node, str]] = []
        self._entered: set[tuple[str, Node]] = set()
        self._repeats = 0
        self._reached: dict[str, set[str]] = {}

    def walk(self, rules: Sequence[Rule]) -> Outcome:
        outcome = self._apply_all(rules, Scope())
        # The levels of a recursive structure differ, so each of its rules need only match on one.
        explained: set[Rule] = set()
        for rule, pattern, scope, bound in outcome.unmatched:
            if self._is_recursive(scope) and (rule in outcome.matched or self._recurses(rule, scope)):
                continue
            path = self._resolver.spell(pattern, scope)
            lines = [f"{path} matches nothing in the source."]
            if rule not in explained and len(explained) < _EXPLAINED:
                explained.add(rule)
                with suppress(CaptureError):  # a hint must not hide the problem
                    close = self._resolver.nearest(pattern, scope, bound)
                    lines += [f"Nearest: {', '.join(close)}"] if close else []
                lines.append("Correct the path (`tf2torch tree` lists them), or add `optional: true`.")
            outcome.problems.append(Problem(rule.where, tuple(lines), "no such path", path))
        return outcome

    def why_passed_over(self, tensors: Collection[Tensor]) -> Iterator[str]:
        """Why patterns that reached these tensors left them, the innermost reasons first."""
        unexplained = set(tensors)
        for node, why in reversed(self._passed_over):
            if held := unexplained.intersection(node.tensors()):
                unexplained -= held
                yield why
            if not unexplained:
                return

    def ambiguities(self) -> list[str]:
        """A note on paths that are also the name of another layer: the path won, and may not have been meant."""
        checkpoint, twice = self._resolver.checkpoint, []
        for match in (match for match in self._taken if match.route):
            own = set(match.node.tensors())
            for node in (namespace.find(match.route) for namespace in checkpoint.namespaces()):
                others = [tensor for tensor in node.tensors() if tensor.role == "weight"] if node else []
                if own and others and own.isdisjoint(others):
                    twice.append(f"{self._resolver.join(match.route)} (also {others[0].name or others[0].path})")
                    break
        if not twice:
            return []
        return [f"Took as a path what is also another layer's name: {some(twice)}. Check that this was meant."]

    def _count_repeats(self, rule: Rule, scope: Scope, number: int) -> None:
        """Blocks that each use the next one twice would otherwise never finish."""
        if scope.is_repeat:
            self._repeats += number
            if self._repeats > MAX_REPEATS:
                message = (
                    f"blocks apply their rules to the same paths again more than the limit of {MAX_REPEATS:,} times. "
                    "Give the rules that use a block a deeper `from`."
                )
                raise mapping_error([*self._document.problems, malformed(rule.where, message)])

    def _leads_to(self, start: str, goal: str) -> bool:
        if start not in self._reached:
            seen = self._reached[start] = set()
            pending = [start]
            while pending:
                used = {rule.block for rule in self._document.blocks.get(pending.pop(), []) if rule.block}
                pending += used - seen
                seen |= used
        return goal in self._reached[start]

    def _is_recursive(self, scope: Scope) -> bool:
        return bool(scope.blocks) and self._leads_to(scope.blocks[-1][0], scope.blocks[-1][0])

    def _recurses(self, rule: Rule, scope: Scope) -> bool:
        return bool(rule.block) and self._leads_to(rule.block, scope.blocks[-1][0])

    def _apply_all(self, rules: Sequence[Rule], scope: Scope) -> Outcome:
        outcome = Outcome()
        for rule in rules:
            self._count_repeats(rule, scope, 1)
            try:
                outcome.add(self._apply(rule, scope))
            except CaptureError as error:
                outcome.problems.append(Problem(rule.where, (str(error),), "capture", "other matches", True))
                outcome.matched.add(rule)
        return outcome

    def _apply(self, rule: Rule, scope: Scope, any_name: bool = False) -> Outcome:
        """With `any_name`, a layer's only tensor stands for the recipe's main weight, whatever it is called."""
        if rule.block and rule.block not in self._document.blocks:
            return Outcome()  # reported when the file was loaded
        if not rule.sources:
            made = self._apply_to(rule, scope, Match(scope.route, Node(), {}))
            return Outcome(made.targets, made.overrides, made.problems)
        pattern = rule.sources[0]
        takes_tensors = not (rule.layer or rule.block or pattern.is_literal)
        misfit: tuple[Match, Misfit] | None = None
        for matches in self._resolver.matches(pattern, scope, wants_tensors=takes_tensors):
            self._count_repeats(rule, scope, len(matches))
            outcome = Outcome()
            for match in matches if pattern.is_literal else _weights_first(matches):
                try:
                    made = self._apply_to(rule, scope, match, any_name or pattern.is_literal)
                except Misfit as reason:
                    if pattern.is_literal:
                        return self._misfit(rule, scope, match, reason)
                    if match.node.first_tensor():
                        misfit = misfit or (match, reason)
                        if rule.layer:
                            why = f"{rule.where} passed over {self._resolver.join(match.route)}: {reason}."
                            self._passed_over.append((match.node, why))
                    continue
                if made.matched or pattern.is_literal:
                    outcome.add(made)
                elif made.unmatched and not misfit and match.node.first_tensor():
                    misfit = match, Misfit(f"it holds nothing that the block `{rule.block}` names")
            if outcome.matched or pattern.is_literal:
                return outcome
        if rule.optional:
            return Outcome()
        if misfit and not self._is_recursive(scope):
            if rule.layer and not any_name and (second := self._apply(rule, scope, any_name=True)).matched:
                return second  # only now, since patterns rely on names to pass over layers of other kinds
            return Outcome(problems=self._misfit(rule, scope, *misfit).problems)
        return Outcome(unmatched=[(rule, pattern, scope, {})])

    def _apply_to(self, rule: Rule, scope: Scope, match: Match, any_name: bool = False) -> Outcome:
        if rule.block:
            return self._enter(rule, scope, match)
        matches = [match]
        for pattern in rule.sources[1:]:
            found = next(self._resolver.matches(pattern, scope, match.captures), [])
            if not found:
                return Outcome(unmatched=[(rule, pattern, scope, match.captures)], matched={rule})
            if len(found) > 1:
                raise CaptureError(f"{pattern.text} matches several paths. Capture in the first path of `from`.")
            matches += found
        source = ", ".join([self._resolver.join(match.route) for match in matches])
        nodes = [with_bias(match.node, self._biases) for match in matches]
        if rule.weight_names:
            nodes = [as_one_layer(dict(zip(rule.weight_names, (match.node.tensor for match in matches), strict=True)))]
        elif any_name and rule.layer:
            nodes = [with_usual_name(node, RECIPES[rule.layer]) for node in nodes]
        options = dict(rule.options)
        for name, given in rule.options.items():
            if isinstance(given, Template):
                options[name] = given.render({**scope.captures, **match.captures}, self._document.tables)
            elif isinstance(given, Pattern):
                found = next(self._resolver.matches(given, scope, match.captures), [])
                if len(found) != 1:
                    return Outcome(unmatched=[(rule, given, scope, match.captures)], matched={rule})
                options[name] = StoredLayer(found[0].node)
        try:
            keys = self._keys(rule, scope, match)
        except CaptureError:
            with suppress(ShapeError):
                convert(rule, nodes, ["key"] * len(rule.targets), source, options)  # a misfit is passed over
            raise
        try:
            targets = convert(rule, nodes, keys, source, options)
        except ShapeError as error:
            problem = Problem(rule.where, (f"{source or keys[0]}: {error}",), "op or recipe", source)
            tensors = [tensor for node in nodes for tensor in node.tensors()]
            return Outcome(problems=[problem], matched={rule}, attempted=tensors, attempted_keys=keys)
        for target in targets:
            if rule.layer and target.key.endswith(".weight.weight"):
                raise CaptureError(f"{source} would get the key `{target.key}`. With `layer`, `to` names the module.")
            if "" in target.key.split("."):
                raise CaptureError(f"{source} would get the key `{target.key}`, which has an empty part.")
        if self._has_names:
            self._taken += matches
        return Outcome(overrides=targets, matched={rule}) if rule.override else Outcome(targets, matched={rule})

    def _keys(self, rule: Rule, scope: Scope, match: Match) -> list[str]:
        separator = self._resolver.checkpoint.separator
        captures = {**scope.captures, **match.captures}
        dotted = {name: value.replace(separator, ".") for name, value in captures.items()}
        return [join_keys(scope.key, to.render(dotted, self._document.tables)) for to in rule.targets]

    def _enter(self, rule: Rule, scope: Scope, match: Match) -> Outcome:
        entry = (rule.block, match.node)
        if entry in scope.blocks:
            message = f"the block `{rule.block}` uses itself without end. Give the rule a deeper `from`."
            return Outcome(problems=[malformed(rule.where, message)], matched={rule})
        if len(scope.blocks) >= MAX_BLOCK_DEPTH:
            message = f"blocks nest deeper than the limit of {MAX_BLOCK_DEPTH} here. Merge some of them."
            raise mapping_error([*self._document.problems, malformed(rule.where, message)])
        captures = {**scope.captures, **match.captures}
        inner = Scope(match.route, self._keys(rule, scope, match)[0], captures, (*scope.blocks, entry))
        inner = replace(inner, is_repeat=entry in self._entered)
        self._entered.add(entry)
        outcome = self._apply_all(self._document.blocks[rule.block], inner)
        if outcome.matched:
            outcome.matched.add(rule)
        if rule.override:
            outcome.targets, outcome.overrides = [], outcome.overrides + outcome.targets
        return outcome

    def _misfit(self, rule: Rule, scope: Scope, match: Match, reason: Misfit) -> Outcome:
        path = self._resolver.join(match.route) or "the source's root"
        what = f"does not fit `layer: {rule.layer}`" if rule.layer else "cannot be mapped by this rule"
        fitting = [f"`layer: {name}`" for name in fitting_recipes(match.node) if name != rule.layer]
        fix = f"Write {' or '.join(fitting[:2])}." if fitting else "Correct the path, or map its tensors one by one."
        if match.node.tensor and not match.node.tensor.dtype.itemsize:
            fix = "List it under `ignore`, or save it again as an array of a plain type, such as float32."
        problem = Problem(rule.where, (f"{path} {what}: {reason}.", fix), "wrong kind of layer", path)
        held = [node.tensor for node in (match.node, *match.node.children.values()) if node.tensor]
        keys = self._keys(rule, scope, match) if rule.sources[0].is_literal else []
        return Outcome(problems=[problem], matched={rule}, attempted=held, attempted_keys=keys)


def _weights_first(matches: list[Match]) -> list[Match]:
    """A capture that reaches weights does not also sweep up the counters and slots beside them."""
    if any(match.node.tensor and match.node.tensor.role == "weight" for match in matches):
        matches = [match for match in matches if not match.node.tensor or match.node.tensor.role == "weight"]
    return [match for match in matches if not _holds_only_slots(match.node)] or matches


def _holds_only_slots(node: Node) -> bool:
    """Some files repeat the model's layers under the optimizer, as in Adam/m/dense/kernel."""
    first = node.first_tensor()
    return bool(first and first.role == "optimizer") and all(tensor.role == "optimizer" for tensor in node.tensors())
