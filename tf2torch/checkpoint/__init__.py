"""A lazy, read-only view of stored tensors, whatever format they came from."""

from tf2torch.checkpoint.namespace import Node
from tf2torch.checkpoint.source_kind import SourceKind
from tf2torch.checkpoint.tensor import ROLES, Role, Storage, Tensor
from tf2torch.checkpoint.view import Checkpoint

__all__ = ["ROLES", "Checkpoint", "Node", "Role", "SourceKind", "Storage", "Tensor"]
