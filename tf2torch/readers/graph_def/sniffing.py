"""Recognise a graph from its first bytes. Protobuf has no magic number, so the first node must look right."""

import re

from tf2torch.common.errors import SourceError
from tf2torch.readers.wire import varint

_TEXT_START = re.compile(rb"\s*(\w+)\s*:?\s*([{<]|\d)")
_TEXT_NODE = re.compile(rb"""\bnode(?:_def)?\s*:?\s*[{<]\s*(?:name|op)\s*:\s*["']""")
_TEXT_OP = re.compile(rb"""\bop\s*:\s*["']\w""")
_COMMENT_LINE = re.compile(rb"^[ \t]*#.*", re.MULTILINE)
_TEXT_MESSAGES = {
    b"meta_info_def": "MetaGraphDef", b"graph_def": "MetaGraphDef",
    b"saved_model_schema_version": "SavedModel", b"meta_graphs": "SavedModel",
}  # fmt: skip
_NODE_NAME = re.compile(rb"[\w.][^\x00-\x1f]*")
_OP_NAME = re.compile(rb"_*[A-Z][\w>]*|__inference_\w+")


def looks_like_graph_def(head: bytes) -> bool:
    """Whether a file that starts with these bytes is a GraphDef or a MetaGraphDef."""
    return (text_message(head) or binary_message(head)) in ("GraphDef", "MetaGraphDef")


def text_message(head: bytes) -> str | None:
    text = _COMMENT_LINE.sub(b"", head.removeprefix(b"\xef\xbb\xbf"))
    start = _TEXT_START.match(b" ".join(text[:65536].split()))
    if not start:
        return None
    if start[1] in (b"node", b"library", b"versions"):
        compact = b" ".join(text.split())
        return "GraphDef" if _TEXT_NODE.search(compact) and _TEXT_OP.search(compact) else None
    return _TEXT_MESSAGES.get(start[1])


def binary_message(head: bytes) -> str | None:
    if head.startswith(b"\x08\x01\x12"):
        return "SavedModel"
    first = _leading_fields(head)
    if not first:
        return None
    number, body = first[0]
    if number == 2:
        return "MetaGraphDef" if _starts_with_node(body) else None
    if _starts_with_node(head):
        return "GraphDef"
    if number != 1:
        return None
    # A MetaGraphDef starts with a list of the ops that it uses, which is often longer than the head.
    operations = _leading_fields(dict(_leading_fields(body)).get(2, b""))
    name = dict(_leading_fields(operations[0][1])).get(1, b"") if operations and operations[0][0] == 1 else b""
    return "MetaGraphDef" if _OP_NAME.fullmatch(name) or _starts_with_node(dict(first).get(2, b"")) else None


def _starts_with_node(data: bytes) -> bool:
    fields = _leading_fields(data)
    node = dict(_leading_fields(fields[0][1])) if fields and fields[0][0] == 1 else {}
    return bool(_NODE_NAME.fullmatch(node.get(1, b"")) and _OP_NAME.fullmatch(node.get(2, b"")))


def _leading_fields(data: bytes) -> list[tuple[int, bytes]]:
    """The first few length-delimited fields, of which the last may be cut short."""
    fields: list[tuple[int, bytes]] = []
    at = 0
    while at < len(data) and data[at] & 0x87 == 2 and len(fields) < 4:
        try:
            size, start = varint(data, at + 1, len(data))
        except SourceError:
            break
        fields.append((data[at] >> 3, data[start : start + size]))
        at = start + size
    return fields
