"""Settings that make each architecture of transformers 4 tiny."""

# Each applies wherever a config has a number by that name.
SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim word_embed_proj_dim encoder_hidden_size pooler_hidden_size",
    40: "intermediate_size d_ff dff hidden_dim d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim",
    4: "num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads decoder_attention_heads",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers",
    8: "d_kv d_head head_dim patch_size",
    24: "embedding_size projection_dim image_text_hidden_size classifier_proj_size",
    64: "max_position_embeddings n_positions max_source_positions max_target_positions",
    99: "vocab_size decoder_vocab_size",
}
COMMON = {name: size for size, names in SIZES.items() for name in names.split()}
COMMON |= {"image_size": 32, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
COMMON |= {"decoder_start_token_id": 2, "forced_eos_token_id": 2}

_CONV_NET = {"hidden_sizes": [8, 16, 16, 24], "depths": [1, 2, 1, 1]}
_SPEECH = {
    "conv_dim": [16, 16],
    "conv_kernel": [5, 3],
    "conv_stride": [3, 2],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_TEXT = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
_VISION = _TEXT | {"image_size": 32, "patch_size": 8}
_TEXT = _TEXT | {"vocab_size": 99}
_BERT, _VIT = _TEXT | {"model_type": "bert"}, _VISION | {"model_type": "vit"}
_DECODER = {"is_decoder": True, "add_cross_attention": True}
_GPT2 = {"model_type": "gpt2", "n_embd": 24, "n_head": 4, "n_layer": 2, "vocab_size": 99, "n_positions": 64}
_BART = {"model_type": "bart", "d_model": 32, "vocab_size": 99, "max_position_embeddings": 64}
_BART |= {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}

OWN = {
    "blip": {"vision_config": {"num_channels": 3}},
    "blip_vision_model": {"num_channels": 3},
    "convnext": _CONV_NET | {"patch_size": 4},
    "convnextv2": _CONV_NET | {"patch_size": 4},
    "cvt": {"embed_dim": [8, 16, 24], "num_heads": [1, 2, 2], "depth": [1, 2, 3], "image_size": 32},
    "data2vec-vision": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "auxiliary_channels": 8},
    "deit": {"encoder_stride": 8},
    "dpr": {"projection_dim": 0},  # TensorFlow cannot build the projection
    "encoder-decoder": {"encoder": _BERT, "decoder": _BERT | _DECODER},
    "esm": {"vocab_size": 99, "pad_token_id": 1, "mask_token_id": 3},
    "flaubert": {"initializer_range": 0.02},
    "funnel": {"block_sizes": [1, 2], "num_decoder_layers": 1},
    "gptj": {"rotary_dim": 4},
    "groupvit": {
        "projection_intermediate_dim": 16,
        "vision_config": {"depths": [1, 1, 1], "num_hidden_layers": 3}
        | {"num_group_tokens": [8, 4, 0], "num_output_groups": [8, 4, 4]},
    },
    "hubert": _SPEECH,
    "idefics": {"vision_config": {"embed_dim": 32}},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "input_size": 32},
    "led": {"attention_window": 4, "max_encoder_position_embeddings": 64, "max_decoder_position_embeddings": 64},
    "longformer": {"attention_window": 4},
    "lxmert": {"l_layers": 1, "x_layers": 2, "r_layers": 1, "visual_feat_dim": 12}
    | {"num_qa_labels": 5, "num_object_labels": 6, "num_attr_labels": 7},
    "mistral": {"num_key_value_heads": 2},
    "mobilebert": {"intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    "mobilevit": {"hidden_sizes": [8, 16, 24], "neck_hidden_sizes": [4, 8, 8, 16, 16, 24, 32], "patch_size": 2}
    | {"image_size": 64, "aspp_out_channels": 8},
    "rag": {"question_encoder": _TEXT | {"model_type": "dpr"}, "generator": _BART, "n_docs": 1},
    "regnet": _CONV_NET | {"groups_width": 4, "embedding_size": 8},
    "rembert": {"input_embedding_size": 16, "output_embedding_size": 24},
    "resnet": _CONV_NET,
    "sam": {
        "vision_config": {"output_channels": 16, "num_pos_feats": 8, "window_size": 2, "mlp_dim": 40}
        | {"global_attn_indexes": [1]},
        "prompt_encoder_config": {"hidden_size": 16},
        "mask_decoder_config": {"hidden_size": 16, "mlp_dim": 40, "iou_head_hidden_dim": 12},
    },
    "sam_vision_model": {"output_channels": 16, "window_size": 2, "mlp_dim": 40, "global_attn_indexes": [1]},
    "segformer": _CONV_NET | {"num_attention_heads": [1, 2, 2, 4], "decoder_hidden_size": 16, "image_size": 64},
    "speech_to_text": {"conv_channels": 16, "input_feat_per_channel": 12},
    "swiftformer": {"depths": [1, 2, 1, 1], "embed_dims": [8, 16, 16, 24], "image_size": 64},
    "swin": {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4, "patch_size": 2}
    | {"encoder_stride": 4},
    "vision-encoder-decoder": {"encoder": _VIT, "decoder": _GPT2 | _DECODER},
    "vision-text-dual-encoder": {"vision_config": _VIT, "text_config": _BERT, "projection_dim": 24},
    "vit_mae": {"decoder_hidden_size": 16, "decoder_intermediate_size": 24}
    | {"decoder_num_attention_heads": 2, "decoder_num_hidden_layers": 1},
    "wav2vec2": _SPEECH,
    "xlm": {"initializer_range": 0.02},
    "whisper": {"num_mel_bins": 12, "max_source_positions": 10, "begin_suppress_tokens": [2]},
}

# Settings of published checkpoints that change which weights there are, or how they are used.
_UNTIED = {"tie_word_embeddings": False}
_STABLE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
_DEBERTA = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_biased_input": False}
VARIANTS = {
    "BartForConditionalGeneration+scaled": {"scale_embedding": True},
    "BertLMHeadModel+decoder": {"is_decoder": True},
    "BertForMaskedLM+untied": _UNTIED,
    "BertModel+relative": {"position_embedding_type": "relative_key"},
    "BertModel+gelu_new": {"hidden_act": "gelu_new"},
    "ConvBertModel+groups": {"num_groups": 2},
    "Data2VecVisionModel+relative": {"use_relative_position_bias": True},
    "Data2VecVisionModel+shared": {"use_shared_relative_position_bias": True},
    "DebertaModel+relative": _DEBERTA,
    "DebertaV2Model+v3": _DEBERTA | {"position_buckets": 8, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    "DebertaV2Model+conv": _DEBERTA | {"conv_kernel_size": 3, "conv_act": "gelu"},
    "DistilBertModel+sinusoidal": {"sinusoidal_pos_embds": True},
    "EsmForMaskedLM+rotary": {"position_embedding_type": "rotary", "token_dropout": True},
    "EsmForMaskedLM+untied": _UNTIED,
    "GPT2LMHeadModel+untied": _UNTIED,
    "GPT2LMHeadModel+by_layer": {"scale_attn_by_inverse_layer_idx": True},
    "HubertForCTC+stable": _STABLE,
    "MarianMTModel+scaled": {"scale_embedding": True, "activation_function": "swish"},
    "MT5ForConditionalGeneration+tied": {"tie_word_embeddings": True},
    "OPTForCausalLM+350m": {"word_embed_proj_dim": 16, "do_layer_norm_before": False},
    "RegNetModel+x": {"layer_type": "x"},
    "ResNetModel+basic": {"layer_type": "basic"},
    "T5ForConditionalGeneration+v1.1": _UNTIED | {"feed_forward_proj": "gated-gelu"},
    "Wav2Vec2ForCTC+stable": _STABLE,
    "XLMWithLMHeadModel+languages": {"n_langs": 3},
}


def tiny_config(kind, settings=None):
    """`kind` is a config class."""
    own = OWN.get(kind.model_type, {}) | (settings or {})
    if kind.has_no_defaults_at_init or kind.model_type == "vision-text-dual-encoder":
        return kind(**{name: dict(value) if isinstance(value, dict) else value for name, value in own.items()})
    return kind(**_shrunk(kind().to_dict(), own))


def _shrunk(defaults, own):
    settings = {name: size for name, size in COMMON.items() if type(defaults.get(name)) is int} | own
    for name, inner in defaults.items():
        if name.endswith("_config") and isinstance(inner, dict):
            settings[name] = _shrunk(inner, own.get(name, {}))
    return settings
