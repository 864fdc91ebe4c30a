"""Tiny random targets of each supported family, with the traits that make that family awkward."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from pipeline.target.loading import auto_class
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
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {**LLAMA3, "rope_theta": 500.0, "original_max_position_embeddings": 32},
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"rope_parameters": YARN},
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
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
        **{
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 0, 0]},
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*-M*E",
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 8, "chunk_size": 16},
        **{**EXPERTS, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16},
    },
    "gpt_oss": {**ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "deepseek_v3": {
        **{"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 8},
        **{**EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4},
        "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
        "moe_layer_freq": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3, "block_multiple_of": 8},
    "phi": {},  # its head has a bias
    "gpt2": {},  # none of its tensors has the usual name
}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURES = {**VISION, "image_size": 28, "patch_size": 14}
WRAPPERS = {  # the type of the text model, and the rest of the config
    "gemma3": (
        "gemma3_text",
        {"vision_config": {**PICTURES, "vision_use_head": False}, "mm_tokens_per_image": 4, "image_token_index": 63},
    ),
    "mistral3": ("mistral", {"vision_config": {**PICTURES, "model_type": "pixtral"}, "image_token_index": 63}),
}


def save_family(folder, model_type, spread=0.2, **changes):
    torch.manual_seed(0)
    text_type, outer = WRAPPERS.get(model_type, (model_type, None))
    values = {**SHAPE, **FAMILIES.get(text_type, {}), **changes}
    if outer is not None:
        text = {name: value for name, value in values.items() if name != "final_logit_softcapping"}
        values = {**outer, "text_config": {**text, "model_type": text_type}}
    config = AutoConfig.for_model(model_type, **values)
    model = tiny.randomise(auto_class(config).from_config(config), spread=spread)
    model.save_pretrained(folder, max_shard_size="60KB")
    if model_type == "gemma3":
        _name_the_tower_as_published(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tiny.TARGET / name, folder)
    return folder


def _name_the_tower_as_published(folder):
    """SGLang reads only those names."""
    for file in [*folder.glob("*.safetensors"), folder / "model.safetensors.index.json"]:
        if file.suffix == ".json":
            file.write_text(file.read_text().replace("vision_tower.", "vision_tower.vision_model."))
            continue
        weights = {
            n.replace("vision_tower.", "vision_tower.vision_model."): w.clone() for n, w in load_file(file).items()
        }
        save_file(weights, file, metadata={"format": "pt"})


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))
    return folder


def save_fp8(folder, also=()):
    """The golden target in blocks of FP8, as Qwen's and DeepSeek's are stored. Returns the weights that they mean."""
    shutil.copytree(tiny.TARGET, folder)
    stored = load_file(folder / "model.safetensors")
    meant = dict(stored)
    for name in [name for name in stored if name.endswith(("_proj.weight", *also))]:
        blocks = stored[name].unflatten(0, (-1, 16)).unflatten(2, (-1, 16))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        rounded = (blocks / scales).to(torch.float8_e4m3fn)
        meant[name] = (rounded.float() * scales).view_as(stored[name])
        stored |= {name: rounded.view_as(stored[name]), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    edit_config(folder, quantization_config=scheme)
    return meant


def save_lora(folder, base=tiny.TARGET, modules=("q_proj", "down_proj")):
    """Returns the adapted model, not merged."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    settings = LoraConfig(r=4, target_modules=list(modules), init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(str(base)), settings).eval()
    model.save_pretrained(folder)
    return model
