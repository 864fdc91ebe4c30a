"""All that we know a drafter's folder to hold, beyond what we read. Anything else is refused by name."""

OFF: tuple[object, ...] = (False, [], {}, "")
# Keys that change the forward pass, each with the values that we compute.
FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu",),
    "markov_head_type": ("vanilla",),
    "attention_mode": ("gqa", "mha"),
    "context_kv": ("shared",),
    "fusion_type": ("concat_fc",),
    **dict.fromkeys(("input_embedding_scale", "output_multiplier", "logit_scale"), (1,)),
    **dict.fromkeys(("attention_value_scale", "partial_rotary_factor"), (1,)),
    **dict.fromkeys(("is_neox_style", "rope_is_neox_style", "use_aux_hidden_state", "qk_norm"), (True,)),
    **dict.fromkeys(("attention_bias", "mlp_bias", "attention_sink_bias", "add_swa_attention_sink_bias"), OFF),
    **dict.fromkeys(("use_attn_output_gate", "gating", "attention_modes", "full_attention_type"), OFF),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "clip_attn_output", "clip_mlp_output"), OFF),
    **dict.fromkeys(("use_gemma_norm", "zero_centered_gamma", "use_hc", "use_final_hc_mixer"), OFF),
    **dict.fromkeys(("conditional_head", "corrector", "layer_fusion", "layer_fusion_tap_norm"), OFF),
    **dict.fromkeys(("markov_pos_adaptive", "hidden_correction_pos_adaptive", "mtp_t1_residual"), OFF),
    **dict.fromkeys(("final_logit_softcapping", "pure_draft_prefix_len"), OFF),
    **dict.fromkeys(("has_own_lm_head", "quantization_config"), OFF),
}

HARMLESS_KEYS = {
    # Who wrote the file, and for which target.
    *("transformers_version", "speculators_version", "speculators_config", "_name_or_path", "name_or_path"),
    *("auto_map", "dtype", "torch_dtype", "target_model_type", "target_text_model_type"),
    # Of the target's tokens and head, which the drafter uses as they are.
    *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "mask_token", "tie_word_embeddings"),
    *("has_embed_tokens", "has_lm_head"),
    # Of training alone.
    *("attention_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing", "num_anchors"),
    *("loss_decay_gamma", "confidence_head_alpha", "markov_smooth_lambda", "hidden_correction_smooth_lambda"),
    # Of parts that FIXED keeps switched off.
    *("markov_alpha_max", "markov_alpha_start", "markov_alpha_end", "gate_temperature"),
    *("hidden_correction_alpha_max", "hidden_correction_alpha_start", "hidden_correction_alpha_end"),
    # Of how Transformers calls a model.
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "is_encoder_decoder"),
    *("id2label", "label2id", "problem_type"),
}
# For text, the axes of a multimodal RoPE all hold the same position.
HARMLESS_IN_ROPE = {"mrope_section", "mrope_interleaved", "finetuned"}

TENSOR_FILES = ("*.safetensors", "*.pt", "*.pth", "*.bin")
# Beside these: names without a suffix, such as LICENSE, and whatever lies in a subfolder.
HARMLESS_FILES = (
    # For people.
    *("*.md", "*.txt", "*.rst", "*.pdf", "*.html", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.mp4"),
    # Code, which neither we nor the engines run, and the same drafter for llama.cpp.
    *("*.py", "*.sh", "*.ipynb", "*.gguf"),
    # The target's, which is taken from the target.
    *("tokenizer*", "vocab.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    "generation_config.json",
    # What training leaves behind.
    *("optimizer*", "scheduler*", "rng_state*", "training_*", "trainer_state.json", "events.out.*"),
    *("*metrics.json", "*results.json", "summary.json", "*.jsonl", "*.csv", "*.log", "*.yaml", "*.yml"),
    # Hidden files, and copies from before an edit.
    *(".*", "*.bak", "*.orig", "*~"),
)
