"""safetensors: the length of a JSON header, the header, then the tensors back to back."""

from collections.abc import Sequence
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quoted
from math import prod

from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import SAFETENSORS_NAMES, DType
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
        end = 0
        # The format allows no gaps, so the widest types go first to keep every tensor aligned.
        for width in sorted({value.dtype.itemsize for value in self.values.values()}, reverse=True):
            for key, value in self.values.items():
                if value.dtype.itemsize == width:
                    self.offsets[key] = end
                    end += value.nbytes
        # Entry by entry, since nested dicts would take several times the memory of their JSON.
        text = bytearray(f'{{"{_METADATA}":{{"format":"pt"}}'.encode())
        for key, value in self.values.items():
            start, (kind, nbytes) = self.offsets[key], _described(value.dtype, value.shape)
            text += f',{quoted(key)}:{{{kind},"data_offsets":[{start},{start + nbytes}]}}'.encode()
        text += b"}"
        text += b" " * (-(len(text) + 8) % (_PAGE if end > 256 * _PAGE else 8))
        if len(text) > _MAX_HEADER:
            raise CheckError(f"{len(targets):,} tensors are too many for one safetensors file.")
        self._header = len(text).to_bytes(8, "little") + text
        for key in self.offsets:
            self.offsets[key] += len(self._header)
        self.size = len(self._header) + end

    def write_frame(self) -> None:
        self.write_at([(0, self._header)])


@lru_cache(maxsize=1024)
def _described(dtype: DType, shape: Shape) -> tuple[str, int]:
    """The start of a header's entry, and the tensor's size in bytes."""
    sizes = ",".join(map(str, shape))
    return f'"dtype":"{SAFETENSORS_NAMES[dtype.name]}","shape":[{sizes}]', prod(shape) * dtype.itemsize
