"""All the rules of a pairing, with one rule for what Keras calls one layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tf2torch.checkpoint import Checkpoint, Node
from tf2torch.inference.candidates import Candidate, candidates_of, place_of
from tf2torch.inference.layers import Link, Pairs, SourceLayer, TargetLayer, links_of
from tf2torch.inference.layout_context import LayoutContext
from tf2torch.inference.proposal import FlatRule, layer_rule, listed
from tf2torch.inference.source_layers import read_with
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Misfit
from tf2torch.recipes.registry import likeliest_first


@dataclass
class Assembly:
    rules: dict[Link, list[FlatRule]] = field(default_factory=dict)  # in execution order
    misfits: dict[Link, str] = field(default_factory=dict)

    @property
    def flat(self) -> list[FlatRule]:
        return [rule for rules in self.rules.values() for rule in rules]


class Assembler:
    def __init__(self, checkpoint: Checkpoint, context: LayoutContext) -> None:
        self._checkpoint, self._context = checkpoint, context
        self._candidates: dict[Link, list[Candidate] | str] = {}

    def conversions(self, link: Link) -> list[Candidate]:
        if link not in self._candidates:
            try:
                self._candidates[link] = candidates_of(link, self._context)
            except Misfit as misfit:
                self._candidates[link] = str(misfit)
        found = self._candidates[link]
        return [] if isinstance(found, str) else found

    def assemble(self, pairs: Pairs, chosen: Mapping[TargetLayer, int]) -> Assembly:
        """`chosen` has the number of a link's candidate, under one of its torch layers."""
        assembly, additions = Assembly(), dict[SourceLayer, FlatRule]()
        for link in links_of(pairs):
            conversions, number = self.conversions(link), max(chosen.get(layer, 0) for layer in link.target_layers)
            candidate = conversions[number if number < len(conversions) else 0] if conversions else Candidate([])
            assembly.rules[link] = candidate.rules
            if not conversions:
                assembly.misfits[link] = str(self._candidates[link])
            for norm, path in candidate.folds.items():
                additions.setdefault(norm, {})["with"] = {"fold_bias": path}
            for norm, ops in candidate.reorders.items():
                additions.setdefault(norm, {})["ops"] = ops
        compounds: dict[str, list[Link]] = {}
        for link, rules in assembly.rules.items():
            source_layer = link.source_layers[0]
            if source_layer in additions and rules:
                assembly.rules[link] = [rules[0] | additions[source_layer], *rules[1:]]
            if source_layer.compound:
                compounds.setdefault(source_layer.compound, []).append(link)
            elif source_layer.family == "recurrent" and rules:
                assembly.rules[link] = [self._without_wrappers(rules[0], source_layer), *rules[1:]]
        for scope, members in compounds.items():
            if rule := self._compound(scope, members, [assembly.rules[link] for link in members]):
                for link in members:
                    assembly.rules[link] = [rule] if link is members[0] else []
                    assembly.misfits.pop(link, None)
        return assembly

    def _without_wrappers(self, rule: FlatRule, cell: SourceLayer) -> FlatRule:
        for depth in range(len(cell.route) - 1, 0, -1):
            shorter: FlatRule = {**rule, "from": self._checkpoint.separator.join(cell.route[:depth])}
            if "cell" not in cell.route[depth] or not self._takes_just(shorter, [cell]):
                break
            rule = shorter
        return rule

    def _compound(self, scope: str, links: Sequence[Link], rules: Sequence[list[FlatRule]]) -> FlatRule | None:
        source_layers = [source_layer for link in links for source_layer in link.source_layers]
        pairs = [pair for link in links for pair in link.pairs]
        modules = {source.role: target.target_layer.owner for target, source in pairs}
        targets = [target.target_layer for target, _ in pairs]
        rule: FlatRule
        if any(isinstance(target.target_layer.module, nn.MultiheadAttention) for target, _ in pairs):
            is_one_module = modules.get("output") == join_keys(modules.get("query", ""), "out_proj")
            if not is_one_module or any(target.role != source.role for target, source in pairs):
                return None
            rule = {"from": scope, "to": modules.get("query") or ".", "layer": "attention"}
        elif not all(rules) or any(target.layer.cuts for target, _ in pairs):
            return None
        elif source_layers[0].family == "recurrent":
            if any(target.role != source.role for target, source in pairs) or len(set(modules.values())) > 1:
                return None
            if len({target.layer.stage for target, _ in pairs}) > 1:
                return None
            options = {key: value for key, value in rules[0][0].get("with", {}).items() if key != "reverse"}
            rule = {**rules[0][0], "from": scope}
            rule.pop("with", None)
            if options:
                rule["with"] = options
            if any("omit" in each[0] for each in rules):
                return None
        else:
            is_plain = all(not {"ops", "rename", "omit", "constant"} & each.keys() for held in rules for each in held)
            if not is_plain or any(target.layer.has_bias != source.layer.has_bias for target, source in pairs):
                return None
            fitting = (
                rule for rule in self._with_submodules(scope, modules) if self._fits(rule, source_layers, targets)
            )
            return next(fitting, None)
        return rule if self._fits(rule, source_layers, targets) else None

    def _with_submodules(self, scope: str, modules: dict[str, str]) -> Iterator[FlatRule]:
        """A rule for each recipe that has sublayers in these roles. `modules` names the torch module of each role."""
        for recipe in likeliest_first(RECIPES.values(), self._node(scope)):
            usual = {sublayer.role: sublayer.module for sublayer in recipe.sublayers}
            if not modules.keys() <= usual.keys():
                continue
            module, names = place_of({usual[role]: name for role, name in modules.items()})
            renames = {name: own for name, own in names.items() if name != own}
            for options in recipe.variants:
                yield layer_rule([scope], [module], recipe.name, options, rename=renames)

    def _node(self, path: str) -> Node:
        nodes = (namespace.find(self._checkpoint.split(path)) for namespace in self._checkpoint.namespaces())
        return next((node for node in nodes if node and node.leads_to_tensor()), Node())

    def _read(self, rule: FlatRule) -> dict[str, Any]:
        try:
            return read_with(rule["layer"], self._node(listed(rule["from"])[0]), **rule.get("with", {}))
        except (Misfit, ShapeError):
            return {}

    def _takes_just(self, rule: FlatRule, source_layers: Sequence[SourceLayer]) -> bool:
        taken = {t for value in self._read(rule).values() if isinstance(value, Expr) for t in value.sources()}
        return taken == {tensor for source_layer in source_layers for tensor in source_layer.tensors.values()}

    def _fits(self, rule: FlatRule, source_layers: Sequence[SourceLayer], target_layers: Sequence[TargetLayer]) -> bool:
        wanted = {layer.keys[name]: shape for layer in target_layers for name, shape in layer.shapes.items()}
        written, renames = {}, rule.get("rename", {})
        for name, value in self._read(rule).items():
            module, _, rest = name.partition(".")
            key = join_keys(listed(rule["to"])[0].strip("."), renames.get(module, module), rest)
            if isinstance(value, Expr) or key in wanted:
                written[key] = (value if isinstance(value, Expr) else value.value).shape
            else:
                rule["omit"] = [*listed(rule.get("omit", [])), name]
        return written == wanted and self._takes_just(rule, source_layers)
