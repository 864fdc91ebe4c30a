"""The target in stock SGLang."""
