"""Run CuDNNLSTM and CuDNNGRU, whose own op exists only on a GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.dtypes import Array
from tf2torch.importers.tensorflow.by_value import Live
from tf2torch.importers.tensorflow.runtime import keras_package, tensorflow

_NAMES = ("kernel", "recurrent_kernel", "bias")
_GATES = {"LSTM": 4, "GRU": 3}


@contextmanager
def on_the_cpu(layers: Iterable[Any]) -> Iterator[None]:
    """The layers keep their variables, so these still equal the stored tensors."""
    found = [one for one in layers if {"CuDNNLSTM", "CuDNNGRU"} & {base.__name__ for base in type(one).__mro__}]
    for layer in found:
        vars(layer)["_process_batch"] = partial(_process_batch, layer)
    try:
        yield
    finally:
        for layer in found:
            del vars(layer)["_process_batch"]


def link_converted(checkpoint: Checkpoint, wanted: dict[str, Live], links: dict[str, Tensor]) -> dict[str, Array]:
    """Keras converts CuDNN weights as it loads them into a plain layer. Adds those to `links`, and gives the values."""
    unlinked = {name: live.variable for name, live in wanted.items() if name not in links}
    if not unlinked:
        return {}
    converted = {}
    for stored in _stored_layers(checkpoint):
        kind = "GRU" if stored[1].shape[1] == _GATES["GRU"] * stored[1].shape[0] else "LSTM"
        for role, tensor in zip(_NAMES, stored, strict=True):
            values = plain_weight(role, tensor.read(), kind)
            for name, variable in unlinked.items():
                if name not in links and variable.shape == values.shape and np.array_equal(variable.numpy(), values):
                    links[name], converted[name] = tensor, values
                    break
    return converted


def plain_weight(name: str, values: Array, kind: str) -> Array:
    """A CuDNN layer's weight as the plain LSTM or GRU holds it."""
    if name != "bias":
        return np.asarray(_plain(values, _GATES[kind]))
    halves = values.reshape(2, -1)
    return halves if kind == "GRU" else np.asarray(halves[0] + halves[1])


def _stored_layers(checkpoint: Checkpoint) -> Iterator[list[Tensor]]:
    for path, recurrent in checkpoint.tensors.items():
        scope = path.removesuffix("recurrent_kernel")
        layer = [checkpoint.tensors[scope + name] for name in _NAMES if scope + name in checkpoint.tensors]
        if len(layer) == len(_NAMES) and len(recurrent.shape) == 2 and layer[2].shape == (2 * recurrent.shape[1],):
            yield layer


def _plain(kernel: Any, gates: int) -> Any:
    """Each gate's block has the shape (inputs, units), but cuDNN reads its numbers as (units, inputs)."""
    tf, (inputs, width) = tensorflow(), kernel.shape
    blocks = tf.transpose(tf.reshape(kernel, (inputs, gates, -1)), (1, 0, 2))
    return tf.transpose(tf.reshape(blocks, (width, inputs)))


def _process_batch(layer: Any, inputs: Any, initial_state: Any) -> tuple[Any, list[Any]]:
    tf, gates = tensorflow(), layer.kernel.shape[1] // layer.units
    kernel, recurrent = _plain(layer.kernel, gates), _plain(layer.recurrent_kernel, gates)
    input_bias, recurrent_bias = tf.split(layer.bias, 2)

    def step(data: Any, state: Any) -> tuple[Any, list[Any]]:
        from_input = tf.split(data @ kernel + input_bias, gates, axis=1)
        from_state = tf.split(state[0] @ recurrent + recurrent_bias, gates, axis=1)
        if gates == _GATES["LSTM"]:
            i, f, g, o = map(tf.add, from_input, from_state)
            memory = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
            hidden = tf.sigmoid(o) * tf.tanh(memory)
            return hidden, [hidden, memory]
        update, reset = (tf.sigmoid(from_input[gate] + from_state[gate]) for gate in range(2))
        hidden = update * state[0] + (1 - update) * tf.tanh(from_input[2] + reset * from_state[2])
        return hidden, [hidden]

    run = keras_package("tf_keras").backend.rnn
    last, sequence, states = run(step, inputs, list(initial_state), time_major=layer.time_major)
    return sequence if layer.return_sequences else last, list(states)
