"""TFLite models: the constants of every subgraph, dequantised and in TFLite's own layouts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind, Tensor
from tf2torch.checkpoint.stated_layer import StatedLayer
from tf2torch.common.boxes import MAX_RANK
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count, some
from tf2torch.graph.core import check_node_count
from tf2torch.readers.graph_def.constants import FOLD_ADVICE
from tf2torch.readers.guards import check_expansion, explain_impostor
from tf2torch.readers.storage import ConvertedStorage, UnreadableStorage
from tf2torch.readers.tensor_proto import memory_size
from tf2torch.readers.tflite import values
from tf2torch.readers.tflite.flatbuffer import Flatbuffer, Record
from tf2torch.readers.tflite.layers import Subgraph, stated_layers
from tf2torch.readers.tflite.operators import HASHTABLE_IMPORT, OPERATORS, Usage, builtin_code, read_usage
from tf2torch.readers.wire import CutOffError, Span, map_file

_OPERATOR_CODES, _SUBGRAPHS, _BUFFERS = 1, 2, 4  # fields of Model
_TENSORS, _RESULTS = 0, 2  # fields of SubGraph
_SHAPE, _BUFFER, _NAME, _IS_VARIABLE = 0, 2, 3, 5  # fields of Tensor
_DATA, _OFFSET, _SIZE = 0, 1, 2  # fields of Buffer
_RECIPES_KNOW = "`layer:` allows for that, while `ops` on a bare tensor see it as stored."
_LAYOUT_ADVICE = {
    "OHWI": "conv kernels are OHWI",
    "1HWO": "depthwise kernels are 1HWO",
    "OI": "dense and recurrent kernels are [out, in], as in torch",
}


def open_tflite(path: Path) -> Checkpoint:
    file = map_file(path)
    if file.data[4:8] != b"TFL3":
        raise SourceError(explain_impostor(path) or f"{path} is cut off or is no TFLite model. Fetch it again.")
    try:
        subgraphs = list(_subgraphs(path.absolute(), file))
        tensors = [tensor for subgraph in subgraphs for tensor in subgraph.constants.values()]
    except SourceError as error:
        raise unreadable(path, error) from None
    check_expansion(str(path), file.size, sum(memory_size(tensor.shape, tensor.dtype) for tensor in tensors))
    renamed = _make_paths_unique(tensors)
    try:
        layers = stated_layers(subgraphs)
    except SourceError as error:
        raise unreadable(path, error) from None
    checkpoint = Checkpoint(path, SourceKind.TFLITE, tensors, notes=_notes(tensors, renamed, layers))
    checkpoint.stated_layers = layers
    return checkpoint


def unreadable(path: Path, error: SourceError) -> SourceError:
    return SourceError(f"{path} cannot be read as a TFLite model: {error}. Fetch or convert it again.")


def constant_at(checkpoint: Checkpoint, subgraph: int, index: int, name: str) -> Tensor | None:
    """The checkpoint's tensor for one that has a buffer."""
    return checkpoint.tensors.get(f"{name or 'unnamed'}#{subgraph}.{index}") or checkpoint.tensors.get(name)


def _subgraphs(path: Path, file: Span) -> Iterator[Subgraph]:
    model = Flatbuffer(file).root()
    subgraphs = model.records(_SUBGRAPHS)
    if not subgraphs:
        raise SourceError("it has no subgraph")
    for field in (_TENSORS, OPERATORS):
        check_node_count(sum(subgraph.vector(field, 4)[1] for subgraph in subgraphs))
    codes = [builtin_code(code) for code in model.records(_OPERATOR_CODES)]
    buffers = [buffer_extent(buffer, file) for buffer in model.records(_BUFFERS)] or [(0, 0)]
    for number, subgraph in enumerate(subgraphs):
        records, constants = subgraph.records(_TENSORS), {}
        usage = read_usage(subgraph, records, codes)
        for index, record in enumerate(records):
            buffer = record.number(_BUFFER, "I")
            if buffer >= len(buffers):
                raise SourceError("a tensor's buffer does not exist")
            if buffers[buffer][1] or values.is_external(record):
                constants[index] = _constant(path, record, buffers[buffer], usage, index)
                constants[index].key = f"#{number}.{index}"
        for operator in (operator for operator in usage.operators if operator.code == HASHTABLE_IMPORT):
            for index in constants.keys() & operator.inputs[1:]:
                constants[index].role = "preprocessing"
        yield Subgraph(records, constants, usage.operators, subgraph.numbers(_RESULTS))


