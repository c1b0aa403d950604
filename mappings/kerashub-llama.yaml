# yaml-language-server: $schema=../docs/mapping.schema.json
version: 1
description: KerasHub's Llama backbone to transformers' LlamaForCausalLM
target: |
  LlamaForCausalLM, with intermediate_size = intermediate_dim, rms_norm_eps = layer_norm_epsilon,
  rope_theta = rope_max_wavelength, and the same scaling of the rotary embedding.

# By the stored keys, since older files hold no names of layers.
rules:
  - {from: "layers/llama_transformer_decoder{i:suffix}", to: "model.layers.{i}", block: decoder}
  - {from: layers/reversible_embedding/vars/0, to: model.embed_tokens.weight}
  - {from: layers/reversible_embedding/vars/1, to: lm_head.weight, ops: [{rearrange: "d v -> v d"}], optional: true}
  - {from: layers/llama_layer_norm/vars/0, to: model.norm.weight}

blocks:
  decoder:
    - {from: _self_attention_layernorm/vars/0, to: input_layernorm.weight}
    - from: "_self_attention_layer/_{part:projections}_dense/vars/0"
      to: "self_attn.{projections[part]}.weight"
      ops: [{rearrange: "d heads k -> (heads k) d"}]
    - from: _self_attention_layer/_output_dense/vars/0
      to: self_attn.o_proj.weight
      ops: [{rearrange: "heads k d -> d (heads k)"}]
    - {from: _feedforward_layernorm/vars/0, to: post_attention_layernorm.weight}
    - {from: "_feedforward_{part:mlp}_dense/vars/0", to: "mlp.{mlp[part]}.weight", ops: [{rearrange: "i o -> o i"}]}

tables:
  projections: {query: q_proj, key: k_proj, value: v_proj}
  mlp: {gate: gate_proj, intermediate: up_proj, output: down_proj}
