"""transformers' architectures, small enough for a test."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_SIZES = {
    16: "head_dim moe_intermediate_size shared_expert_intermediate_size linear_key_head_dim "
    "linear_value_head_dim mamba_d_head mamba_chunk_size",
    32: "hidden_size intermediate_size ffn_dim word_embed_proj_dim",
    2: "num_attention_heads num_key_value_heads num_experts_per_tok linear_num_key_heads "
    "linear_num_value_heads attn_layer_period",
    4: "num_hidden_layers num_experts mamba_n_heads mamba_d_state",
    1: "attn_layer_offset bos_token_id eos_token_id pad_token_id",
    64: "mamba_d_ssm",
    257: "vocab_size",
    0.2: "initializer_range init_std",
}


def small_model(kind):
    defaults = AutoConfig.for_model(kind)
    sizes = {
        name: size
        for size, names in _SIZES.items()
        for name in names.split()
        if hasattr(defaults, name) and not isinstance(getattr(type(defaults), name, 0), property)
    }
    if kind == "lfm2":
        sizes["layer_types"] = ["conv", "full_attention"] * 2
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).eval()
