"""Call a TFLite file and its float twin side by side."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.importers.tensorflow.program import Grid, RunFailure
from tf2torch.importers.tensorflow.runtime import short_message, silenced
from tf2torch.importers.tflite_runner.float_twin import FloatTwin


class Output(NamedTuple):
    tensor: str
    unquantized: str  # the twin's tensor, which is the same one in a float model
    index_in_file: int
    grid: Grid | None


class TfliteRunner:
    def __init__(
        self,
        twin: FloatTwin,
        inputs: Mapping[str, Grid | None],
        shown: list[str],
        outputs: list[Output],
        is_stateful: bool,
    ) -> None:
        self._twin, self._inputs, self._shown, self._outputs = twin, inputs, shown, outputs
        self._interpreters: tuple[Any, Any] | None = None
        self.is_stateful = is_stateful
        self.tensorflow_ops = {op.removeprefix("Flex") for op in twin.custom_ops if op.startswith("Flex")}
        self.output_floors: dict[str, float] = {}

    def reset(self) -> None:
        self._interpreters = None  # nothing else resets resource variables

    def run(self, feeds: Mapping[str, Array], see: Callable[[str, Array], None]) -> None:
        if not self.is_stateful:
            self.reset()
        if self._interpreters is None:
            # Only the default delegate knows MediaPipe's custom ops, but it may skip values that we want to see.
            self._interpreters = _open(self._twin.original, True), _open(self._packed, bool(self._twin.custom_ops))
        original, twin = self._interpreters
        try:
            with _quiet():
                results = self._call_original(original, feeds)
                values = twin.get_signature_runner()(**{tensor: np.asarray(feeds[tensor]) for tensor in self._inputs})
        except (RuntimeError, ValueError) as error:
            self.reset()
            raise RunFailure(f"TFLite failed to run the model: {short_message(error)}") from None
        values |= feeds
        self.output_floors = {}
        for output in self._outputs:
            result = results[output.index_in_file]
            result = output.grid.decode(result) if output.grid else result
            if output.tensor != output.unquantized:
                self.output_floors[output.tensor] = _relative_error(values[output.unquantized], result)
            values[output.tensor] = result
        for tensor, array in values.items():
            if tensor not in feeds:
                see(tensor, np.asarray(array))

    @cached_property
    def _packed(self) -> bytes:
        return self._twin.pack(list(self._inputs), self._shown)

    def _call_original(self, interpreter: Any, feeds: Mapping[str, Array]) -> dict[int, Array]:
        """The outputs by their numbers in the file."""
        given = {
            self._twin.index_of[tensor]: np.asarray(grid.encode(feeds[tensor]) if grid else feeds[tensor])
            for tensor, grid in self._inputs.items()
        }
        if signature := self._twin.signature:
            call = interpreter.get_signature_runner(signature.signatureKey.decode())
            results = call(**{entry.name.decode(): given[entry.tensorIndex] for entry in signature.inputs})
            return {entry.tensorIndex: results[entry.name.decode()] for entry in signature.outputs}
        for index, array in given.items():
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in given.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return {output.index_in_file: interpreter.get_tensor(output.index_in_file) for output in self._outputs}


def _open(content: bytes, with_delegates: bool) -> Any:
    lite = import_module("tensorflow.lite.python.interpreter")
    resolvers = lite.OpResolverType
    resolver = resolvers.AUTO if with_delegates else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    try:
        with _quiet():
            return lite.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    except (RuntimeError, ValueError) as error:
        raise Tf2TorchError(
            f"TFLite cannot load the model: {short_message(error)}\n"
            "Upgrade TensorFlow, or name the SavedModel or Keras file that it was made from."
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    with silenced(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _relative_error(values: Array, reference: Array) -> float:
    """Against the twin where quantisation rounds a small output to zero."""
    if values.shape != reference.shape:
        raise RunFailure("Quantisation changes the size of an output on this input.")
    values, reference = values.astype("float64"), reference.astype("float64")
    size = float(np.linalg.norm(reference) or np.linalg.norm(values))
    return float(np.linalg.norm(values - reference)) / size if size else 0.0
