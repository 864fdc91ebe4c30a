"""GGUF, the form in which llama.cpp loads a target and a drafter."""

DRAFT_FILE = "draft.gguf"
TARGET_FILE = "target.gguf"
# The targets that we write, by their classes.
ARCHITECTURES = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}
