"""Tiny random targets of each supported family, with the traits that make that family awkward."""

import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

SHAPE = {
    "vocab_size": 64,  # the tokenizer has 48 tokens
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "eos_token_id": [46, 43],
    "bos_token_id": None,
    "pad_token_id": None,
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 3, "sliding_window": 6}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {**LLAMA3, "rope_theta": 500.0, "original_max_position_embeddings": 32},
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        }
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 6},
    "gemma2": {
        **ALTERNATING,
        "final_logit_softcapping": 3.0,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 8,
    },
    "gemma3_text": {**ALTERNATING, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "gemma4_text": {
        **ALTERNATING,
        "final_logit_softcapping": 3.0,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 0,
    },
}


def save_family(folder, model_type, spread=0.2, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**SHAPE, **FAMILIES.get(model_type, {}), **changes})
    tiny.randomise(AutoModelForCausalLM.from_config(config), spread=spread).save_pretrained(
        folder, max_shard_size="60KB"
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tiny.TARGET / name, folder)
    return folder
