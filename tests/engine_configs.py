"""Configs with each kind of cache, at about the sizes of published models."""

import json

from tests.configs import CONFIGS, LLAMA, QWEN3, dense

HYBRID = {
    **dense({"model_type": "qwen3_5_text"}, 64, 5120, 17_408, 24, num_key_value_heads=4, head_dim=256),
    **{"vocab_size": 248_320, "max_position_embeddings": 262_144, "full_attention_interval": 4},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128},
    **{"linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
}
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 5120}
KINDS = {
    "dense": dense(LLAMA, 32, 4096, 14_336, 32, architectures=["LlamaForCausalLM"]),
    "small": {**CONFIGS["qwen3-1.7b"], "architectures": ["Qwen3ForCausalLM"]},
    "hybrid-with-tower": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": HYBRID,
        "vision_config": TOWER,
    },
    "sliding": {
        **dense({"model_type": "gpt_oss"}, 24, 2880, 2880, 64, num_key_value_heads=8, head_dim=64),
        **{"architectures": ["GptOssForCausalLM"], "vocab_size": 201_088, "max_position_embeddings": 131_072},
        **{"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128},
        "layer_types": ["sliding_attention", "full_attention"] * 12,
    },
    "latent": {
        **dense({"model_type": "deepseek_v3"}, 27, 2048, 11_264, 16, num_key_value_heads=16),
        **{"architectures": ["DeepseekV3ForCausalLM"], "vocab_size": 163_840, "max_position_embeddings": 131_072},
        **{"kv_lora_rank": 512, "q_lora_rank": None, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128},
        **{"n_routed_experts": 64, "moe_intermediate_size": 1408, "first_k_dense_replace": 1, "v_head_dim": 128},
    },
}
BLOCKS_OF_128 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
OTHERS = {
    "blocks": dense(QWEN3, 36, 2560, 9728, 32, quantization_config=BLOCKS_OF_128),
    "experts": {**CONFIGS["qwen3.5-35b-a3b"], "max_position_embeddings": 262_144},
}


def save_kind(name, folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**{**KINDS, **OTHERS}[name], **changes}))
    return folder
