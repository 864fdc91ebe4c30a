"""Models that SGLang loads when SGLANG_EXTERNAL_MODEL_PACKAGE names this package."""
