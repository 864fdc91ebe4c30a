"""GGUF, the form in which llama.cpp loads a target and a drafter."""

DRAFT_FILE = "draft.gguf"
TARGET_FILE = "target.gguf"
