"""Where an architecture's two implementations depart from the conventions, or from each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Exceptions:
    """Patterns are regular expressions over the key that the conventions give."""

    renames: Mapping[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()  # weights that TensorFlow stores and never reads
    built_in: Mapping[str, object] = field(default_factory=dict)  # settings that only torch obeys, as TensorFlow acts
    # How torch computes something else from the same weights, for a config and the class's name.
    differs: Callable[[Any, str], str | None] = lambda config, name: None


def _when(condition: Callable[[Any, str], object], difference: str) -> Callable[[Any, str], str | None]:
    return lambda config, name: difference if condition(config, name) else None


def _unless(setting: str, value: object, difference: str) -> Callable[[Any, str], str | None]:
    return _when(
        lambda config, name: getattr(config, setting, value) != value, f"{difference}, unless {setting} is {value}"
    )


_SPEECH_EPSILON = _unless("layer_norm_eps", 1e-5, "the norms after the convolutions have different epsilons")
_QKV_BIAS = Exceptions(built_in={"qkv_bias": True})

EXCEPTIONS = {
    "albert": Exceptions(unused=(r"^predictions\.bias$",)),
    "ctrl": Exceptions(differs=_unless("layer_norm_epsilon", 1e-6, "the norms in the blocks have different epsilons")),
    "data2vec-vision": Exceptions(
        renames={
            r"psp_modules\.(\d+)\.1\.": r"psp_modules.blocks.\1.conv.",
            r"^decode_head\.bottleneck\.": "decode_head.psp_bottleneck.",
            r"(_head\..*)\.conv\.(weight|bias)$": r"\1.convolution.\2",
            r"(_head\..*)\.bn\.": r"\1.normalization.",
        },
        differs=_when(
            lambda config, name: name.endswith("Segmentation"),
            "TensorFlow feeds each level of the pooling pyramid with the one before, and torch all with the same input",
        ),
    ),
    "deberta": Exceptions(built_in={"legacy": True}),
    "deberta-v2": Exceptions(
        renames={
            r"\.pos_proj\.": ".pos_key_proj.",
            r"\.pos_q_proj\.": ".pos_query_proj.",
            r"encoder\.conv\.(conv\.)?(weight|bias)$": r"encoder.conv.conv.\2",
        },
        built_in={"legacy": True},
    ),
    "deit": Exceptions(
        built_in={"qkv_bias": True},
        differs=_when(
            lambda config, name: name == "DeiTForMaskedImageModeling",
            "TensorFlow decodes the tokens from the second to the last but one, and torch those from the third on",
        ),
    ),
    "flaubert": Exceptions(differs=_when(lambda config, name: config.pre_norm, "torch cannot run it with pre_norm")),
    "gpt2": Exceptions(built_in={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}),
    "hubert": Exceptions(
        built_in={"feat_proj_layer_norm": True, "conv_pos_batch_norm": False}, differs=_SPEECH_EPSILON
    ),
    "longformer": Exceptions(
        differs=_when(
            lambda config, name: name.endswith("MultipleChoice"),
            "without a global_attention_mask, torch gives each choice global attention and TensorFlow gives none",
        )
    ),
    "lxmert": Exceptions(differs=_unless("layer_norm_eps", 1e-12, "the norms have different epsilons")),
    "marian": Exceptions(built_in={"share_encoder_decoder_embeddings": True}),
    "mistral": Exceptions(built_in={"sliding_window": None}),
    "mt5": Exceptions(
        differs=_when(
            lambda config, name: config.tie_word_embeddings and name.endswith("Generation"),
            "with tied embeddings TensorFlow scales the decoder's output, and torch does not",
        )
    ),
    "openai-gpt": Exceptions(
        built_in={"afn": "gelu"},
        differs=lambda config, name: (
            "TensorFlow has the exact GELU and torch the tanh form, a difference of about 1e-3"
        ),
    ),
    "opt": Exceptions(built_in={"enable_bias": True, "layer_norm_elementwise_affine": True}),
    "rag": Exceptions(renames={r"^final_logits_bias$": "generator.final_logits_bias"}),
    "resnet": Exceptions(
        built_in={"downsample_in_bottleneck": False},
        differs=_unless("hidden_act", "relu", "TensorFlow's zero padding changes the first pooling"),
    ),
    "tapas": Exceptions(renames={r"^(column_)?output\.": ""}),
    "vit": _QKV_BIAS,
    "vit_mae": _QKV_BIAS,
    "wav2vec2": Exceptions(built_in={"add_adapter": False}, differs=_SPEECH_EPSILON),
}


def exceptions_in(model: Any) -> Iterator[tuple[Any, Exceptions]]:
    """The model and each model within it, such as an encoder, with the exceptions of its architecture."""
    for part in parts_of(model).values():
        if found := EXCEPTIONS.get(part.config.model_type):
            yield part, found


def parts_of(model: Any) -> dict[str, Any]:
    """By the prefix of their keys."""
    parts = ((name, module) for name, module in model.named_modules() if hasattr(module, "base_model_prefix"))
    return {f"{name}." if name else "": part for name, part in parts}


def differences(model: Any) -> list[str]:
    """Why no weights can make this model give TensorFlow's outputs."""
    found = [exceptions.differs(part.config, type(part).__name__) for part, exceptions in exceptions_in(model)]
    for part, exceptions in exceptions_in(model):
        found += [
            f"TensorFlow acts as if {name} were {value}"
            for name, value in exceptions.built_in.items()
            if getattr(part.config, name, value) != value
        ]
    return list(dict.fromkeys(filter(None, found)))


def as_tensorflow_acts(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config, and those within it, with the settings that TensorFlow ignores set to what it does."""
    settings = {name: as_tensorflow_acts(value) if isinstance(value, dict) else value for name, value in config.items()}
    found = EXCEPTIONS.get(str(config.get("model_type")))
    return settings | dict(found.built_in if found else {})
