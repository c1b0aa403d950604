"""The header of an .npy file."""

import ast
import re
import warnings
from typing import IO

from tf2torch.readers.pickles.arrays import StoredArray, element_type
from tf2torch.readers.pickles.faults import Malformed

MAGIC = b"\x93NUMPY"
_MAX_HEADER = 1 << 16


def read_header(file: IO[bytes]) -> StoredArray:
    """The array whose values follow. Its `data` is yet to be set."""
    lead = file.read(8)
    if lead[:6] != MAGIC or lead[6:7] not in (b"\1", b"\2", b"\3"):
        raise Malformed("an array does not start as versions 1 to 3 of the .npy format do")
    size = int.from_bytes(file.read(2 if lead[6] == 1 else 4), "little")
    text = file.read(min(size, _MAX_HEADER)).decode("latin-1")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd escapes
            header = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text).strip())  # Python 2 writes `(3L, 2L)`
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        header = None
    match header:
        case {"descr": str() | list() as code, "fortran_order": bool(fortran), "shape": tuple(shape)} if (
            len(text) == size
        ):
            element = element_type(code if isinstance(code, str) else "structured")
            return StoredArray.in_order(element, shape, None, fortran)
    raise Malformed("an array's header cannot be decoded")
