"""What `torch.save` writes, as a zip or in the format before torch 1.6. Read without torch, running no code."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from tf2torch.checkpoint import Checkpoint, Role, SourceKind, Tensor
from tf2torch.checkpoint.view import check_tensor_count
from tf2torch.common.dtypes import DTYPES, TORCH_DTYPES, DType
from tf2torch.common.errors import SourceError
from tf2torch.common.text import some
from tf2torch.readers.guards import check_expansion, check_rank
from tf2torch.readers.pickles import inert
from tf2torch.readers.pickles.arrays import UNSUPPORTED, StoredArray, array_of, is_scalar
from tf2torch.readers.pickles.faults import Malformed, parsing
from tf2torch.readers.pickles.inert import Call, Name
from tf2torch.readers.pickles.walk import Item, Route, Walk, is_torch_tensor
from tf2torch.readers.regions import Member, WholeFile, Zip, reading
from tf2torch.readers.storage import UnreadableStorage
from tf2torch.readers.torch.storages import Blob, storage_of, view_of
from tf2torch.readers.zips import data_offset, open_zip

_PLAIN_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))


class _Saved(NamedTuple):
    contents: Contents
    blobs: Callable[[str], Blob]
    pickle: Path  # where the values of its NumPy arrays lie
    lacks_checksums: bool = False


def open_torch_file(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    with ExitStack() as stack:
        with parsing(path):
            saved = _read_zip(path.absolute(), stack) if is_zip else _read_legacy(path.absolute())
            check_tensor_count(path, len(saved.contents.items))
            tensors = [_tensor(item, saved) for item in saved.contents.items]
        check_expansion(str(path), path.stat().st_size, max((tensor.nbytes for tensor in tensors), default=0))
        checkpoint = Checkpoint(path, SourceKind.TORCH_FILE, tensors, separator=".", notes=_notes(path, saved))
        checkpoint.cleanups.append(stack.pop_all().close)
        return checkpoint


def _notes(path: Path, saved: _Saved) -> list[str]:
    notes, contents = [], saved.contents
    if foreign := some(contents.foreign):
        if not contents.items:
            raise SourceError(
                f"{path} holds no tensors, only a pickle that would run {foreign}. tf2torch never runs code from "
                "a file. Save a state dict instead."
            )
        notes.append(f"{path} also holds Python objects ({foreign}). They were not unpickled, and no code was run.")
    if contents.wrapper not in (None, "state_dict"):
        notes.append(f"The keys are those under `{contents.wrapper}`.")
    if saved.lacks_checksums:
        notes.append(f"{path} was saved without checksums, so a changed value cannot be noticed.")
    return notes


def _read_zip(path: Path, stack: ExitStack) -> _Saved:
    with open_zip(path) as archive:
        holder = Zip(path, archive, stack)
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        check_tensor_count(path, sum(name.startswith("data/") for name in members))
        # After `set_crc32_options(False)`, torch writes zeros. One zero alone is damage.
        has_crc = any(member.CRC for name, member in members.items() if name in ("data.pkl", "version"))

        def region(name: str) -> Member:
            check_expansion(name, path.stat().st_size, members[name].file_size * 16)  # as Python objects
            return Member(holder, members[name], has_crc)

        if "data.pkl" not in members:
            raise Malformed("it has no data.pkl")
        with reading(pickle := region("data.pkl")) as (file, end):
            contents = Contents(*inert.load(file, end))
        big_endian = False
        if "byteorder" in members:
            with reading(region("byteorder")) as (file, _):
                big_endian = file.read(3) == b"big"
    blobs: dict[str, Blob] = {}

    def blob(key: str) -> Blob:
        if key not in blobs:
            member = members.get(f"data/{key}")
            if member is None or member.compress_type != zipfile.ZIP_STORED:
                raise Malformed(f"its storage {key} is missing, or was compressed after torch wrote it")
            blobs[key] = Blob(path, data_offset(path, member), member.compress_size, member.CRC, big_endian)
        return blobs[key]

    return _Saved(contents, blob, pickle.place()[0], lacks_checksums=not has_crc)


def _read_legacy(path: Path) -> _Saved:
    """Five pickles (magic, version, platform, the object, the storages' keys), then each storage after its length."""
    with reading(WholeFile(path)) as (file, end):
        references: list[Any] = []
        *_, saved, (keys, _) = (inert.load(file, end, references) for _ in range(5))
        dtypes = {found[0]: found[1] for reference in references if (found := storage_of(reference))}
        blobs, offset = {}, file.tell()
        if isinstance(keys, list):
            for key in keys:
                if not isinstance(key, str | int) or str(key) not in dtypes:
                    raise Malformed("it lists a storage of unknown type")
                file.seek(offset)
                size = int.from_bytes(file.read(8), "little") * dtypes[str(key)].itemsize
                blobs[str(key)], offset = Blob(path, offset + 8, size), offset + 8 + size
                if offset > end:
                    raise Malformed("it ends before its tensors do")

    def blob(key: str) -> Blob:
        if key not in blobs:
            raise Malformed(f"its storage {key} is missing")
        return blobs[key]

    return _Saved(Contents(*saved), blob, path)


def _tensor(item: Item, saved: _Saved) -> Tensor:
    key = ".".join(item.route) or "tensor"
    path = ".".join(item.route[1:]) if len(item.route) > 1 and item.route[0] == saved.contents.wrapper else key
    if isinstance(item.value, StoredArray):
        array = item.value
        return Tensor(path, array.shape, array.element.dtype, array.storage(saved.pickle), item.role, key)
    match item.value:
        case Call(name, (reference, int(start), tuple(shape), tuple(strides), *rest)) if name in _PLAIN_TENSORS:
            check_rank(key, len(shape))
            numbers = (start, *shape, *strides) if len(shape) == len(strides) else (-1,)
            if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
                raise Malformed(f"{key} has an impossible shape")
            stored = storage_of(reference)
            dtype = _named_dtype(rest) if name.endswith("v3") else stored and stored[1]
            # A negated or conjugated view is marked in the last argument, and stores other values than it shows.
            is_marked = len(rest) > 2 and isinstance(rest[-1], dict) and rest[-1]
            if stored and dtype and stored[2] >= 0 and not is_marked and prod(shape) < 2**63:
                storage = view_of(saved.blobs(stored[0]), stored[2] + start, shape, strides, dtype)
                return Tensor(path, shape, dtype, storage, item.role, key)
    reason = f"it is not a plain dense tensor ({item.value.name}). Convert it in torch and save it again."
    return Tensor(path, (), UNSUPPORTED, UnreadableStorage(reason), item.role, key)


def _named_dtype(arguments: list[Any]) -> DType | None:
    match arguments:
        case [_, _, Name(text), *_] if text.removeprefix("torch.") in TORCH_DTYPES:
            return DTYPES[text.removeprefix("torch.")]
    return None


_WRAPPERS = ("state_dict", "model_state_dict", "model", "module", "net")
_TRAINER_STATE = frozenset({"callbacks", "loops", "lr_schedulers", "hyper_parameters", "rng_state", "scaler"})
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class Contents(Walk):
    def __init__(self, root: Any, steps: int) -> None:
        super().__init__(steps)
        self.visit(root, ())
        self.wrapper = self._find_wrapper(root)

    def _find_wrapper(self, root: Any) -> str | None:
        """The entry that holds the state dict, where the file is a dict around one."""
        tops = {item.route[0] for item in self.items if item.route and item.role == "weight"}
        if not isinstance(root, dict) or any(len(item.route) == 1 for item in self.items if item.role == "weight"):
            return "state_dict" if isinstance(root, dict) and isinstance(root.get("state_dict"), dict) else None
        return next(iter(tops)) if len(tops) == 1 else next((name for name in _WRAPPERS if name in tops), None)

    def visit_container(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...], route: Route, role: Role) -> None:
        if not isinstance(value, dict):
            super().visit_container(value, route, role)
            return
        if "param_groups" in value:
            role = "optimizer"
        for key, inner in value.items():
            is_state = not route and key in _TRAINER_STATE and "state_dict" in value
            self.visit(inner, (*route, str(key)), "state" if is_state else role)

    def visit_call(self, call: Call, route: Route, role: Role) -> None:
        match call:
            case Call(name, (Call() as data, *_)) if name.startswith("torch._utils._rebuild_parameter"):
                self.visit(data, route, role)
            case Call("torch._tensor._rebuild_from_type_v2", (Name(inner), _, tuple(arguments), _)):
                self.visit(Call(inner, arguments), route, role)
            case _ if is_torch_tensor(call):
                self.items.append(Item(route, call, role))
            case _ if not is_scalar(call) and (array := array_of(call)):  # scalars here are scores and counts
                found = len(self.items)
                self.visit_array(array, route, role)
                if len(self.items) == found:  # it holds only Python's own objects
                    self.items.append(Item(route, array, role))
            case Call(state={"_parameters": dict(), "_modules": dict()} as state):
                self.foreign[call.name] = None
                self._visit_module(state, route, role)
            case _:
                super().visit_call(call, route, role)

    def _visit_module(self, state: dict[Any, Any], route: Route, role: Role) -> None:
        transient = state.get("_non_persistent_buffers_set")
        names = transient.arguments[0] if isinstance(transient, Call) and transient.arguments else transient
        names = names if isinstance(names, list) else []
        self.spend(len(names))
        unsaved = {name for name in names if isinstance(name, str)}
        for part in (state.get(name) for name in _MODULE_PARTS):
            if isinstance(part, dict):
                for key, inner in part.items():
                    self.visit(inner, (*route, str(key)), "state" if key in unsaved else role)
