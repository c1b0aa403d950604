"""safetensors: the length of a JSON header, the header, then the tensors back to back."""

import json
from collections.abc import Sequence
from typing import Any

from tf2torch.common.dtypes import SAFETENSORS_NAMES
from tf2torch.common.errors import CheckError
from tf2torch.plan import Target
from tf2torch.writers.laid_out_file import LaidOutFile

_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # the safetensors library reads no more
_PAGE = 4096


class SafetensorsFile(LaidOutFile):
    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__(targets, "safetensors", SAFETENSORS_NAMES)
        if _METADATA in self.values:
            raise CheckError(f"safetensors reserves the key {_METADATA}. Give that tensor another name.")
        header: dict[str, Any] = {_METADATA: {"format": "pt"}, **dict.fromkeys(self.values)}
        starts, end = {}, 0
        # The format allows no gaps, so the widest types go first to keep every tensor aligned.
        for key, value in sorted(self.values.items(), key=lambda item: -item[1].dtype.itemsize):
            starts[key], end = end, end + value.nbytes
            dtype = SAFETENSORS_NAMES[value.dtype.name]
            header[key] = {"dtype": dtype, "shape": value.shape, "data_offsets": (starts[key], end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(len(text) + 8) % (_PAGE if end > 256 * _PAGE else 8))
        if len(text) > _MAX_HEADER:
            raise CheckError(f"{len(targets):,} tensors are too many for one safetensors file.")
        self._header = len(text).to_bytes(8, "little") + text
        self.offsets = {key: len(self._header) + start for key, start in starts.items()}
        self.size = len(self._header) + end

    def write_frame(self) -> None:
        self.write_at([(0, self._header)])
