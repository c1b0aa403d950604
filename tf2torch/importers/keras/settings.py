"""Translate a stock layer's class and settings from the Keras that saved them to Keras 3."""

import re
from typing import Any

from tf2torch.importers.keras.defaults import REQUIRED, defaults_of, spatial_rank
from tf2torch.importers.keras.keras1 import Settings, from_keras1, from_merge
from tf2torch.importers.keras.values import as_list

Version = tuple[int, int]
ACTIVATION_SETTINGS = ("activation", "recurrent_activation")
_ACTIVATIONS = frozenset({
    "celu", "elu", "exponential", "gelu", "glu", "hard_shrink", "hard_sigmoid", "hard_silu", "hard_tanh", "leaky_relu",
    "linear", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "soft_shrink",
    "softmax", "softplus", "softsign", "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus", "tanh",
    "tanh_shrink",
})  # fmt: skip
# Before Keras 3, any other name is that of the user's own function. Some of these came from `tf.nn`.
_KERAS2_ACTIVATIONS = frozenset({
    "elu", "exponential", "gelu", "hard_sigmoid", "leaky_relu", "linear", "log_softmax", "mish", "relu", "relu6",
    "selu", "sigmoid", "silu", "softmax", "softplus", "softsign", "tanh",
})  # fmt: skip
_SYNONYMS = {"swish": "silu", "hard_swish": "hard_silu", "softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}
_CLASSES = {
    "TFDConcat": "Concatenate", "TFDIdentity": "Identity",  # FeatureSpace's
    "GroupedQueryAttention": "GroupQueryAttention", "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization", "SyncBatchNormalization": "BatchNormalization",
    "CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU", "UnifiedLSTM": "LSTM", "UnifiedGRU": "GRU", "ThresholdedReLU": "ReLU",
}  # fmt: skip
# In a file from before these versions, the class can only be somebody's own.
_SINCE = {
    "LayerNormalization": (2, 2), "Attention": (2, 2), "MultiHeadAttention": (2, 4), "UnitNormalization": (2, 9),
    "GroupNormalization": (2, 11), "Identity": (2, 12), "SpectralNormalization": (2, 13), "RMSNormalization": (3, 0),
    "GroupQueryAttention": (3, 0), "MelSpectrogram": (3, 0), "Pipeline": (3, 0), "Normalization": (2, 2),
}  # fmt: skip
_UNTIL_KERAS2 = ("Highway", "MaxoutDense")
_NO_EFFECT = re.compile(
    r".*_initializer|name|seed|unit_forget_bias|unroll|consume_less|use_cudnn|flash_attention|fused|autocast"
    r"|batch_input_shape|input_shape|input_length|(query|key|value)_shape|has_input_vocabulary"
)
_ONLY_IF_SET = re.compile(
    r".*_(regularizer|constraint)|lora_rank|lora_alpha|quantization_config|time_major|rms_scaling|mode"
    r"|virtual_batch_size|adjustment|renorm_clipping|num_constants|salt|softmax_robust_masking"
)


def translate(kind: str, stored: Settings, version: Version) -> tuple[str, Settings] | None:
    """None unless this is one of Keras' own layers."""
    settings = dict(stored)
    if kind == "Merge" and "mode" in stored:
        kind, settings = from_merge(settings)
    elif version < (2, 0):
        kind, settings = from_keras1(kind, settings)
    kind = _rename(kind, settings, version)
    defaults = defaults_of(kind)
    if defaults is None or version < _SINCE.get(kind, (0, 0)) or (kind in _UNTIL_KERAS2 and version >= (2, 2)):
        return None
    result = {**defaults, **_older_defaults(defaults, version)}
    for key, value in settings.items():
        if key in defaults:
            if value is not None or not isinstance(defaults[key], int | float):  # TF.js stores None for a default
                result[key] = value
        elif not _is_idle(key, value):
            result[key] = value
    if any(value is REQUIRED for value in result.values()):
        return None
    _spell_out(kind, result)
    return kind, result | common_settings(stored)


def common_settings(stored: Settings) -> Settings:
    policy = stored.get("dtype") or stored.get("input_dtype") or "float32"
    if isinstance(policy, dict):
        described = policy.get("config") or {}
        policy = described.get("name") or f"{described.get('mode')}_from_{described.get('source_name')}"
    return {"trainable": stored.get("trainable") is not False, "dtype": str(policy)}


def activation_name(stored: Any, version: Version) -> tuple[str, bool]:
    """The name of an activation function, and whether it is Keras' own."""
    is_own = True
    if isinstance(stored, dict):
        is_own = str(stored.get("module")).partition(".")[0] in ("keras", "tf_keras", "tensorflow")
        stored = stored["config"] if isinstance(stored.get("config"), str) else "<lambda>"
    name = _SYNONYMS.get(stored, stored) or "linear"
    if not is_own or name not in (_ACTIVATIONS if version >= (3, 0) else _KERAS2_ACTIVATIONS):
        return str(stored), False
    return "legacy_hard_sigmoid" if name == "hard_sigmoid" and version < (3, 0) else name, True


def _rename(kind: str, settings: Settings, version: Version) -> str:
    """Changes the settings to go with the new name."""
    if kind.startswith("CuDNN"):
        settings.update(cudnn_weights=True, recurrent_activation="sigmoid")
    if kind == "CuDNNGRU":
        settings["reset_after"] = True
    elif kind == "SyncBatchNormalization":
        settings["synchronized"] = True
    elif kind == "ThresholdedReLU":
        settings["threshold"] = settings.pop("theta", 1.0)
    elif kind == "LeakyReLU" and "alpha" in settings:
        settings["negative_slope"] = settings.pop("alpha")
    elif kind == "InputLayer" and "batch_input_shape" in settings:
        settings["batch_shape"] = settings["batch_input_shape"]
    elif kind == "CategoryEncoding" and "max_tokens" in settings:
        settings["num_tokens"] = settings.pop("max_tokens")
    elif kind.endswith("Attention") and "causal" in settings:
        del settings["causal"]  # it becomes the call's `use_causal_mask`
    if version < (3, 0) and settings.get("output_mode") in ("binary", "tf-idf"):
        settings["output_mode"] = {"binary": "multi_hot", "tf-idf": "tf_idf"}[settings["output_mode"]]
    if "Conv" in kind and settings.get("groups") == 1:  # some versions store it for classes that have no groups
        del settings["groups"]
    if not settings.get("renorm"):
        settings.pop("renorm_momentum", None)
    return _CLASSES.get(kind, kind)


def _older_defaults(defaults: Settings, version: Version) -> Settings:
    """A file that leaves these out was written before they changed."""
    older = {"reset_after": False, "recurrent_activation": "hard_sigmoid"} if version < (3, 0) else {}
    return {key: value for key, value in older.items() if key in defaults}


def _is_idle(key: str, value: Any) -> bool:
    """Whether a setting that Keras 3's class lacks leaves the results as they are."""
    if key in ("implementation", "input_dim") or _NO_EFFECT.fullmatch(key):
        return True
    return not value and bool(_ONLY_IF_SET.fullmatch(key))


def _spell_out(kind: str, settings: Settings) -> None:
    """Give one form to settings that can be written in several."""
    if rank := spatial_rank(kind):
        if "pool_size" in settings and settings["strides"] is None:
            settings["strides"] = settings["pool_size"]
        for key in ("kernel_size", "strides", "dilation_rate", "pool_size", "size", "output_padding", "output_size"):
            if settings.get(key) is not None:
                settings[key] = as_list(settings[key], rank)
        if kind.startswith(("ZeroPadding", "Cropping")):
            key = "cropping" if "cropping" in settings else "padding"
            sides = as_list(settings[key], rank)
            if rank == 1 and len(sides) == 2:
                sides = [sides]
            settings[key] = [as_list(pair, 2) for pair in sides]
    if "data_format" in settings:
        settings["data_format"] = settings["data_format"] or "channels_last"
    if kind == "BatchNormalization" and len(axes := as_list(settings["axis"])) == 1:
        settings["axis"] = axes[0]
    elif kind in ("LayerNormalization", "RMSNormalization", "UnitNormalization", "Normalization"):
        settings["axis"] = [] if settings["axis"] is None else as_list(settings["axis"])
    elif kind == "STFTSpectrogram":
        settings["frame_step"] = settings["frame_step"] or settings["frame_length"] // 2 or 1
        settings["fft_length"] = settings["fft_length"] or 1 << (settings["frame_length"] - 1).bit_length()
    elif kind == "Dot":
        settings["axes"] = as_list(settings["axes"], 2)
    elif kind == "MultiHeadAttention":
        settings["value_dim"] = settings["value_dim"] or settings["key_dim"]
    for key in ("output_shape", "attention_axes", "shared_axes"):
        if settings.get(key) is not None:
            settings[key] = as_list(settings[key])
