"""List a few of each tensor's other spellings. Any route works, but cycles make them endless."""

import re

from tf2torch.checkpoint.namespace import Node, is_bookkeeping
from tf2torch.checkpoint.tensor import Tensor
from tf2torch.checkpoint.view import Checkpoint

_LISTED_ROUTES = 4


def escaped(name: str) -> str:
    """An object's name as a segment of TensorFlow's paths."""
    return name.replace(".", "..").replace("/", ".S")


def unescape(path: str) -> str:
    """Undo TensorFlow's escapes in object paths: `..` is a dot and `.S` a slash."""
    return re.sub(r"\.([.S])", lambda found: "." if found[1] == "." else "/", path)


def list_aliases(checkpoint: Checkpoint) -> dict[Tensor, list[str]]:
    root = next(checkpoint.namespaces())
    other_edges: dict[Node, list[tuple[Node, str]]] = {}
    for node in dict.fromkeys(node for _, node in root.descendants()):
        for name, child in node.children.items():
            if child.parent is not node or child.name != name:
                other_edges.setdefault(child, []).append((node, name))

    def routes(node: Node | None) -> list[str]:
        """The main route, then those that differ from it by one edge, the model's own edges first."""
        found = [node.route()] if node else []
        tail: tuple[str, ...] = ()
        while node is not None:
            found += [(*holder.route(), name, *tail) for holder, name in other_edges.get(node, [])[:16]]
            tail, node = (node.name, *tail), node.parent
        found.sort(key=lambda route: (sum(map(is_bookkeeping, route)), len(route)))
        return [checkpoint.separator.join(route) for route in found[:_LISTED_ROUTES]]

    listed = {}
    for path, tensor in checkpoint.tensors.items():
        short_name = checkpoint.separator.join(checkpoint.split(tensor.name)[-2:])
        spellings = [tensor.key, unescape(path), tensor.name, short_name, *tensor.aliases]
        if other_edges:
            spellings += routes(root.find(checkpoint.split(path)))
        listed[tensor] = [
            alias for alias in dict.fromkeys(spellings) if alias and alias != path
            if checkpoint.find(alias) is tensor
        ]  # fmt: skip
    return listed
