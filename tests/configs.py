"""The sizes of some published models, as their configs give them."""

import json

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
LLAMA["rope_scaling"] = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def dense(family, layers, hidden, width, heads, **more):
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
    }
    return {**family, **sizes, **more}


CONFIGS = {
    "qwen3-1.7b": dense(QWEN3, 28, 2048, 6144, 16, tie_word_embeddings=True),
    "qwen3-8b": dense(QWEN3, 36, 4096, 12_288, 32),
    "qwen3-32b": dense(QWEN3, 64, 5120, 25_600, 64),
    "llama-70b-fp8": dense(LLAMA, 80, 8192, 28_672, 64, quantization_config={"quant_method": "fp8"}),
    "llama-405b": dense(LLAMA, 126, 16_384, 53_248, 128),
    "qwen3.5-27b": {
        **dense({"model_type": "qwen3_5_text", "vocab_size": 248_320}, 64, 5120, 17_408, 24, head_dim=256),
        **{"num_key_value_heads": 4, "full_attention_interval": 4, "linear_num_value_heads": 48},
    },
    "qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        **{"vocab_size": 248_320, "num_hidden_layers": 40, "hidden_size": 2048, "full_attention_interval": 4},
        **{"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "num_experts": 256},
        **{"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    },
}


def save_config(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder
