"""The layer graph of a Keras config, read without TensorFlow.

Whichever Keras wrote the file, the graph speaks one vocabulary, which is Keras 3's.

Wiring
    Inputs are `Placeholder` nodes and arrays are `Const` nodes. Nested models are flattened: a layer's `scope` names
    the models around it, without the outermost. `origin` is the layer's name, with its scope if another layer has
    that name too. A layer's outputs are numbered as Keras flattens them. A shape of None or a dtype of "" is unknown.

Calls
    `args` and `kwargs` are empty if a layer takes just its inputs in order. Otherwise an `Operand` stands for each
    input. A stock layer has one positional argument, and the rest by name: `value`, `key`, `initial_state`, `mask`.
    `training` is there only where the model pins it. Masks travel with tensors as they do in Keras, and Keras 3 also
    spells them out. An `Identity` with a `mask` attaches the mask that a nested model was called with.

Settings
    `attrs` has every setting of `defaults.py`, with the value that the saving version gave it, and `trainable` and
    `dtype` (a policy's name). Windows, strides and paddings have an entry for each axis. An axis may count from
    either end. Initializers, seeds and hints for speed are left out, and regularizers and constraints are there only
    if set. All else is kept as stored, so that a converter can refuse it. These have no spelling in Keras 3:

    - the activation `legacy_hard_sigmoid`, which is Keras 1's and 2's clip(0.2 x + 0.5, 0, 1);
    - `cudnn_weights`, on an LSTM or GRU whose weights are in the layout of CuDNNLSTM or CuDNNGRU;
    - `time_major`, `rms_scaling`, `virtual_batch_size`, and Keras 1's batch norm `mode`, each only if it is set;
    - `theano_padding`, where `same` was Theano's and may pad other sides than TensorFlow's does;
    - `output_size`, the size that Keras 1 gave a transposed convolution's result;
    - the classes LocallyConnected1D and 2D, RandomHeight, RandomWidth, Highway and MaxoutDense.

    A wrapped layer, a cell, or a layer used as an activation is a `Layer` among the settings. Bidirectional always
    has both `layer` and `backward_layer`. A wrapped model is a `Layer` of kind `Functional` with the setting `graph`.

Weights
    They are the checkpoint's own tensors, as stored: mind `Tensor.layout`. They have Keras 3's names, such as
    `kernel`, `query/kernel`, `forward_layer/bias` and `cells/0/kernel`. Keras 1 stores one for each gate: `W_i`, `U_i`,
    `b_i` and so on. A wrapper has all the weights below it, and each wrapped layer has its share of them again.

Ops
    An op that was used as a layer has the kind `ops.NAME`, for the function `keras.ops.NAME`, and all its arguments
    are in `kwargs` under that function's names. The `key` of `ops.get_item` is a list of what stands between the
    brackets. A TensorFlow function with no exact twin there has the kind `tf.NAME`, and TensorFlow's names for its
    arguments. A TensorFlowOpLayer holds a raw op, and becomes a plain `Node` as in the op graph.

Custom layers
    `is_custom` marks a Lambda, a class that is not Keras' own, and a layer that holds one or has an activation that
    is not Keras' own. The node of a Lambda or a custom class is a `CustomLayer`, and keeps its settings and the names
    of its weights as stored.
"""

from typing import Any

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable
from tf2torch.graph import Graph
from tf2torch.importers.keras.definitions import CustomLayer, define_model
from tf2torch.importers.keras.keras1 import mark_theano_padding
from tf2torch.importers.keras.weights import link_weights
from tf2torch.importers.keras.wiring import InputShapes, build_graph
from tf2torch.readers.keras_metadata import model_record

__all__ = ["CustomLayer", "layer_graph"]


def layer_graph(checkpoint: Checkpoint, input_shapes: InputShapes | None = None) -> Graph | None:
    """None if the source has no config that lists its layers, as with a subclassed model.

    `input_shapes` replace the declared ones, by the inputs' names.
    """
    if checkpoint.source_kind is not SourceKind.SAVED_MODEL:
        return _from_config(checkpoint.architecture or {}, checkpoint, input_shapes or {})
    try:
        return _from_config(model_record(checkpoint.local), checkpoint, input_shapes or {})
    except SourceError:
        return None  # its ops still describe the model


def _from_config(config: dict[str, Any], checkpoint: Checkpoint, input_shapes: InputShapes) -> Graph | None:
    try:
        if not (model := define_model(config)):
            return None
        notes = link_weights(model, checkpoint)
        if config.get("backend") == "theano" or any("w" in tensor.layout for tensor in checkpoint.tensors.values()):
            for layer in model.walk():
                mark_theano_padding(layer.settings)
        graph = build_graph(model, input_shapes)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        raise SourceError(
            f"The model's config in {checkpoint.location} is malformed ({printable(repr(error)[:200])}). "
            "Save the model again."
        ) from error
    graph.notes += notes
    return graph
