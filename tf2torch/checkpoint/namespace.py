"""Names as a graph that is walked one segment at a time. It may have shared nodes and cycles."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from sys import intern
from typing import Any

from tf2torch.checkpoint.keras_names import is_layer_number
from tf2torch.checkpoint.tensor import Tensor

# Edges that Keras adds for its own use. They repeat what the model's attributes already reach.
_BOOKKEEPING = re.compile(
    r"keras_api|signatures|layers|_layers|_self_tracked_trackables"
    r"|_?(all_|trainable_|non_trainable_)?(variables|weights)|_tracked|_(in|out)bound_nodes"
    r"|_operations_by_depth|_nodes(_by_depth)?|_compiled_trainable_state"
)


# The edges of each node that lead towards a goal, in order, and whether each has reached it.
Signposts = dict["Node", dict[str, bool]]

_NO_SPELLINGS: dict[str, Node] = {}  # shared, since few nodes have any; `add_spelling` keeps it empty


def is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.fullmatch(name) is not None or is_layer_number(name)


class Node:
    """`parent` and `name` give a node's one main route, so the main routes form a tree."""

    __slots__ = ("_first", "children", "name", "parent", "spellings", "tensor")

    def __init__(self, parent: Node | None = None, name: str = "") -> None:
        self.parent = parent
        self.name = name
        self.tensor: Tensor | None = None
        self.children: dict[str, Node] = {}
        self.spellings = _NO_SPELLINGS  # further ways to write the children's names
        self._first: Tensor | None = None

    def child(self, name: str) -> Node | None:
        return self.children.get(name) or self.spellings.get(name)

    def add_spelling(self, name: str, node: Node) -> Node:
        """Returns the node that has this spelling, which is an earlier one if there is any."""
        if not self.spellings:
            self.spellings = {}
        return self.spellings.setdefault(name, node)

    def find(self, segments: Iterable[str]) -> Node | None:
        node: Node | None = self
        for segment in segments:
            if node is None:
                break
            node = node.child(segment)
        return node

    def insert(self, segments: Iterable[str]) -> Node:
        node = self
        for segment in segments:
            child = node.children.get(segment)
            if child is None:
                segment = intern(segment)  # thousands of layers have a `kernel`
                child = node.children[segment] = Node(node, segment)
            node = child
        return node

    def route(self) -> tuple[str, ...]:
        names, node = [], self
        while node.parent is not None:
            names.append(node.name)
            node = node.parent
        return tuple(reversed(names))

    def edges(self) -> Iterator[tuple[str, Node]]:
        """Under every name that `child` answers to."""
        for edges in (self.children, self.spellings, getattr(self.children, "aliases", {})):
            yield from edges.items()

    def listed(self, signposts: Signposts | None) -> dict[str, Node]:
        if signposts is None:
            return self.children
        return {name: self.children[name] for name in signposts.get(self, ()) if name in self.children}

    def descendants(self, signposts: Signposts | None = None) -> Iterator[tuple[tuple[str, ...], Node]]:
        """This node and what lies below it, with the route from here. Signposts leave out what is off their way.

        Only main routes are followed: an edge back to the model must not make every weight count
        as part of one layer. A variable belongs to each object that holds it, though.
        """
        pending: list[tuple[tuple[str, ...], Node, Signposts | None]] = [((), self, signposts)]
        while pending:
            route, node, posts = pending.pop()
            yield route, node
            for name, child in reversed(node.listed(posts).items()):
                if child.parent is node and child.name == name:
                    pending.append(((*route, name), child, None if posts is None or posts[node][name] else posts))
                elif child.tensor is not None and not is_bookkeeping(node.name):
                    yield (*route, name), child

    def first_tensor(self) -> Tensor | None:
        """The first of `tensors`. The scopes on the way remember it, since `**` asks each of them in turn."""
        if self.tensor or self._first:
            return self.tensor or self._first
        for name, child in self.children.items():
            if child.tensor and child.parent is self and child.name == name:
                return child.tensor  # a layer's own weight, which spares the walk
            break
        for route, node in self.descendants():
            if found := node.tensor or node._first:
                scope = self
                for name in route:
                    scope._first, scope = found, scope.children[name]
                return found
        return None

    def leads_to_tensor(self) -> bool:
        """Object graphs also record layers without weights, which a mapping treats as absent."""
        if self.first_tensor():
            return True
        seen, pending = {self}, [self]
        while pending:
            node = pending.pop()
            if node.tensor:
                return True
            fresh = [child for child in (*node.children.values(), *node.spellings.values()) if child not in seen]
            seen.update(fresh)
            pending += fresh
        return False

    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(node.tensor for _, node in self.descendants() if node.tensor))


class _ChildrenWithAliases(dict[str, Node]):
    """An alias answers when it is asked for, but is never listed: a wildcard must meet each tensor once."""

    aliases: dict[str, Node]

    def get(self, name: str, default: Any = None, /) -> Any:
        return super().get(name) or self.aliases.get(name, default)


def lend_aliases(root: Node, aliases: Node) -> Node:
    """Let each layer under `root` answer to the aliases of its own tensors, and to no other layer's."""
    pending = [(root, aliases)]
    while pending:
        node, twin = pending.pop()
        listed = node.children
        pending += [(listed[name], child) for name, child in twin.children.items() if name in listed]
        if node is not root and (missing := twin.children.keys() - listed.keys()):
            own = set(node.tensors())
            held = {name: twin.children[name].tensors() for name in missing}
            node.children = children = _ChildrenWithAliases(listed)
            children.aliases = {name: twin.children[name] for name in held if held[name] and own.issuperset(held[name])}
    return root


def tree_of(named: Iterable[tuple[str, Tensor]], separator: str) -> Node:
    """A tree of the names that mean exactly one tensor."""
    root, seen = Node(), set()
    for name, tensor in named:
        node = root.insert(name.split(separator))
        if node not in seen:
            seen.add(node)
            node.tensor = tensor
        elif node.tensor is not tensor:
            node.tensor = None
    return root


def copy_without_tensors(root: Node) -> Node:
    copies, pending = {root: Node()}, [root]
    while pending:
        node = pending.pop()
        for child in (*node.children.values(), *node.spellings.values()):
            if child not in copies:
                copies[child] = Node(name=child.name)
                pending.append(child)
    for node, copy in copies.items():
        copy.parent = copies.get(node.parent) if node.parent else None
        copy.children = {name: copies[child] for name, child in node.children.items()}
        copy.spellings = {name: copies[child] for name, child in node.spellings.items()}
    return copies[root]
