"""Keras' stock layers with their settings, under Keras 3's names and with its defaults."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

_T = TypeVar("_T")
REQUIRED: Any = object()  # Keras always stores it, so a class of that name without it is somebody's own


def _required(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, REQUIRED)


_FORMAT = {"data_format": "channels_last"}
_AFFINE = {"activation": "linear", "use_bias": True}
_WINDOW = {"kernel_size": REQUIRED, "strides": 1, "padding": "valid", "dilation_rate": 1, **_FORMAT, **_AFFINE}
_CONV = {"filters": REQUIRED, **_WINDOW}
_NORM = {"axis": -1, "epsilon": 1e-3, "center": True, "scale": True}
_CELL = {"activation": "tanh", "use_bias": True, "dropout": 0.0, "recurrent_dropout": 0.0}
_SIMPLE = {"units": REQUIRED, **_CELL}
_LSTM = {**_SIMPLE, "recurrent_activation": "sigmoid"}
_GRU = {**_LSTM, "reset_after": True}
_LOOP = dict.fromkeys(("return_sequences", "return_state", "go_backwards", "stateful", "zero_output_for_mask"), False)
_HEADS = {"dropout": 0.0, "use_bias": True, "sliding_window": None, "use_gate": False}
_ENCODING = {"output_mode": "int", "sparse": False}
_VOCABULARY = {
    **dict.fromkeys(("max_tokens", "vocabulary", "vocabulary_size", "idf_weights")),
    "pad_to_max_tokens": False,
    **_ENCODING,
}
_LOOKUP = {**_VOCABULARY, "num_oov_indices": 1, "mask_token": None, "invert": False, "oov_method": "floormod"}
_SIZE = {**_required("height", "width"), **_FORMAT}

# They give back their input outside training, and their settings are kept as stored.
AUGMENTATIONS = (
    "Random(Brightness|ColorDegeneration|ColorJitter|Contrast|ElasticTransform|Erasing|Flip|GaussianBlur|Grayscale"
    "|Height|Hue|Invert|Perspective|Posterization|Rotation|Saturation|Sharpness|Shear|Translation|Width|Zoom)"
    "|AugMix|CutMix|MixUp|Mosaic|RandAugment"
)
COLOR_OPERATIONS = "AutoContrast|ContrastLimitedAdaptiveHistogramEqualization|Equalization|Solarization"
DROPS_MASKS = (3, 16)  # from this version on, recurrent layers and TimeDistributed do not pass their mask on
# Keras Applications define these, in the modules of the same names as the models.
APPLICATION_LAYERS = {
    "LayerScale": "convnext",
    "StochasticDepth": "convnext",
    "CustomScaleLayer": "inception_resnet_v2",
}
MERGES = "Add|Subtract|Multiply|Average|Maximum|Minimum"

_SETTINGS: dict[str, dict[str, Any]] = {
    "InputLayer": {"batch_shape": None, "sparse": False, "ragged": False, "optional": False},
    "Dense": {"units": REQUIRED, **_AFFINE},
    "TernaryDense": {"units": REQUIRED, "threshold": None, **_AFFINE},
    "EinsumDense": {**_required("equation", "output_shape"), "activation": "linear", "bias_axes": None},
    "Highway": _AFFINE,
    "MaxoutDense": {**_required("units", "nb_feature"), "use_bias": True},
    "Embedding": {**_required("input_dim", "output_dim"), "mask_zero": False},
    "ReversibleEmbedding": {
        **_required("input_dim", "output_dim"), "mask_zero": False, "tie_weights": True, "reverse_dtype": None,
        "logit_soft_cap": None,
    },
    "Conv[123]D": {**_CONV, "groups": 1},
    "Conv[123]DTranspose": {**_CONV, "output_padding": None},
    "DepthwiseConv[12]D": {**_WINDOW, "depth_multiplier": 1},
    "SeparableConv[12]D": {**_CONV, "depth_multiplier": 1},
    "LocallyConnected[12]D": {**_CONV, "implementation": 1},
    "(Max|Average)Pooling[123]D": {"pool_size": 2, "strides": None, "padding": "valid", **_FORMAT},
    "Global(Max|Average)Pooling[123]D": {"keepdims": False, **_FORMAT},
    "Adaptive(Max|Average)Pooling[123]D": {"output_size": REQUIRED, **_FORMAT},
    "BatchNormalization": {**_NORM, "momentum": 0.99, "renorm": False, "synchronized": False},
    "LayerNormalization": {**_NORM, "center": REQUIRED},
    "GroupNormalization": {**_NORM, "groups": REQUIRED},
    "RMSNormalization": {"axis": -1, "epsilon": 1e-6},
    "UnitNormalization": {"axis": REQUIRED},
    "Normalization": {"axis": REQUIRED, "mean": None, "variance": None, "invert": False},
    "SpectralNormalization": {"layer": REQUIRED, "power_iterations": 1},
    "SimpleRNN": {**_SIMPLE, **_LOOP},
    "LSTM": {**_LSTM, **_LOOP},
    "GRU": {**_GRU, **_LOOP},
    "ConvLSTM[123]D": {**_CONV, **_CELL, "recurrent_activation": "sigmoid", **_LOOP},
    "SimpleRNNCell": _SIMPLE,
    "LSTMCell": _LSTM,
    "GRUCell": _GRU,
    "StackedRNNCells": _required("cells"),
    "RNN": {"cell": REQUIRED, **_LOOP},
    "Bidirectional": {"layer": REQUIRED, "backward_layer": None, "merge_mode": "concat"},
    "TimeDistributed": _required("layer"),
    "Pipeline": _required("layers"),
    "Attention": {"use_scale": REQUIRED, "score_mode": "dot", "dropout": 0.0},
    "AdditiveAttention": {"use_scale": REQUIRED, "dropout": 0.0},
    "MultiHeadAttention": {
        **_required("num_heads", "key_dim"), "value_dim": None, "output_shape": None, "attention_axes": None, **_HEADS,
    },
    "GroupQueryAttention": {**_required("head_dim", "num_query_heads", "num_key_value_heads"), **_HEADS},
    "Activation": _required("activation"),
    "ReLU": {"max_value": None, "negative_slope": 0.0, "threshold": 0.0},
    "LeakyReLU": {"negative_slope": 0.3},
    "PReLU": {"shared_axes": None},
    "ELU": {"alpha": 1.0},
    "Softmax": {"axis": -1},
    "Dropout|AlphaDropout|SpatialDropout1D": {"rate": REQUIRED, "noise_shape": None},
    "GaussianDropout": _required("rate"),
    "SpatialDropout[23]D": {"rate": REQUIRED, "noise_shape": None, **_FORMAT},
    "GaussianNoise": _required("stddev"),
    "ActivityRegularization": {"l1": 0.0, "l2": 0.0},
    "Masking": {"mask_value": 0.0},
    f"Identity|{MERGES}|{AUGMENTATIONS}|{COLOR_OPERATIONS}|MaxNumBoundingBoxes": {},
    "Concatenate": {"axis": -1},
    "Dot": {"axes": REQUIRED, "normalize": False},
    "Flatten": _FORMAT,
    "Reshape": _required("target_shape"),
    "Permute": _required("dims"),
    "RepeatVector": _required("n"),
    "ZeroPadding[123]D": {"padding": REQUIRED, **_FORMAT},
    "Cropping[123]D": {"cropping": REQUIRED, **_FORMAT},
    "UpSampling[13]D": {"size": 2, **_FORMAT},
    "UpSampling2D": {"size": 2, "interpolation": "nearest", **_FORMAT},
    "Rescaling": {"scale": REQUIRED, "offset": 0.0},
    "Resizing": {
        **_SIZE, "interpolation": "bilinear", "crop_to_aspect_ratio": False, "pad_to_aspect_ratio": False,
        "fill_mode": "constant", "fill_value": 0.0, "antialias": False,
    },
    "CenterCrop|RandomCrop": _SIZE,
    "CategoryEncoding": {"num_tokens": None, **_ENCODING, "output_mode": "multi_hot"},
    "Discretization": {"bin_boundaries": None, "num_bins": None, "epsilon": 0.01, **_ENCODING},
    "Hashing": {"num_bins": REQUIRED, "mask_value": None, "salt": None, **_ENCODING},
    "HashedCrossing": {"num_bins": REQUIRED, **_ENCODING},
    "IntegerLookup": {**_LOOKUP, "oov_token": -1, "vocabulary_dtype": "int64"},
    "StringLookup": {**_LOOKUP, "oov_token": "[UNK]", "encoding": "utf-8"},
    "TextVectorization": {
        **_VOCABULARY, "standardize": "lower_and_strip_punctuation", "split": "whitespace", "ngrams": None,
        "output_sequence_length": None, "ragged": False, "encoding": "utf-8",
    },
    "LayerScale": _required("init_values", "projection_dim"),
    "StochasticDepth": _required("drop_path_rate"),
    "CustomScaleLayer": _required("scale"),
    "MelSpectrogram": {
        "fft_length": REQUIRED, "sequence_stride": 512, "sequence_length": None, "window": "hann",
        "sampling_rate": 16000, "num_mel_bins": 128, "min_freq": 20.0, "max_freq": None, "power_to_db": True,
        "top_db": 80.0, "mag_exp": 2.0, "min_power": 1e-10, "ref_power": 1.0,
    },
    "STFTSpectrogram": {
        **_required("frame_length", "frame_step", "fft_length"), "mode": "log", "window": "hann", "periodic": False,
        "scaling": "density", "padding": "valid", "expand_dims": False, **_FORMAT,
    },
}  # fmt: skip


@cache
def defaults_of(kind: str) -> dict[str, Any] | None:
    """None for a class that is not among Keras' own."""
    return next((settings for pattern, settings in _SETTINGS.items() if re.fullmatch(pattern, kind)), None)


def look_up(table: Mapping[str, _T], kind: str) -> _T:
    """The first entry whose key, a regular expression, fits this kind."""
    for pattern, entry in table.items():
        if re.fullmatch(pattern, kind):
            return entry
    raise KeyError(kind)


def spatial_rank(kind: str) -> int:
    """2 for Conv2D, and 0 for a class whose name gives none."""
    found = re.search(r"([123])D(Transpose)?$", kind)
    return int(found[1]) if found else 0
