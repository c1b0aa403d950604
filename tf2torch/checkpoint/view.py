"""The Checkpoint: every tensor of a source, by path or by alias."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch.checkpoint.namespace import Node, copy_without_tensors, lend_aliases, tree_of
from tf2torch.checkpoint.optimizer import StoredOptimizer
from tf2torch.checkpoint.source_kind import SourceKind
from tf2torch.checkpoint.tensor import ROLES, Tensor
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError, UnknownPathError
from tf2torch.common.text import did_you_mean, nearest

if TYPE_CHECKING:
    from tf2torch.checkpoint.computed import Computation
    from tf2torch.checkpoint.stated_layer import StatedLayer

OWN_VALUE = ".ATTRIBUTES"
MAX_PATH_DEPTH = 200
MAX_TENSORS = 2_000_000
_ENDINGS = 8  # a name answers to this many of its longest and of its shortest endings, which is all for real ones


def check_tensor_count(location: object, number: int) -> None:
    """Readers call this as soon as they know a count, before they describe any tensor."""
    if number > MAX_TENSORS:
        raise SourceError(
            f"{location} holds more than the limit of {MAX_TENSORS:,} tensors. If it is not corrupt, save it in parts."
        )


class Checkpoint(Mapping[str, Array]):
    """Maps each path to its array, which is read and checksummed when it is asked for.

        with tf2torch.read("model.ckpt") as checkpoint:
            checkpoint["dense/kernel"]          # (784, 10)
            checkpoint.as_dict()["dense"]       # {"kernel": ..., "bias": ...}

    Public: the mapping interface, `as_dict`, `notes` and `close`. `tf2torch.read` makes one.
    """

    def __init__(
        self,
        location: Path | str,
        kind: SourceKind | str,
        tensors: Iterable[Tensor],
        *,
        files: Sequence[Path] = (),
        graph: Node | None = None,
        separator: str = "/",
        notes: Iterable[str] = (),
        damage: Iterable[str] = (),
        optimizers: list[StoredOptimizer] | None = None,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        self.location = str(location)
        self.local = Path(location)  # where it lies on this disk, even if `location` is an archive or a URL
        self.raw: Checkpoint | None = None  # as it is stored, if this is a view with other values, such as EMA shadows
        self.uncomputed: Checkpoint | None = None  # the view before `computations` were folded in
        self.computations: Sequence[Computation] = ()
        self.source_kind = kind if isinstance(kind, SourceKind) else SourceKind.OTHER
        self.kind = kind.value if isinstance(kind, SourceKind) else kind  # for display only
        self.files = list(files) or [Path(location)]
        self.separator = separator
        self.notes = list(notes)
        self.damage = list(damage)  # faults that leave the listing usable, but no migration
        self.optimizers = optimizers  # None where only the tensors' names can show them
        self.architecture = architecture  # the model's raw Keras config, where the source stores one
        self.stated_layers: list[StatedLayer] = []  # in execution order
        self.cleanups: list[Callable[[], None]] = []
        self.tensors: dict[str, Tensor] = {}
        for tensor in tensors:
            if self.tensors.setdefault(tensor.path, tensor) is not tensor:
                raise SourceError(f"{location} holds two tensors with the path {tensor.path}.")
            if max(tensor.path.count(separator), tensor.name.count(separator)) >= MAX_PATH_DEPTH:
                raise SourceError(
                    f"{location} has a path of more than the limit of {MAX_PATH_DEPTH} segments: {tensor.path[:60]}…"
                )
            if len(self.tensors) > MAX_TENSORS:
                check_tensor_count(location, len(self.tensors))
        self._graph = graph
        self._namespaces: list[Node] = []
        self._in_a_key: dict[str, bool] = {}

    def __getitem__(self, path: str) -> Array:
        tensor = self.find(path) if isinstance(path, str) else None
        if tensor is None:
            raise UnknownPathError(self._explain_unknown(str(path)))
        return tensor.read()

    def get(self, path: str, default: Any = None) -> Any:
        tensor = self.find(path)
        return default if tensor is None else tensor.read()

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self.find(path) is not None

    def __iter__(self) -> Iterator[str]:
        return (path for path, tensor in self.tensors.items() if tensor.dtype.kind != "opaque")

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.location}: {self.kind}, {len(self):,} tensors>"

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self.cleanups:
            self.cleanups.pop()()

    def as_dict(self, roles: str | Collection[str] = "weight") -> dict[str, Any]:
        """The weights as nested dicts. `roles` names other roles to read, or is `"all"`.

        Where a path is also a parent, its own value sits under the key `".ATTRIBUTES"`.
        """
        wanted = ROLES if roles == "all" else [roles] if isinstance(roles, str) else roles
        for role in wanted:
            if role not in ROLES:
                raise ValueError(f"{role!r} is not a role. {did_you_mean(role, ROLES)}")
        chosen = ((path, self.tensors[path]) for path in self if self.tensors[path].role in wanted)

        def nest(node: Node) -> Any:
            nested = {name: nest(child) for name, child in node.children.items()}
            if node.tensor is None:
                return nested
            if not nested:
                return node.tensor.read()
            holder = nested
            while OWN_VALUE in holder:  # other attributes of the same object are stored there too
                if not isinstance(holder[OWN_VALUE], dict):
                    holder[OWN_VALUE] = {OWN_VALUE + OWN_VALUE: holder[OWN_VALUE]}
                holder = holder[OWN_VALUE]
            holder[OWN_VALUE] = node.tensor.read()
            return nested

        result: dict[str, Any] = nest(tree_of(chosen, self.separator))
        return result

    def with_tensors(self, tensors: Iterable[Tensor]) -> Checkpoint:
        """A view of the same source that has these tensors under its names."""
        graph = copy_without_tensors(next(self.namespaces()))
        view = Checkpoint(self.location, self.kind, tensors, files=self.files, graph=graph, separator=self.separator)
        view.source_kind, view.local, view.raw = self.source_kind, self.local, self.raw or self
        view.notes, view.damage, view.architecture = self.notes, self.damage, self.architecture
        view.optimizers = self.optimizers
        return view

    def spelling(self, tensor: Tensor) -> str:
        """Its variable's name where that is enough to find it, since a path may be only a number."""
        return tensor.name if tensor.name and self.find(tensor.name) is tensor else tensor.path

    def require_intact(self) -> None:
        if self.damage:
            raise SourceError("\n".join(self.damage))

    def split(self, path: str) -> list[str]:
        return path.split(self.separator)

    def find(self, path: str) -> Tensor | None:
        """The tensor that a path or an alias names."""
        if path in self.tensors:
            return self.tensors[path]
        segments = self.split(path)
        nodes = (namespace.find(segments) for namespace in self.namespaces())
        return next((node.tensor for node in nodes if node and node.tensor), None)

    def namespaces(self, holding: Sequence[str] = ()) -> Iterator[Node]:
        """The ways to name tensors, strongest first. Each is built when it is first needed.

        The last is as large as the first and seldom used. It is left out unless its names have all the texts `holding`.
        """
        builders = (self._paths, self._variable_names, self._short_names, lambda: self._aliases, self._stored_keys)
        for rank, build in enumerate(builders):
            if rank == len(self._namespaces):
                if rank == len(builders) - 1 and not all(map(self._is_in_a_key, holding)):
                    return
                self._namespaces.append(build())
            yield self._namespaces[rank]

    def _paths(self) -> Node:
        root = self._graph or Node()
        for path, tensor in self.tensors.items():
            root.insert(path.split(self.separator)).tensor = tensor
        return lend_aliases(root, self._aliases)

    def _variable_names(self) -> Node:
        root = tree_of(((t.name, t) for t in self.tensors.values() if t.name), self.separator)
        return lend_aliases(root, self._aliases)

    def _short_names(self) -> Node:
        """`fc/kernel` for `sequential/fc/kernel`: the outer scopes differ between Keras versions."""
        return lend_aliases(tree_of(self._name_endings(), self.separator), self._aliases)

    @cached_property
    def _aliases(self) -> Node:
        aliases = [(alias, t) for t in self.tensors.values() for alias in t.aliases]
        root = tree_of(self._endings(aliases), self.separator)
        if aliases:
            for ending, tensor in self._name_endings():
                if (node := root.find(self.split(ending))) and node.tensor is not tensor:
                    node.tensor = None  # an alias must not settle a name that is ambiguous
        return root

    def _name_endings(self) -> Iterator[tuple[str, Tensor]]:
        return self._endings(
            (t.name, t) for t in self.tensors.values() if t.name and t.role not in ("optimizer", "ema")
        )

    def _endings(self, names: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        named = ((self.split(name), t) for name, t in names)
        for name, tensor in named:
            for at in range(len(name) - 1):
                if at < _ENDINGS or len(name) - at <= _ENDINGS:
                    yield self.separator.join(name[at:]), tensor

    def _stored_keys(self) -> Node:
        return tree_of(self._keys(), self.separator)

    def _keys(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((t.key, t) for t in self.tensors.values() if t.key)
        yield from ((f"{t.name or t.path}:0", t) for t in self.tensors.values())  # as TensorFlow prints it

    @cached_property
    def _all_keys(self) -> str:
        return "\n".join(key for key, _ in self._keys())

    def _is_in_a_key(self, text: str) -> bool:
        """Whether each segment of the text occurs in some stored key."""
        if text not in self._in_a_key:
            self._in_a_key[text] = all(segment in self._all_keys for segment in self.split(text))
        return self._in_a_key[text]

    def _explain_unknown(self, path: str) -> str:
        sharing = [t.path for t in self.tensors.values() if t.name == path]
        if sharing:
            return f"{len(sharing)} variables are named {path}. Use a path: {', '.join(sharing[:4])}"
        close = nearest(path, list(self.tensors)[:5000])
        return f"{self.location} has no tensor {path}." + (f" Nearest: {', '.join(close)}" if close else "")
