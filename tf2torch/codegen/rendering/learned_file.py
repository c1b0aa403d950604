"""The text of preprocessing.json."""

import json
from collections.abc import Sequence

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.preprocessing import first_index


def learned_file(tensors: Sequence[Tensor]) -> str:
    """Each one's values by its path. Beside a vocabulary is the index of its first token."""
    entries: dict[str, object] = {}
    for tensor in tensors:
        entries[tensor.path] = tensor.read().tolist()
        if tensor.path.endswith("/vocabulary") and tensor.settings:
            entries[f"{tensor.path.removesuffix('vocabulary')}first_index"] = first_index(tensor.settings)
    return json.dumps(entries, indent=1, default=lambda token: token.decode("utf-8", "surrogateescape")) + "\n"
