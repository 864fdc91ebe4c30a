"""All that we know a drafter's folder to hold, beyond what we read. Anything else is refused by name."""

import re
from fnmatch import fnmatch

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
    **dict.fromkeys(("has_own_lm_head", "quantization_config", "pruned_heads", "add_cross_attention"), OFF),
}

HARMLESS_KEYS = {
    # Who wrote the file, and for which target.
    *("speculators_config", "name_or_path", "auto_map", "dtype", "torch_dtype"),
    *("target_model_type", "target_text_model_type"),
    # Of the target's tokens and head, which the drafter uses as they are.
    *("mask_token", "tokenizer_class", "tie_word_embeddings", "has_embed_tokens", "has_lm_head"),
    # Of training alone.
    *("initializer_range", "pretraining_tp", "gradient_checkpointing", "num_anchors"),
    *("loss_decay_gamma", "confidence_head_alpha", "markov_smooth_lambda", "hidden_correction_smooth_lambda"),
    # Of parts that FIXED keeps switched off.
    *("markov_alpha_max", "markov_alpha_start", "markov_alpha_end", "gate_temperature"),
    *("hidden_correction_alpha_max", "hidden_correction_alpha_start", "hidden_correction_alpha_end"),
    # Of how Transformers calls a model.
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("attn_implementation", "is_encoder_decoder", "is_decoder", "tie_encoder_decoder", "torchscript", "use_bfloat16"),
    *("id2label", "label2id", "num_labels", "problem_type", "finetuning_task", "task_specific_params", "prefix"),
    "tf_legacy_loss",
    # Of its generate(), which no drafter goes through. Transformers 4 has them in every config.
    *("max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "typical_p", "early_stopping"),
    *("num_beams", "num_beam_groups", "num_return_sequences", "output_scores", "return_dict_in_generate"),
    *("diversity_penalty", "repetition_penalty", "length_penalty", "exponential_decay_length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "remove_invalid_values"),
    *("suppress_tokens", "begin_suppress_tokens"),
}
HARMLESS_KINDS_OF_KEY = re.compile(
    # The notes of the libraries that saved it.
    r"_\w+|unsloth_\w+|(transformers|speculators|specforge|modelopt|torch|pytorch|peft|trl|accelerate)_version"
    # The target's special tokens. Another, such as a second mask, may be the drafter's input.
    r"|(forced_)?(bos|eos|eot|eod|pad|sep|unk|cls|decoder_start|image|video|audio|vision|boi|eoi)(_[a-z]+)?"
    r"_token(_ids?|_index)?"
    # Of training alone.
    r"|(\w+_)?(dropout|pdrop|layerdrop)(_prob|_rate)?"
)
# For text, the axes of a multimodal RoPE all hold the same position.
HARMLESS_IN_ROPE = {"mrope_section", "mrope_interleaved", "finetuned"}

TENSOR_FILES = ("*.safetensors", "*.pt", "*.pth", "*.bin")
# Beside these: names without a suffix, such as LICENSE, and whatever lies in a subfolder.
HARMLESS_FILES = (
    # For people.
    *("*.md", "*.txt", "*.rst", "*.pdf", "*.html", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.mp4"),
    *("licen[cs]e*", "notice*", "copying*", "*.cff", "*.bib", "*.tex"),
    # Signatures and checksums.
    *("*.sig", "*.asc", "*.sigstore", "*.md5", "*.sha256"),
    # Code, which neither we nor the engines run, its settings, and the same drafter for llama.cpp.
    *("*.py", "*.sh", "*.sbatch", "*.slurm", "*.ipynb", "*.toml", "*.ini", "*.cfg", "*.lock", "*.gguf"),
    # The target's, which is taken from the target.
    *("tokenizer*", "vocab.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "*.jinja"),
    *("*piece*.model", "tiktoken.model", "*.tiktoken", "generation_config.json", "*processor_config.json"),
    # What training leaves behind: its state, its settings and its logs.
    *("optim*", "*scheduler*", "scaler*", "grad_scaler*", "rng*", "random_state*", "sampler.*", "dataloader*"),
    *("training_*", "trainer_*", "train*.json", "run_*.json", "ds_*.json", "deepspeed*.json", "*.yaml", "*.yml"),
    *("events.out.*", "*.jsonl", "*.csv", "*.tsv", "*.log", "*.out", "*.err"),
    # Hidden files, and copies from before an edit.
    *(".*", "*.bak", "*.orig", "*~"),
)
# Any other JSON file is a note too, unless its name says that it describes the model.
DESCRIBES_MODEL = re.compile(r"config(?!uration)|params|quant|scale|vocab|token|mask|embed|map|index|d2t|t2d")


def is_harmless_key(name: str) -> bool:
    return name in HARMLESS_KEYS or bool(HARMLESS_KINDS_OF_KEY.fullmatch(name))


def is_harmless_file(name: str) -> bool:
    name = name.lower()
    is_a_note = name.endswith(".json") and not DESCRIBES_MODEL.search(name)
    return is_a_note or any(fnmatch(name, pattern) for pattern in HARMLESS_FILES)
