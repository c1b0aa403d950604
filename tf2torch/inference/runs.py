"""What each framework ran. Torch is watched while it runs, so control flow that torch.fx refuses is no obstacle."""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import count, islice
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tf2torch.checkpoint import Tensor as Stored
from tf2torch.frontends.torch.state import describe, state_of
from tf2torch.inference.wiring import Event, Run
from tf2torch.replay.feeding import MAX_FEEDS, feeds, no_feed_error
from tf2torch.replay.flow import Flow
from tf2torch.replay.measure import tensors_in
from tf2torch.replay.patched_run import Subject

_TF_MULTIPLIES = re.compile("Conv(?!ert)|Mul|Einsum|Div|Norm|While|RNN|LSTM|GRU|Call")
_TF_READS_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_TORCH_MULTIPLIES = re.compile("conv|linear|mm$|mv$|mul|einsum|div|norm|prelu|lstm|gru|rnn|dot|attention")
_TORCH_READS_SHAPE = re.compile(r"new_\w+|\w+_like")
_TORCH_READS_FIRST = re.compile(r"\w+_as|to")


def tensorflow_run(flow: Flow) -> Run:
    graph = flow.trace.graph
    events = [
        Event(op.inputs, op.outputs, sorted(flow.weights[op]), bool(_TF_MULTIPLIES.search(op.kind)))
        for op in flow.trace.ops
        if op.kind not in _TF_READS_SHAPE
    ]
    return Run(events, graph.outputs)


def torch_run(subject: Subject, ignored: Collection[Stored]) -> Run:
    """Any arrangement of the inputs that runs will do: they all give the same graph."""
    failures = []
    for feed in islice(feeds(subject, ignored), MAX_FEEDS):
        watcher = _Watcher(subject.model)
        try:
            with watcher:
                output = feed.call(subject.model, watcher.mark_as_data)
        except Exception as error:
            failures.append((len(watcher.events), error))
            continue
        return Run(watcher.events, {name: watcher.data.get(tensor) for name, tensor in tensors_in(output)})
    raise no_feed_error(subject, max(failures, key=lambda failure: failure[0])[1])


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.data: Any = WeakIdKeyDictionary()  # what depends on the inputs, to its number
        self._weights: Any = WeakIdKeyDictionary()  # what is made of weights alone, to their keys
        self._numbers = count()
        parameters = describe(model)
        for key, tensor in state_of(model).items():
            self._weights[tensor] = (parameters[key].tied_to or key,)

    def mark_as_data(self, tensor: Tensor) -> int:
        self.data[tensor] = number = next(self._numbers)
        return number

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "").strip("_")
        made = [leaf for leaf in tree_leaves(args[0] if name == "setitem" else result) if isinstance(leaf, Tensor)]
        if not made:
            return result
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        given = given[:1] if _TORCH_READS_FIRST.fullmatch(name) else [] if _TORCH_READS_SHAPE.fullmatch(name) else given
        inputs = [self.data[tensor] for tensor in given if tensor in self.data]
        weights = tuple(dict.fromkeys(key for t in given if t not in self.data for key in self._weights.get(t, ())))
        if not inputs:
            self._weights.update(dict.fromkeys(made, weights) if weights else {})
            return result
        if name == "multi_head_attention_forward":
            inputs, weights = self._project(args[:3], weights)
        written_through = [t._base for t in made if t._base is not None and any(t is other for other in given)]
        inputs += [self.data[base] for base in written_through if base in self.data]
        outputs = [self.mark_as_data(tensor) for tensor in (*made, *written_through)]
        self.events.append(Event(inputs, outputs, weights, bool(_TORCH_MULTIPLIES.search(name))))
        return result

    def _project(self, qkv: tuple[Tensor, ...], weights: tuple[str, ...]) -> tuple[list[int], tuple[str, ...]]:
        """nn.MultiheadAttention is one op here, and four layers in TensorFlow."""
        inward = [key for key in weights if re.search(r"(in|q|k|v)_proj_(weight|bias)$", key)]
        projected = [next(self._numbers) for _ in qkv]
        for part, tensor in enumerate(qkv):
            self.events.append(Event([self.data.get(tensor)], [projected[part]], inward, part=part))
            tables = self._weights.get(tensor, ()) if tensor not in self.data else ()
            self.events.append(Event([projected[part]], [projected[part]], tables, multiplies=False))
            weights = tuple(key for key in weights if key not in tables)
        return projected, tuple(key for key in weights if key not in inward)
