"""Give each variable its torch tensor, and account for what is left on either side."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.text import some
from tf2torch.frontends.torch.pretrained import key_loader
from tf2torch.frontends.torch.state import describe
from tf2torch.inference.conventions.exceptions import exceptions_in, parts_of
from tf2torch.inference.conventions.names import is_kernel, torch_key, variable_name, written_by
from tf2torch.inference.proposal import FlatRule, Ops, Proposal, Question, tensor_rule
from tf2torch.readers.copies import same_bytes

# TensorFlow's models keep a pooler under heads that never call it.
_POOLER = r"(^|\.)pooler\.dense\."


class Pairing:
    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self.model, self.proposal = (
            model,
            Proposal(notes=["Paired by the names that transformers gives to both sides."]),
        )
        self.strays: list[str] = []  # weights of the source that have no place
        self._checkpoint, self._state, self._load_key = checkpoint, describe(model), key_loader(model)
        self._parts = parts_of(model)
        self._exceptions = list({id(found): found for _, found in exceptions_in(model)}.values())
        self._sources: dict[str, Tensor] = {}
        self._rules: dict[str, FlatRule] = {}
        for tensor in checkpoint.tensors.values():
            if tensor.role == "weight" and (fault := self._place(tensor)) is not None:
                self.strays.append(f"{tensor.path}{fault}")
        self._fill_declared_ties()
        self.proposal.rules += self._rules.values()
        self._complete()
        if self.strays:
            self.proposal.models_differ = True
            self.proposal.notes.append(f"{type(model).__name__} has no place for {some(self.strays)}.")

    @property
    def is_whole(self) -> bool:
        return not self.strays and not self.proposal.questions

    def breaks_ties(self) -> bool:
        """Whether TensorFlow trained apart what the torch model ties."""
        first: dict[str, Tensor] = {}
        for key, tensor in self._sources.items():
            other = first.setdefault(self._state[key].tied_to or key, tensor)
            if other is not tensor and not np.array_equal(self._in_torch_order(other), self._in_torch_order(tensor)):
                return True
        return False

    def _in_torch_order(self, tensor: Tensor) -> Any:
        return tensor.read().T if is_kernel(variable_name(tensor, self._checkpoint)) else tensor.read()

    def _place(self, tensor: Tensor) -> str | None:
        """None if the tensor is accounted for, and otherwise what more there is to say about it."""
        name = variable_name(tensor, self._checkpoint)
        wanted = torch_key(name)
        for pattern, replacement in (pair for found in self._exceptions for pair in found.renames.items()):
            wanted = re.sub(pattern, replacement, wanted)
        key = next(filter(None, map(self._load_key, self._spellings(wanted))), None)
        if key in self._sources and not same_bytes(tensor, self._sources[key]):
            key = self._head_holding(tensor) or key
        unused = [pattern for found in self._exceptions for pattern in found.unused]
        if key is None:
            unused += [_POOLER, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        if any(re.search(pattern, wanted) for pattern in unused):
            self.proposal.ignore.append(tensor.path)
        elif key is None:
            return ""
        elif key in self._sources:
            if not same_bytes(tensor, self._sources[key]):
                return f" (which differs from {self._sources[key].path})"
            self.proposal.ignore.append(tensor.path)
        elif (ops := _ops(tensor.shape, self._state[key].shape, is_kernel(name))) is None:
            return f" (of shape {tensor.shape}, where the config gives {key} {self._state[key].shape})"
        else:
            self._sources[key], self._rules[key] = tensor, tensor_rule([tensor.path], [key], ops)
        return None

    def _head_holding(self, tensor: Tensor) -> str | None:
        """ESM's head has a variable of its own, under the name of the embeddings."""
        head = self.model.get_output_embeddings()
        names = (name for name, module in self.model.named_modules() if module is head)
        return next((f"{name}.weight" for name in names if name.startswith(f"{tensor.path.partition('/')[0]}.")), None)

    def _spellings(self, key: str) -> Iterator[str]:
        """In TensorFlow even a model without a head holds its layers in one main layer."""
        yield key
        for prefix, part in self._parts.items():
            for main in (part.base_model_prefix, part.config.model_type.partition("_")[0]):
                if key.startswith(f"{prefix}{main}."):
                    key = prefix + key.removeprefix(f"{prefix}{main}.")
                    yield key

    def _fill_declared_ties(self) -> None:
        """Without `tie_word_embeddings` torch ties nothing, while TensorFlow still has one variable."""
        writer = written_by(self._checkpoint)
        has_same_head = not writer or type(self.model).__name__.lower() in writer
        head = self.model.get_output_embeddings()
        for prefix, part in reversed(self._parts.items()):
            ties = part._tied_weights_keys if isinstance(part._tied_weights_keys, dict) else {}
            for pair in ties.items():
                for key, other in ((prefix + a, prefix + b) for a, b in (pair, pair[::-1])):
                    if key not in self._state or other not in self._rules or self._is_filled(key):
                        continue
                    if has_same_head or self.model.get_submodule(key.rpartition(".")[0]) is not head:
                        self._rules[key] = {**self._rules[other], "to": key}

    def _is_filled(self, key: str) -> bool:
        first = self._state[key].tied_to or key
        return key in self._rules or any((self._state[other].tied_to or other) == first for other in self._rules)

    def _complete(self) -> None:
        for key, parameter in self._state.items():
            if self._is_filled(key):
                continue
            if key.endswith(".num_batches_tracked"):
                self.proposal.rules.append({"to": key, "constant": 0})
            elif not parameter.is_trained and not key.endswith(("running_mean", "running_var")):
                self.proposal.keep.append(key)
            else:
                self.proposal.questions.append(Question(key, "the source has no weight of this name and shape"))


def _ops(shape: Shape, wanted: Shape, kernel: bool) -> Ops | None:
    """A kernel's last two axes come first in torch. Beyond that, only axes of size 1 come and go."""
    axes = list(range(len(shape)))
    order = [axes[-1], axes[-2], *axes[:-2]] if kernel and len(shape) > 1 else axes
    if [shape[axis] for axis in order if shape[axis] != 1] != [size for size in wanted if size != 1]:
        return None
    names = list("hwd"[: len(shape) - 2] + "io") if order != axes else list("abcdefgh"[: len(shape)])
    if tuple(shape[axis] for axis in order) == wanted:
        before, after = names, [names[axis] for axis in order]
    else:
        before = ["1" if size == 1 else name for name, size in zip(names, shape, strict=True)]
        long = iter(before[axis] for axis in order if shape[axis] != 1)
        after = ["1" if size == 1 else next(long) for size in wanted]
    return [] if before == after else [{"rearrange": f"{' '.join(before)} -> {' '.join(after)}"}]