def _constant(path: Path, record: Record, place: tuple[int, int], usage: Usage, index: int) -> Tensor:
    name, shape = record.text(_NAME), record.numbers(_SHAPE)
    if len(shape) > MAX_RANK:
        raise SourceError(f"{name} claims {len(shape):,} axes, over the limit of {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise SourceError(f"{name} claims the impossible shape {shape}")
    try:
        value = values.stored_value(
            path, record, shape, *place, widen=index in usage.widened, hybrid=index in usage.hybrid
        )
    except SourceError as error:
        raise SourceError(f"at {name}, {error}") from None
    if index in usage.shuffled:
        value = values.refused(shape, "its values are shuffled for one kind of processor")
    tensor = Tensor(name, shape, value.dtype, value.storage)
    tensor.layout = usage.layouts.get(index, "OI" if index in usage.transposed and len(shape) == 2 else "")
    if record.number(_IS_VARIABLE, "B"):
        tensor.role = "state"
    elif not tensor.layout and not _could_be_weight(tensor):
        tensor.role = "other"
    return tensor


def _could_be_weight(tensor: Tensor) -> bool:
    """Shapes, axes and indices are int32 or int64; narrower integers are data."""
    return tensor.dtype.kind in ("float", "complex") or (tensor.dtype.kind == "int" and tensor.dtype.itemsize <= 2)


def buffer_extent(buffer: Record, file: Span) -> tuple[int, int]:
    """Models above 2 GiB keep their buffers behind the flatbuffer. An offset of 1 is a placeholder."""
    offset, size = buffer.number(_OFFSET, "Q"), buffer.number(_SIZE, "Q")
    if offset <= 1:
        return buffer.vector(_DATA, 1)
    if offset + size > file.size:
        raise CutOffError
    return offset, size


def _make_paths_unique(tensors: list[Tensor]) -> list[str]:
    uses = Counter(tensor.path for tensor in tensors)
    renamed = [tensor for tensor in tensors if not tensor.path or uses[tensor.path] > 1]
    for tensor in renamed:
        tensor.path = f"{tensor.path or 'unnamed'}{tensor.key}"
    for tensor in tensors:
        tensor.key = ""
    return [tensor.path for tensor in renamed]


def _notes(tensors: list[Tensor], renamed: list[str], layers: list[StatedLayer]) -> list[str]:
    notes = [f"The TFLite converter folds batch norm into the kernel and bias next to it. {FOLD_ADVICE}"]
    if not any(tensor.role == "weight" for tensor in tensors):
        notes = ["This TFLite model holds no weights."]
    layouts = {tensor.layout for tensor in tensors}
    if advice := [text for layout, text in _LAYOUT_ADVICE.items() if layout in layouts]:
        notes.append(f"Kernels are in TFLite's layouts, not TensorFlow's. Its {'; its '.join(advice)}. {_RECIPES_KNOW}")
    if any(layer.biases and not layer.is_recurrent for layer in layers):
        notes.append("A `layer:` rule whose `from` is a kernel also takes the bias that the kernel's op adds.")
    if cells := [layer.name for layer in layers if layer.is_recurrent]:
        notes.append(f"In `from`, its recurrent layers are {some(cells)}, in the order that they run.")
    if converted := sum(isinstance(tensor.storage, ConvertedStorage) for tensor in tensors):
        notes.append(f"Dequantised {count(converted, 'tensor')} to float32. The rounding of quantisation remains.")
    if renamed:
        notes.append(f"Empty and repeated names end in #SUBGRAPH.INDEX: {some(renamed)}.")
    refused = [(t.path, t.storage.reason) for t in tensors if isinstance(t.storage, UnreadableStorage)]
    for reason in dict.fromkeys(reason for _, reason in refused):
        notes.append(f"{some(path for path, why in refused if why == reason)}: {reason}")
    return notes
