"""The tree of groups in Keras 3's layout, and which layer of the config each group of a list holds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.keras_names import COUNTER
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable
from tf2torch.readers.keras.config import LayerConfig
from tf2torch.readers.keras.hdf5 import Contents
from tf2torch.readers.keras.weight_names import fits_config, is_known_class

VARIABLE = re.compile(r"(.*[/\\])?vars/[^/]+", re.DOTALL)
# Where TensorFlow 2.12 to 2.14 keep a model's layers. It lists each layer that has weights twice.
DEPENDENCIES = "_layer_checkpoint_dependencies"
_COUNTS_REVISITS = re.compile(r"3\.|2\.1[23]\.")


@dataclass(eq=False)
class Group:
    key: str = ""
    place: str = ""  # its whole key
    name: str = ""  # the layer's own, where it is stored
    is_layer: bool = False  # otherwise a list or a dict of layers
    variables: dict[str, Tensor] = field(default_factory=dict)
    children: dict[str, Group] = field(default_factory=dict)

    def tensors(self) -> Iterator[Tensor]:
        yield from self.variables.values()
        for child in self.children.values():
            yield from child.tensors()

    @property
    def holds_weights(self) -> bool:
        return next(self.tensors(), None) is not None

    def in_order(self) -> list[Tensor]:
        """The variables, if they are numbered from 0 without a gap."""
        found = [self.variables.get(str(position)) for position in range(len(self.variables))]
        return [tensor for tensor in found if tensor] if all(found) else []


def merge_groups(parts: Sequence[Contents]) -> Group:
    root = Group()

    def group_at(segments: list[str]) -> Group:
        group = root
        for segment in segments:
            group = group.children.setdefault(segment, Group(segment, f"{group.place}/{segment}".lstrip("/")))
        return group

    for part in parts:
        for key in part.groups:
            *segments, last = re.split(r"[/\\]", key)  # some versions join with backslashes on Windows
            if last == "vars":
                group = group_at(segments)
                group.is_layer, group.name = True, group.name or part.text(key, "name")
        for key, tensor in part.tensors.items():
            if VARIABLE.fullmatch(key):
                *segments, _, position = re.split(r"[/\\]", key)
                if group_at(segments).variables.setdefault(position, tensor) is not tensor:
                    raise SourceError(
                        f"{part.label} holds {printable(key)} a second time, so it may be left from another "
                        "save. Save the weights again into an empty folder."
                    )
    return root


def class_and_number(key: str) -> tuple[str, int]:
    counter = COUNTER.search(key)
    return (key[: counter.start()], int(counter[0][1:])) if counter else (key, 0)


def pair_with_configs(holder: Group, model: LayerConfig, version: str) -> dict[Group, LayerConfig]:
    """Find each group's config by its stored name, or else by replaying Keras' counters."""
    by_kind: dict[str, list[LayerConfig]] = {}
    for member in model.members:
        by_kind.setdefault(member.kind, []).append(member)
    stored: dict[str, dict[int, Group]] = {}
    for key, group in holder.children.items():
        spelled = key.removeprefix("private") if key.startswith("private_") and key not in by_kind else key
        kind, number = (spelled, 0) if spelled in by_kind else class_and_number(spelled)
        stored.setdefault(kind if kind in by_kind else class_and_number(key)[0], {})[number] = group
    has_gaps = any(max(groups) >= len(groups) for groups in stored.values())
    counts_revisits = bool(_COUNTS_REVISITS.match(version)) if version else has_gaps
    pairs: dict[Group, LayerConfig] = {}
    for kind, groups in stored.items():
        configs = by_kind.get(kind, [])
        if any(group.name for group in groups.values()):
            by_name = {config.name: config for config in configs}
            namesakes = _replay(groups, configs, counts_revisits=True, doubled=False)
            for group in groups.values():
                if group in namesakes and namesakes[group].name == group.name:
                    pairs[group] = namesakes[group]
                elif group.name in by_name:
                    pairs[group] = by_name[group.name]
            continue
        found = _replay(groups, configs, counts_revisits, doubled=counts_revisits and holder.key == DEPENDENCIES)
        if model.kind == "sequential" and holder.key == "layers" and counts_revisits:
            # Keras 3 counts a layer each time that it was added, but describes it once.
            kept = [config for config in configs if not config.repeated]
            for listed in (configs, kept):
                if len(listed) == len(groups):
                    found = {groups[number]: config for number, config in zip(sorted(groups), listed, strict=True)}
        if all(_may_hold(group, config) for group, config in found.items()):
            pairs |= found
    return pairs


def _replay(
    groups: dict[int, Group], configs: list[LayerConfig], counts_revisits: bool, doubled: bool
) -> dict[Group, LayerConfig]:
    """For the layers of one class. Nothing, unless the numbers are those that the version would have given.

    A layer that was reached before is not stored again. Only some versions let it use up a number.
    """
    step = 2 if doubled else 1
    if max(groups) >= step * len(configs):
        return {}
    is_even = all(group.variables and number % 2 == 0 for number, group in groups.items())
    if counts_revisits and (not doubled or (is_even and is_known_class(configs[0].kind))):
        return {group: configs[number // step] for number, group in groups.items()}
    kept = configs if len(configs) == len(groups) else [config for config in configs if not config.repeated]
    if len(kept) != len(groups):
        return {}
    pairs, following, least, most = {}, iter(sorted(groups)), 0, 0
    for config in configs:
        if kept is configs or not config.repeated:
            number = next(following)
            if not least <= number <= most:
                return {}
            pairs[groups[number]] = config
            least, most = number + (step if groups[number].holds_weights else 1), number + step
        elif counts_revisits:
            least, most = least + 1, most + step
    return pairs


def _may_hold(group: Group, config: LayerConfig) -> bool:
    """Whether the shapes are those that the config asks for."""
    if not config.built_in:
        return True
    if cell := group.children.get("cell"):
        return fits_config(f"{config.kind}_cell", config.options, cell.in_order())
    return fits_config(config.kind, config.options, group.in_order())
