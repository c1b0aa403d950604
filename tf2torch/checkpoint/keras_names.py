"""The names that Keras makes up for layers, as opposed to those that a person chose."""

import re

WEIGHTED_LAYER = "layer_with_weights-"  # an object graph numbers a model's layers twice: all of them, and these
COUNTER = re.compile(r"_[0-9]{1,9}$")  # Keras adds it to a default name from the second layer of a class on

_LAYER_NUMBER = re.compile(rf"(layer-|{WEIGHTED_LAYER})\d+")
_DEFAULT_NAME = re.compile(r"\w*conv\dd\w*|dense|\w+_normalization")
_GENERIC_NAME = re.compile(
    r"((separable|depthwise)?conv(\dd)?(transpose)?|dense|fc|linear|bn|(batch|layer)?norm(alization)?"
    r"|layer(withweights)?|lstm|gru|embedding|cell|variable|[a-z]?)\d*"
)


def is_layer_number(name: str) -> bool:
    """Whether this is `layer-3` or `layer_with_weights-3`, which gives only a layer's position in its model."""
    return _LAYER_NUMBER.fullmatch(name) is not None


def default_kind(name: str) -> str:
    """`dense` for `dense_3`. It is empty unless the name looks like that of an unnamed conv, dense or norm layer."""
    kind = COUNTER.sub("", name)
    return kind if _DEFAULT_NAME.fullmatch(kind) else ""


def is_generic_name(letters: str) -> bool:
    """Whether a name, in lower case and without punctuation, says only a layer's kind and number in any framework."""
    return _GENERIC_NAME.fullmatch(letters) is not None
