# yaml-language-server: $schema=../docs/mapping.schema.json
version: 1
description: KerasHub's Gemma 1 backbone to transformers' GemmaForCausalLM
target: |
  GemmaForCausalLM, with intermediate_size = intermediate_dim / 2, rms_norm_eps = layer_norm_epsilon and
  hidden_act = "gelu_pytorch_tanh".

# By the stored keys, since older files hold no names of layers.
rules:
  - {from: "layers/gemma_decoder_block{i:suffix}", to: "model.layers.{i}", block: decoder}
  - {from: layers/reversible_embedding/vars/0, to: model.embed_tokens.weight}
  - {from: layers/rms_normalization/vars/0, to: model.norm.weight}

blocks:
  decoder:
    - {from: pre_attention_norm/vars/0, to: input_layernorm.weight}
    - from: "attention/{part:projections}_dense/vars/0"
      to: "self_attn.{projections[part]}.weight"
      ops: [{rearrange: "heads d k -> (heads k) d"}]
    - {from: attention/output_dense/vars/0, to: self_attn.o_proj.weight, ops: [{rearrange: "heads k d -> d (heads k)"}]}
    - {from: pre_ffw_norm/vars/0, to: post_attention_layernorm.weight}
    - {from: "{part:mlp}/vars/0", to: "mlp.{mlp[part]}.weight", ops: [{rearrange: "i o -> o i"}]}

tables:
  projections: {query: q_proj, key: k_proj, value: v_proj}
  mlp: {gating_ffw: gate_proj, gating_ffw_2: up_proj, ffw_linear: down_proj}
