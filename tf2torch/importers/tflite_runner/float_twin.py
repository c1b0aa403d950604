"""Rewrite a TFLite file so that it computes in floats and gives out every value."""

from collections.abc import Mapping, Sequence
from copy import copy
from importlib import import_module
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import SourceError
from tf2torch.importers.tensorflow.runtime import tensorflow
from tf2torch.readers.tflite import constant_at

CONVERTS = ("QUANTIZE", "DEQUANTIZE", "DENSIFY")
_LARGEST_OLD_CODE = 127  # an operator's code is also stored in one byte


class FloatTwin:
    """`index_of` gives a tensor's number in the subgraph that runs, by its name in the op graph."""

    def __init__(self, checkpoint: Checkpoint, signature: str | None) -> None:
        tensorflow()
        self._schema = import_module("tensorflow.lite.python.schema_py_generated")
        self.original = checkpoint.files[0].read_bytes()
        try:
            self._model = self._schema.ModelT.InitFromPackedBuf(self.original, 0)
        except Exception:  # the generated parser checks nothing
            raise SourceError(f"{checkpoint.location} is cut off or corrupt. Fetch or convert it again.") from None
        signatures = {(each.signatureKey or b"").decode(): each for each in self._model.signatureDefs or ()}
        usual = signatures.get("serving_default") or next(iter(signatures.values()), None)
        self.signature = usual if signature is None else signatures[signature]
        self._number = self.signature.subgraphIndex if self.signature else 0
        self._subgraph = self._model.subgraphs[self._number]
        self._activations: dict[int, Any] = {}  # by the position of the operator that each follows
        self.index_of: dict[str, int] = {}
        self.is_quantized = False
        self.custom_ops = {
            c.customCode.decode(errors="replace") for c in self._model.operatorCodes or () if c.customCode
        }
        for buffer in self._model.buffers:
            if getattr(buffer, "offset", 0) > 1:  # its bytes lie behind the flatbuffer
                buffer.data = np.frombuffer(self.original, "uint8", buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        for number, subgraph in enumerate(self._model.subgraphs):
            self._dequantize(checkpoint, number, subgraph)

    def name_tensors(self, position: int, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        operator = self._subgraph.operators[position]
        for names, indices in ((inputs, operator.inputs), (outputs, operator.outputs)):
            self.index_of |= {name: index for name, index in zip(names, _numbers(indices), strict=True) if index >= 0}

    def name_ends(self, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        """The op graph has them in the subgraph's order."""
        for tensors, indices in ((inputs, self._subgraph.inputs), (outputs, self._subgraph.outputs)):
            unique = zip(dict.fromkeys(tensors.values()), dict.fromkeys(_numbers(indices)), strict=False)
            self.index_of = dict(unique) | self.index_of

    def split_activation(self, position: int, activation: str, name: str) -> None:
        """The operator's result before its activation becomes a tensor with this name."""
        operator, tensors = self._subgraph.operators[position], self._subgraph.tensors
        self.index_of[name] = len(tensors)
        tensors.append(copy(tensors[operator.outputs[0]]))
        after = self._activations[position] = self._schema.OperatorT()
        after.opcodeIndex, after.inputs, after.outputs = self._code(activation), [self.index_of[name]], operator.outputs
        operator.outputs = after.inputs
        operator.builtinOptions.fusedActivationFunction = self._schema.ActivationFunctionType.NONE

    def pack(self, inputs: Sequence[str], shown: Sequence[str]) -> bytes:
        """A file with one signature, whose inputs and outputs are these tensors under their own names."""
        subgraph, model = copy(self._subgraph), copy(self._model)
        pairs = ((operator, self._activations.get(at)) for at, operator in enumerate(subgraph.operators or ()))
        subgraph.operators = [operator for pair in pairs for operator in pair if operator]
        subgraph.outputs = list(dict.fromkeys([*_numbers(subgraph.outputs), *(self.index_of[name] for name in shown)]))
        signature = self._schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = "twin", self._number
        signature.inputs, signature.outputs = list(map(self._entry, inputs)), list(map(self._entry, shown))
        model.subgraphs = [subgraph if each is self._subgraph else each for each in model.subgraphs]
        model.signatureDefs, model.metadata = [signature], None
        builder = import_module("flatbuffers").Builder(len(self.original))
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _entry(self, name: str) -> Any:
        entry = self._schema.TensorMapT()
        entry.name, entry.tensorIndex = name, self.index_of[name]
        return entry

    def _dequantize(self, checkpoint: Checkpoint, number: int, subgraph: Any) -> None:
        types = self._schema.TensorType
        floats = (types.FLOAT16, types.FLOAT32, types.FLOAT64)
        for index, tensor in enumerate(subgraph.tensors or ()):
            if tensor.type in floats or not tensor.quantization or not _numbers(tensor.quantization.scale):
                continue
            self.is_quantized = True
            tensor.type, tensor.quantization, tensor.sparsity = types.FLOAT32, None, None
            if _has_data(self._model.buffers[tensor.buffer]):
                stored = constant_at(checkpoint, number, index, (tensor.name or b"").decode(errors="replace"))
                if stored is None:
                    raise SourceError(f"{checkpoint.location} lacks the values of a tensor. Convert it again.")
                buffer = self._schema.BufferT()
                buffer.data = np.ascontiguousarray(stored.read(), "<f4").reshape(-1).view("uint8")
                tensor.buffer = len(self._model.buffers)
                self._model.buffers.append(buffer)
        converts = [getattr(self._schema.BuiltinOperator, kind) for kind in CONVERTS]
        for operator in subgraph.operators or ():
            operator.intermediates = None  # only quantised LSTMs have them
            code = self._model.operatorCodes[operator.opcodeIndex]
            if max(code.builtinCode, code.deprecatedBuiltinCode) in converts:
                given = subgraph.tensors[operator.inputs[0]]
                if given.type == types.FLOAT32 and not given.sparsity:  # nothing is left to convert
                    operator.opcodeIndex = self._code("CAST")
                    operator.builtinOptionsType, operator.builtinOptions = 0, None

    def _code(self, kind: str) -> int:
        number, codes = getattr(self._schema.BuiltinOperator, kind), self._model.operatorCodes
        if not any(code.builtinCode == number for code in codes):
            code = self._schema.OperatorCodeT()
            code.builtinCode, code.deprecatedBuiltinCode = number, min(number, _LARGEST_OLD_CODE)
            codes.append(code)
        return next(at for at, code in enumerate(codes) if code.builtinCode == number)


def _numbers(vector: Any) -> list[Any]:
    """The parser gives None for an empty vector."""
    return [] if vector is None else np.asarray(vector).tolist()


def _has_data(buffer: Any) -> bool:
    return buffer.data is not None and len(buffer.data) > 0
